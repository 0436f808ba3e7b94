"""A call's result keeps its place on Earth and in time, and says where it came from."""

import numpy as np
import pytest
import xarray as xr
from support import mlp

import ftorch_dask as fd
from ftorch_dask._engine.planning.metadata import references

INPUTS = fd.Concat(fd.Var("T", "lev", mean=250, std=10), "ps")
PARAM = fd.Parameterization(mlp(4, 4), INPUTS, fd.Concat(fd.Var("heating", "lev"), "rain"))


@pytest.fixture(params=[True, "all"])
def opened(request, placed, tmp_path):
    placed.to_netcdf(tmp_path / "in.nc")
    with xr.open_dataset(tmp_path / "in.nc", decode_coords=request.param, chunks={}) as data:
        yield data


def test_a_call_carries_what_coordinates_can(opened, tmp_path):
    PARAM(opened).to_netcdf(tmp_path / "out.nc")
    out = xr.load_dataset(tmp_path / "out.nc", decode_cf=False)

    def named(name, key):
        return [out[each].values.tolist() for each in references(out.variables[name])[key]]

    assert set(out.dims) == {"time", "lev", "x"}
    assert out[out.rain.grid_mapping].grid_mapping_name == "rotated_latitude_longitude"
    assert named("rain", "cell_measures") == [[0, 1, 2, 3, 4]]
    hyam, hybm, ps = named("lev", "formula_terms")
    assert (hyam, hybm) == ([2e4, 1e4, 0], [0, 0.5, 1])
    np.testing.assert_array_equal(ps, opened.ps)
    assert "degrees_north" in [out[x].attrs.get("units") for x in out.rain.coordinates.split()]
    assert not [x for x in out.variables.values() if "bounds" in x.attrs]
    assert out.encoding["unlimited_dims"] == {"time"}


def test_results_still_merge_into_their_input(opened, no_compute):
    before, out = opened.copy(deep=True), PARAM(opened)
    assert list(out.data_vars) == ["heating", "rain"]
    assert "heating" in opened.assign(heating=out.heating)
    assert "rain" in xr.merge([opened, out], compat="override")
    for name, variable in before.variables.items():
        assert references(variable) == references(opened.variables[name])


@pytest.mark.parametrize("how", ["jacobian", "vjp", "renamed", "one array"])
def test_no_attribute_names_what_is_absent(opened, how):
    one = fd.Parameterization(mlp(3, 3), fd.Var("T", "lev"), fd.Var("y", "lev"))
    out = {
        "jacobian": lambda: PARAM.jacobian(opened, "heating", "T").to_dataset(),
        "vjp": lambda: PARAM.vjp(opened, xr.Dataset({"rain": 1.0})),
        "renamed": lambda: PARAM(opened, rename={"rain": "ps"}),
        "one array": lambda: one(opened["T"]),
    }[how]()
    names = {x for v in out.variables.values() for each in references(v).values() for x in each}
    assert names <= set(out.coords)


def test_attrs_speak_of_the_result(placed):
    attrs = PARAM(placed).attrs
    assert attrs["history"] == f"made\nftorch_dask {fd.__version__}: results of Sequential"
    assert attrs["source"] == "a model"
    assert not {"tracking_id", "variable_id"} & set(attrs)
    scaled = fd.Concat(fd.Var("T", "lev", mean=251, std=10), "ps")
    other = fd.Parameterization(PARAM.model, scaled, fd.Concat(fd.Var("heating", "lev"), "rain"))
    changed = {key for key, value in other(placed).attrs.items() if value != attrs[key]}
    assert changed == {"ftorch_spec_sha256"}


def test_a_tree_is_mapped_over_the_nodes_with_the_inputs(placed):
    data = placed[["T", "ps"]].chunk(time=2)
    nodes = {"/": data.coords.to_dataset(), "a/hist": data, "a/ssp": data + 1, "ocean": None}
    tree = xr.DataTree.from_dict(nodes | {"half": data[["ps"]]})
    with pytest.warns(match=r"/half lacks \['T'\]"):
        out = tree.ftorch.apply(PARAM)
    assert out.groups == tree.groups
    assert [node.path for node in out.subtree if node.data_vars] == ["/a/hist", "/a/ssp"]
    xr.testing.assert_equal(out["a/ssp"].to_dataset(), PARAM(data + 1))
    assert PARAM(tree["a"])["hist"].rain.chunks == ((2, 2, 2), (5,))
    with pytest.raises(ValueError, match="No node"):
        PARAM(tree["half"])
    tree["a/ssp/T"] = data["T"].isel(lev=0, drop=True)
    with pytest.raises(ValueError, match="node /a/ssp"):
        PARAM(tree["a"])
