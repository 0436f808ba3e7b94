import json
import os
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import xarray as xr
from support import export, field, jit_load, jit_save, mlp, plain, quiet, script

import ftorch_dask as fd
from ftorch_dask import ftorch
from ftorch_dask._io import model_file
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._spec import spec_json

STORED = Path(__file__).parents[1] / "data"
MEMBER = "extra/ftorch_dask.json"
LEVELS = [850.0, 500.0, 200.0]
ATTRS = {
    "long_name": "héating",
    "valid_range": np.array([-1, np.inf], "float32"),
    "flag": np.int8(3),
    "nested": {"array": [1, 2], "dtype": (None, True, float("-inf"))},
    "since": np.datetime64("2000-01-01T06", "ns"),
}


def described(model, std=1 / 3):
    mean = xr.DataArray([0.1, 0.2, 0.3], coords={"lev": LEVELS[::-1]})
    return fd.Parameterization(
        model,
        fd.Concat(fd.Var("T", "lev", mean=mean, std=std, units="K"), "ps"),
        fd.Stack(
            fd.Var("a", "band", std=[1e-300, 2], attrs=ATTRS, dtype="f8"), fd.Var("b", "band")
        ),
        coords={"lev": LEVELS, "band": ["sw", "lw"]},
        missing="skip",
        name="convection",
    )


def network():
    return torch.nn.Sequential(mlp(4, 8, 4), torch.nn.Unflatten(1, (2, 2))).eval()


@pytest.fixture(scope="module", params=["torchscript", "pt2"])
def param(request):
    exported = request.param == "pt2"
    return described(export(network(), torch.ones(5, 4)) if exported else network())


@pytest.fixture
def path(param, tmp_path):
    path = tmp_path / ("model.pt2" if param.model.format == "pt2" else "model.pt")
    param.save(path)
    return path


@pytest.fixture
def data():
    return xr.Dataset({"T": field(x=7, lev=3), "ps": field(x=7)}, {"lev": [500, 850, 200]})


def rezipped(path, edit=lambda text: text):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, content in members.items():
            new.writestr(name, edit(content) if name.endswith(MEMBER) else content)
    return path


def test_round_trip_is_exact(param, path, data):
    loaded = fd.load(path)
    assert loaded.model == param.model
    assert repr(loaded) == repr(param)
    assert spec_json.encode(loaded._spec) == spec_json.encode(param._spec)
    assert repr(loaded(data).a.attrs) == repr(ATTRS)
    xr.testing.assert_identical(loaded(data), param(data))


def test_every_setting_survives(tmp_path):
    param = fd.Parameterization(
        torch.nn.Identity(),
        {"input": fd.Concat("u", fd.Var("v", dtype="f4"), permute_dims=(0, 3, 1, 2))},
        {"out": fd.Var("w", "k")},
        sizes={"k": 2},
        halo={"y": 2, "x": None},
        align=4,
        fixed_batch=3,
        missing="fill",
    )
    param.save(tmp_path / "m.pt")
    loaded = fd.load(tmp_path / "m.pt")
    assert repr(loaded) == repr(param)
    assert list(loaded._spec.halo.items()) == [("y", 2), ("x", None)]


def test_saving_what_was_loaded_gives_the_same_bytes(path):
    before = path.read_bytes()
    fd.load(path).save(path)
    assert path.read_bytes() == before


def test_a_saved_file_can_take_a_new_spec(path, data):
    again = described(ModelArchive.read(path), std=7)
    again.save(path)
    xr.testing.assert_identical(fd.load(path)(data), again(data))
    with zipfile.ZipFile(path) as file:
        assert sum(name.endswith(MEMBER) for name in file.namelist()) == 1


@pytest.mark.parametrize("saves", [1, 2])
def test_torch_still_opens_it_and_runs_it_unscaled(param, path, saves):
    if saves == 2:
        described(ModelArchive.read(path)).save(path)
    extra, x = {"ftorch_dask.json": ""}, field(x=5, k=4).values
    if param.model.format == "pt2":
        module = quiet(torch.export.load, path, extra_files=extra).module()
    else:
        module = jit_load(path, _extra_files=extra)
    np.testing.assert_array_equal(plain(module, x), plain(network(), x))
    assert json.loads(extra["ftorch_dask.json"])["version"] == 4


@pytest.mark.parametrize(
    "use",
    [
        described,
        fd.Model,
        lambda path: fd.Model(path.read_bytes()),
        lambda path: fd.map_blocks(path, np.ones((2, 4), "f4")),
        lambda path: ftorch.torch_model_load(path, ftorch.torch_kCPU),
    ],
)
def test_a_saved_file_is_not_a_bare_model(path, use):
    with pytest.raises(ValueError, match="saved Parameterization.*fd.load"):
        use(path)


def test_a_parameterization_is_not_a_bare_model(param):
    with pytest.raises(TypeError, match="pass its .model"):
        described(param)


@pytest.mark.parametrize(
    "inputs",
    [
        fd.Concat(fd.Var("a", mean=0), "b"),
        fd.Concat(fd.Var("a", std=1), fd.Noise("z")),
        fd.Concat("a", "b", mean=0),
        fd.Concat("a", "b", mean=[1, 2]),
        fd.Concat("a", "b", mean=[1, 2], std=3),
    ],
)
def test_stated_scaling_survives(inputs, tmp_path):
    param = fd.Parameterization(torch.nn.Linear(2, 1), inputs, "y")
    param.save(tmp_path / "m.pt")
    loaded, data = fd.load(tmp_path / "m.pt"), xr.Dataset({"a": field(x=9), "b": field(x=9) + 5})
    assert repr(loaded.fit_scaling(data)) == repr(param.fit_scaling(data))
    assert loaded.fit_scaling(data).inputs.variables[0].mean == 0
    xr.testing.assert_identical(loaded(data, seed=0), param(data, seed=0))


def test_a_version_3_file_still_loads():
    """The model sums three neighbours, with too short a halo."""
    param, data = fd.load(STORED / "version_3.pt"), xr.DataArray([1.0, 2, 4], dims="x")
    assert param.allow_seams and param.fit_scaling(data).inputs.variables[0].mean == 0
    np.testing.assert_allclose(param(data).v, [3, 7, 6])


def test_a_version_4_file_still_loads():
    """The model is ``-2 * q``, which is limited to ``-q``. Rain is the sum of ``-dq * dp``."""
    data = xr.Dataset({"q": (("x", "lev"), [[1.0, -2]]), "dp": ("lev", [1, 3], {"units": "hPa"})})
    out = fd.load(STORED / "version_4.pt")(data)
    np.testing.assert_allclose(out.dq, [[-1, 4]])
    np.testing.assert_allclose(out.rain, [100 - 4 * 300])
    assert out.dq.attrs == {"units": "s-1"}


def test_saving_never_loses_dropout(tmp_path):
    class Guarded(torch.nn.Module):
        def forward(self, *xs):  # which TorchScript cannot compile
            return torch.nn.functional.dropout(xs[0]) if self.training else xs[0]

    with pytest.raises(ValueError, match=r"would lose the dropout in \['Guarded'\]"):
        fd.Parameterization(Guarded(), "x", "y", keep_dropout=True).save(tmp_path / "m.pt")


def test_other_extra_files_are_kept(tmp_path):
    path, extra = tmp_path / "m.pt", {"notes.txt": ""}
    jit_save(script(network()), path, {"notes.txt": "epoch 9"})
    described(path).save(path)
    jit_load(path, _extra_files=extra)
    assert extra["notes.txt"] == b"epoch 9"


def test_a_file_zipped_again_still_loads(param, path, data):
    xr.testing.assert_equal(fd.load(rezipped(path))(data), param(data))


def test_a_failed_save_leaves_the_old_file(param, path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        described(param.model, std=7).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_file_past_the_limits_opens_and_can_be_mended(param, path, data):
    def larger(text):
        stored = json.loads(text)
        stored["spec"]["fixed_batch"] = 2**24
        return json.dumps(stored)

    loaded = fd.load(rezipped(path, larger))
    assert loaded.fixed_batch == 2**24
    with pytest.raises(ValueError, match="the limit is"):
        loaded(data)
    xr.testing.assert_equal(loaded.replace(fixed_batch=None)(data), param(data))


def test_a_newer_version_is_refused(path):
    newer = json.dumps({"version": model_file.VERSION + 1, "anything": "else"})
    with pytest.raises(ValueError, match="version 5.*Upgrade"):
        fd.load(rezipped(path, lambda text: newer))


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text[:-9],
        lambda text: b"[]",
        lambda text: text.replace(b'"std"', b'"sdt"'),
        lambda text: text.replace(b'"stack"', b'"heap"'),
    ],
)
def test_a_damaged_spec_is_refused(path, edit):
    with pytest.raises(ValueError, match="damaged"):
        fd.load(rezipped(path, edit))


def test_a_changed_digit_is_refused(path):
    path.write_bytes(path.read_bytes().replace(b"0.3333", b"0.4333"))
    with pytest.raises(ValueError, match="damaged"):
        fd.load(path)


@pytest.mark.parametrize("lost", [1, 30, 500, 2000, 9000])
def test_a_truncated_file_never_gives_an_older_spec(path, lost):
    described(ModelArchive.read(path), std=7).save(path)
    path.write_bytes(path.read_bytes()[:-lost])
    with pytest.raises(ValueError, match="truncated"):
        fd.load(path)


def test_what_cannot_be_saved_or_loaded(tmp_path):
    class Branches(torch.nn.Module):
        def forward(self, *xs):
            return xs[0] if xs[0].max() > 0 else -xs[0]

    path = tmp_path / "m.pt"
    with pytest.raises(ValueError, match="cannot be saved.*branches on its data"):
        fd.Parameterization(Branches(), "x", "y").save(path)
    with pytest.raises(TypeError, match="cannot be saved"):
        fd.Parameterization(network(), "x", fd.Var("y", attrs={"a": object()})).save(path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        described(network()).save(tmp_path / "absent" / "m.pt")
    assert not list(tmp_path.iterdir())
    jit_save(script(network()), path)
    with pytest.raises(ValueError, match="no spec"):
        fd.load(path)


@pytest.mark.parametrize(
    "load",
    [
        lambda: fd.load(STORED / "version_1.pt"),
        lambda: fd.load(STORED / "version_1.pt2"),
    ],
    ids=["torchscript", "pt2"],
)
def test_a_version_1_file_still_loads(load):
    """The model is ``2 * x + 1``. Never write these files again: add one for each new version."""
    temperature = (("x", "lev"), [[-13.15, 16.85]], {"units": "degC"})
    out = load()(xr.Dataset({"T": temperature, "ps": ("x", [3.0])}, {"lev": [500, 850]}))
    np.testing.assert_allclose(out.heating, [[0.5 * (2 * 2 + 1), 0.5 * (2 * 1 + 1)]], rtol=1e-6)
    np.testing.assert_allclose(out.rain, [2 * 3 + 1 - 4])
    assert out.heating.attrs == {"long_name": "heating", "units": "K s-1"}


def with_labels(labels):
    return lambda text: text.replace(b'"coords": {', b'"coords": {"more": ' + labels + b", ")


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text + b" " * 2**26,
        with_labels(b'{"array": ["a", "b"], "dtype": "<U40000000"}'),
        with_labels(b'{"scalar": "a", "dtype": "<U400000000"}'),
        with_labels(b'{"array": [1, 2], "dtype": "(50000000,)f8"}'),
        with_labels(b'{"array": [%s""], "dtype": "<U4000"}' % (b'"",' * 20_000)),
        with_labels(b"[" * 300 + b"]" * 300),
        lambda text: b"[" * 100_000 + b"]" * 100_000,
    ],
    ids=["inflating", "wide", "wide scalar", "subarray", "many", "deep", "deeper"],
)
def test_a_small_file_cannot_take_much_memory_or_stack(edit, tmp_path):
    described(network()).save(path := tmp_path / "m.pt")
    rezipped(path, edit)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="damaged"):
            fd.load(path)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
