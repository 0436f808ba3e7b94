import subprocess
import sys

import numpy as np
import pytest
import torch
import xarray as xr
from support import export, field, jit_load, mlp, quiet, trace
from torch import nn

import ftorch_dask as fd
from ftorch_dask import Concat, Stack, Var

MEAN, STD = np.array([1.0, -2, 0.1]), np.array([2.0, 0, 0.3])
T = Var("T", "lev", mean=MEAN, std=STD)


@pytest.fixture
def data():
    return xr.Dataset(
        {
            "T": field(x=7, lev=3),
            "q": field("float64", seed=1, x=7, lev=3),
            "ps": field(seed=2, x=7),
            "tau": field(seed=3, x=7, band=2, lev=3),
        }
    )


@pytest.fixture
def fold(tmp_path):
    def fold(param):
        param.to_torchscript(tmp_path / "folded.pt")
        return jit_load(tmp_path / "folded.pt")

    return fold


def fortran(array):
    return torch.from_numpy(np.array(array, order="F"))


def call(module, param, data):
    """The folded model on column-major arrays, as a Dataset."""
    spec = param._spec
    dims = {var.name: ("x", *var.dims, *spec.halo) for var in spec.inputs.variables[::-1]}
    arguments = [fortran(data[name].transpose(*dims[name])) for name in spec.inputs.names]
    before = [x.clone() for x in arguments]
    with torch.no_grad():
        for _ in range(3):  # TorchScript changes its kernels once it has seen a few calls
            results = module(*arguments)
    torch.testing.assert_close(arguments, before, equal_nan=True, rtol=0, atol=0)
    assert isinstance(results, tuple) == (len(spec.outputs.names) > 1)
    pairs = zip(
        spec.outputs.variables, results if type(results) is tuple else [results], strict=True
    )
    return xr.Dataset({var.name: (("x", *var.dims, *spec.halo), y.numpy()) for var, y in pairs})


def assert_same(got, expected):
    assert dict(got.dtypes) == dict(expected.dtypes)
    expected = expected.drop_vars(list(expected.coords))
    xr.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-6, check_dim_order=False)


class Two(nn.Module):
    def forward(self, a, b):
        return (a * 2).cumsum(1), a.sum(1) - b


class Named(nn.Module):
    def forward(self, T, b):
        return {"total": T.sum(1) - b, "profile": (T * 2).cumsum(1)}


class OneNamed(nn.Module):
    def forward(self, a):
        return {"only": a.cumsum(1)}


class Listed(nn.Module):
    def forward(self, a):
        return [a.cumsum(1), a[:, :1]]


class Along(nn.Module):
    def forward(self, x):
        return x.cumsum(0) * torch.arange(1, 1 + x.size(2))


class Writer(nn.Module):
    def forward(self, x):
        return x.mul_(2).view(-1, 3)


class Nested(nn.Module):
    def forward(self, x):
        return x * 2, (x + 1, (x + 2,))


class Greek(nn.Module):
    def forward(self, x):
        with torch.no_grad():
            y = x * 2
        return {"θ": y + x}


def keyed(model):
    outputs = {"profile": Var("p", "lev", std=3), "total": Var("s")}
    return fd.Parameterization(model, {"b": "ps", "T": T}, outputs)


def exported_named():
    return keyed(export(Named(), T=torch.ones(4, 3), b=torch.ones(4)))


P = fd.Parameterization
CASES = {
    "var": lambda: P(mlp(3, 5, 3), T, Var("a", "lev", mean=MEAN, std=STD)),
    "no weights": lambda: P(nn.Tanh(), T, Var("a", "lev")),
    "no weights, float64": lambda: P(nn.Tanh(), Var("q", "lev", std=0.3), Var("a", "lev")),
    "float64 model": lambda: P(mlp(3, 1).double(), T, Var("a", mean=1e9)),
    "dtypes": lambda: P(mlp(3, 2), T, Concat(Var("a", dtype="f8"), Var("n", std=99, dtype="i4"))),
    "concat": lambda: P(
        mlp(13, 9, 8),
        Concat(T, Var("ps", mean=3), Var("tau", ("lev", "band"), std=[[1, 2]]), Var("q", "lev")),
        Concat(Var("a", "lev", std=STD), "b", Var("c", "face", mean=2)),
    ),
    "chained sizes": lambda: P(
        Two(), [T, "ps"], [Concat(Var("a", "i"), Var("b", "j")), Var("c", "j")]
    ),
    "stack": lambda: P(
        nn.Conv1d(3, 2, 3, padding=1),
        Stack(T, "ps", Var("q", "lev")),
        Stack(Var("a", "lev"), Var("b", "lev", mean=MEAN)),
    ),
    "permuted": lambda: P(
        Along(),
        Stack(T, "ps", permute_dims=(2, 0, 1)),
        Stack(Var("a", "lev"), Var("b", "lev"), permute_dims=(2, 0, 1)),
    ),
    "two core dims": lambda: P(mlp(2, 5), Var("tau", ("lev", "band")), Var("a", ("lev", "k"))),
    "listed twice": lambda: P(
        mlp(12, 1),
        Concat(Var("tau", ("band", "lev"), units="m"), Var("tau", ("lev", "band"), units="dm")),
        "a",
    ),
    "labelled scales": lambda: P(
        mlp(3, 1),
        Var("T", "lev", mean=xr.DataArray(MEAN, coords={"lev": [2, 3, 1]})),
        "a",
        coords={"lev": [1, 2, 3]},
    ),
    "tuple": lambda: P(Two(), [T, "ps"], [Var("a", "lev"), "b"]),
    "list": lambda: P(Listed(), T, [Var("a", "lev"), "b"]),
    "dicts": lambda: keyed(Named()),
    "lone dict": lambda: P(OneNamed(), T, Var("a", "lev")),
    "writes to its input": lambda: P(Writer(), Var("T", "lev"), Var("a", "lev")),
    "traced": lambda: P(trace(mlp(3, 2), torch.ones(4, 3)), T, Var("a", "k")),
    "fixed batch": lambda: P(mlp(3, 1), T, "a", fixed_batch=7),
    "pt2": lambda: P(export(mlp(4, 6, 3), torch.ones(5, 4)), Concat(T, "ps"), Var("a", "lev")),
    "pt2 dicts": exported_named,
    "nested": lambda: P(Nested(), T, [Var(name, "lev") for name in "abc"]),
    "any key": lambda: P(Greek(), T, {"θ": Var("a", "lev")}),
    "pt2 no_grad": lambda: P(export(Greek(), torch.ones(4, 3)), T, {"θ": Var("a", "lev")}),
}


@pytest.mark.parametrize("case", CASES)
def test_equals_the_parameterization(case, data, fold):
    param = CASES[case]()
    data.tau.attrs["units"] = "m"
    assert_same(call(fold(param), param, data), param(data))


@pytest.mark.parametrize("case", ["concat", "stack", "permuted", "tuple"])
def test_a_single_column(case, data, fold):
    param, data = CASES[case](), data.isel(x=[2])
    assert_same(call(fold(param), param, data), param(data))


@pytest.mark.parametrize("missing", ["propagate", "skip", "fill"])
@pytest.mark.parametrize("joined", [Concat, Stack])
def test_missing_values(missing, joined, data, fold):
    data["T"][0, 1] = data["T"][1] = data["T"][2, 2] = data["ps"][3] = np.nan
    model = nn.Sequential(nn.Flatten(), mlp(4 if joined is Concat else 6, 6))
    outputs = Concat(Var("a", "lev", mean=5), "b", Var("c", "k"))
    param = P(model, joined(T, "ps"), outputs, missing=missing)
    assert_same(call(fold(param), param, data), param(data))


def test_a_concat_is_scaled_as_a_whole(data, fold):
    """At a host model's few columns, the number of torch's calls decides the time."""
    inputs = Concat(T, Var("ps", mean=3), Var("q", "lev", std=2))
    param = P(nn.Linear(7, 4), inputs, Concat(Var("a", "lev", std=STD), Var("b", mean=2)))
    module = fold(param)
    assert_same(call(module, param, data), param(data))
    graph = str(module.inlined_graph)
    assert [graph.count(f"aten::{name}(") for name in ("div_", "add_")] == [1, 1]


def test_missing_raise(data, fold):
    param = P(mlp(3, 1), T, "a", missing="raise")
    module = fold(param)
    assert_same(call(module, param, data), param(data))
    data["T"][2, 1] = np.nan
    with pytest.raises(torch.jit.Error, match="T has NaN"):
        call(module, param, data)


@pytest.mark.parametrize("padding", [0, (1, 2)])
@pytest.mark.parametrize("missing", ["propagate", "fill"])
def test_halos_are_the_callers_to_pad(padding, missing, fold):
    data = xr.Dataset({"T": field(x=2, lev=3, j=6, i=9), "ps": field(seed=1, x=2, j=6, i=9)})
    data["T"][0, 0, 2, 3] = data["ps"][1, 0, 8] = np.nan
    model = nn.Conv2d(4, 4, (3, 5), padding=padding)
    outputs = Concat(Var("a", "lev", mean=MEAN), "b")
    param = P(model, Concat(T, "ps"), outputs, halo={"j": 1, "i": 2}, missing=missing)
    got = call(fold(param), param, data.pad(j=1, i=2, mode="wrap"))
    got = got.isel(j=slice(1, -1), i=slice(2, -2)) if padding else got
    assert_same(got, param(data, boundary="periodic"))


def test_whole_numbers_are_checked(data, fold):
    param = P(nn.Embedding(4, 2), Var("kind", dtype="int64"), Var("out", "k"))
    module, data = fold(param), xr.Dataset({"kind": ("x", [3.0, 0, 1])})
    assert_same(call(module, param, data), param(data))
    with pytest.raises(torch.jit.Error, match="'kind' has NaN, fractions"):
        call(module, param, data + 0.5)
    counting = fold(P(nn.Identity(), "a", Var("n", dtype="int32")))
    with pytest.raises(torch.jit.Error, match="'n' has NaN"):
        counting(torch.tensor([1, torch.nan]))


@pytest.mark.parametrize(
    "shapes", [[(3, 7), (7,)], [(7, 1), (7,)], [(7, 3), (1,)], [(7, 3), (7, 1)]]
)
def test_wrong_shapes_are_not_broadcast(shapes, fold):
    module = fold(P(mlp(4, 1), Concat(T, "ps"), "a"))
    with pytest.raises(torch.jit.Error, match=r"must be \(batch"):
        module(*map(torch.ones, shapes))


@pytest.mark.parametrize(
    "outputs", [Var("a", ("lev", "band")), Concat(Var("a", ("band", "lev"))), Var("a", "lev")]
)
def test_a_result_that_does_not_fit_is_not_reshaped(outputs, fold):
    module = fold(P(nn.Identity(), Var("tau", ("band", "lev")), outputs))
    with pytest.raises(torch.jit.Error, match="does not fit the dims of a"):
        module(torch.ones(7, 2, 3))


def test_an_exported_models_shapes_are_still_checked(fold):
    class Mean(nn.Module):
        def forward(self, x):
            return x.sum(1) / x.shape[1]

    shapes = ({0: torch.export.Dim("batch", max=10)},)
    program = quiet(torch.export.export, Mean(), (torch.ones(4, 3),), dynamic_shapes=shapes)
    module = fold(P(program, Var("T", "lev"), "a"))
    assert module(torch.ones(1, 3)).tolist() == [1]
    for shape in [(4, 5), (11, 3)]:
        with pytest.raises(torch.jit.Error, match="was exported for"):
            module(torch.ones(shape))


def test_any_names_will_do(data, fold):
    names = {"T": 'T "é"\n', "ps": "self", "lev": "rows"}
    inputs = Concat(Var(names["T"], "rows"), "self")
    param = P(mlp(4, 2), inputs, Concat("a-b", "a.b"), name="x'\\")
    assert_same(call(fold(param), param, data.rename(names)), param(data.rename(names)))


def test_what_cannot_be_folded(tmp_path):
    for param, message in [
        (P(mlp(3, 4), T, Concat(Var("a", "i"), Var("b", "j"))), "cannot be inferred"),
        (P(Two(), T, ["a", "b"]), "do not compile"),
        (P(exported_named().model, {"b": "ps", "T": T}, ["s", "p"]), "returns the keys"),
    ]:
        with pytest.raises(ValueError, match=message):
            param.to_torchscript(tmp_path / "m.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_it_loads_with_only_torch(tmp_path, data):
    param = CASES["pt2"]()
    param.to_torchscript(tmp_path / "m.pt")
    torch.save([fortran(data["T"]), fortran(data.ps)], tmp_path / "x.pt")
    script = (
        "import sys; sys.modules.update(ftorch_dask=None, xarray=None, dask=None); import torch;"
        "torch.save(torch.jit._serialization.load('m.pt')(*torch.load('x.pt')).detach(), 'y.pt')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(torch.load(tmp_path / "y.pt"), param(data).a, atol=1e-6)


def test_labels_of_scales_are_matched_as_in_a_call(fold):
    mean = xr.DataArray(MEAN, {"lev": [1000, 500, 200]})
    with pytest.raises(ValueError, match="std of 'T' has 'lev' as"):
        fold(P(nn.Identity(), Var("T", "lev", mean=mean, std=mean[::-1]), Var("a", "lev")))
