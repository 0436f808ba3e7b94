"""The command on raw MOM6, NEMO and FV3 output."""

import json
import shutil
from pathlib import Path

import geometry
import numpy as np
import pytest
import xarray as xr
from geometry import FV3, cube, ocean, stencil
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Var

EDDIES = fd.Parameterization(
    stencil(3, 2, 1, 1)[1],
    Concat(Var("u", at="U"), Var("v", at="V"), "sst"),
    Concat(Var("su", at="U"), Var("sv", at="V")),
    halo={"y": 1, "x": 1},
    vectors=[("u", "v")],
    missing="fill",
    state={"su": "u"},
)
LINE = "m.pt in.nc --rename x=xh:xq,y=yh:yq --boundary xh=periodic,yh=nan:fold-F"
MOM6 = {"rename": {"x": ("xh", "xq"), "y": ("yh", "yq")}, "boundary": {"yh": (np.nan, "fold-F")}}


@pytest.fixture
def mom6(run):
    data = ocean().assign_coords(time=[0, 1], xh=np.arange(16) + 0.5, xq=np.arange(17.0))
    data.to_netcdf("in.nc")
    EDDIES.save("m.pt")
    return data


@pytest.mark.parametrize("more", ["out.nc", "out.zarr --chunks xh=4,yh=5"])
def test_mom6(run, mom6, more):
    run(f"check {LINE}")
    run(f"apply {LINE} --sel xq=0:9 -o {more}")
    expected = EDDIES(mom6, **MOM6).sel(xq=slice(0, 9))
    xr.testing.assert_allclose(xr.load_dataset(more.split()[0]), expected)


def test_chunks_along_faces_are_obeyed_or_refused(run, refused, mom6):
    run(f"apply {LINE} -o out.zarr --chunks xq=4")
    out = xr.open_zarr("out.zarr")
    assert (out.su.chunksizes["xq"][0], out.sv.chunksizes["xh"][0]) == (4, 4)
    refused(f"apply {LINE} -o o.zarr --chunks xq=4,xh=8", "must be the same")
    refused(f"apply {LINE} -o o.zarr --chunks xq=4 --along time", "takes the whole grid")


def test_a_rollout_on_mom6_resumes(run, mom6):
    line = f"apply {LINE} --along time --chunks time=1 -o out.zarr --resume"
    run(line)
    Path("out.zarr/sv/1.0.0").unlink()
    assert "Computed 1 of 2" in run(line)
    xr.testing.assert_allclose(xr.load_dataset("out.zarr"), EDDIES.rollout(mom6, "time", **MOM6))


def test_nemos_three_files(run):
    data = ocean("fold-T", layout="NEMO").assign_coords(time=[0, 1])
    for name, shift in (("u", 0.1), ("v", 0.2), ("sst", 0)):
        own = data[[name]].assign_coords(geolat=data.geolat + shift)
        own.expand_dims({f"depth{name[-1]}": [5.0]}).to_netcdf(f"{name}.nc")
    EDDIES.save("m.pt")
    run("apply m.pt u.nc v.nc sst.nc --boundary y=nan:fold-T -o out.nc")
    expected = EDDIES(data, boundary={"y": (np.nan, "fold-T")})
    out = xr.load_dataset("out.nc").sel(deptht=5)
    xr.testing.assert_allclose(out.su.variable, expected.su.variable)
    np.testing.assert_allclose(out.geolat_V, out.geolat + 0.2)


def test_fv3s_six_files(run, tmp_path):
    data = xr.DataArray(
        [cube(FV3, 4)],
        dims=("time", "tile", "name", "y", "x"),
        coords={"name": ["sst", "u", "v"], "time": [0]},
    )
    data, param = (
        data.to_dataset("name"),
        EDDIES.replace(inputs=Concat("u", "v", "sst"), outputs=Concat("su", "sv")),
    )
    for tile in range(6):
        data.isel(tile=tile).to_netcdf(f"atmos.tile{tile + 1}.nc")
    param.save("m.pt")
    Path("links.json").write_text(json.dumps({"tile": geometry.connections(FV3)}))
    for links in ("fv3", "links.json"):
        run(f"apply m.pt atmos.tile?.nc --concat-dim tile --faces tile={links} -o out.zarr")
        expected = param(data, boundary=fd.Faces("tile", "fv3"))
        xr.testing.assert_allclose(xr.load_dataset("out.zarr"), expected, check_dim_order=False)
        shutil.rmtree("out.zarr")


def test_downscaling(run, refused, mom6):
    finer = fd.Parameterization(
        nn.Upsample(scale_factor=2.0),
        Concat("sst"),
        "fine",
        halo={"yh": 1, "xh": 1},
        scale=2,
    )
    finer.save("m.pt")
    run("apply m.pt in.nc --boundary xh=periodic,yh=valid --chunks xh=5 -o out.zarr")
    refused("apply m.pt in.nc --boundary xh=periodic,yh=valid --keep sst -o o.nc", "another grid")
    expected = finer(mom6, boundary={"xh": "periodic", "yh": "valid"})
    xr.testing.assert_allclose(xr.load_dataset("out.zarr"), expected)


def test_a_fold_can_be_ignored_by_dropping_its_positions(run, refused, mom6):
    line = f"apply {LINE.replace('nan:fold-F', 'edge')} -o out.nc"
    refused(line, "drop 'geolat' from the data, with drop_vars or --drop")
    refused(f"{line} --drop geolta", "--drop has ['geolta']")
    run(f"{line} --drop geolat")
    expected = EDDIES(
        mom6.drop_vars("geolat"), **MOM6 | {"boundary": {"yh": "edge", "xh": "periodic"}}
    )
    xr.testing.assert_allclose(xr.load_dataset("out.nc"), expected)
