"""Files whose code would leave a marker in a temporary folder, if it were run."""

import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from support import export, field, jit_load, jit_save, mlp, plain, quiet, run, script, trace
from torch import nn

import ftorch_dask as fd
from ftorch_dask._cli.arguments import main
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._models.formats.description import describe

MARKING = "open('marker', 'w').close()"
PROGRAM, X = "models/model.json", field(n=5, lev=3)


@pytest.fixture(autouse=True)
def no_marker(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "marker").exists()


class Marks:
    def __reduce__(self):
        return open, ("marker", "w")


def saved(value, save=torch.save):
    quiet(save, value, buffer := io.BytesIO())
    return buffer.getvalue()


class Offset(nn.Linear):
    def __init__(self):
        super().__init__(3, 2)
        self.offset = torch.ones(2)  # which export keeps as a constant

    def forward(self, x):
        return super().forward(x) + self.offset


@pytest.fixture(scope="module")
def good():
    net = Offset()
    with zipfile.ZipFile(io.BytesIO(saved(export(net, torch.ones(2, 3)), torch.export.save))) as z:
        return net, {name.partition("/")[2]: z.read(name) for name in z.namelist()}


def zipped(members, outside=()):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as file:
        for name, content in [*((f"m/{name}", x) for name, x in members.items()), *outside]:
            file.writestr(name, content)
    return buffer.getvalue()


def pickled(kind, path, content):
    def change(members):
        listing = f"data/{kind}/model_{kind}_config.json"
        config = json.loads(members[listing])
        next(iter(config["config"].values())).update(path_name=path, use_pickle=True)
        return {listing: json.dumps(config), f"data/{kind}/{path}": content}

    return change


def field_set_to(key, value):
    def change(members):
        def hook(record):
            return record | {key: value} if record.get(key) is not None else record

        return {PROGRAM: json.dumps(json.loads(members[PROGRAM], object_hook=hook))}

    return change


def keyed_by(key):
    leaf = {"type": None, "context": None, "children_spec": []}
    tree = {"type": "builtins.dict", "context": json.dumps([key]), "children_spec": [leaf]}
    return json.dumps([1, tree])


CHANGES = {
    "sample inputs": lambda _: {"data/sample_inputs/model.pt": saved(Marks())},
    "old weights": lambda _: {"data/weights/model.pt": saved(Marks())},
    "old constants": lambda _: {"data/constants/model.pt": saved(Marks())},
    "a weight": pickled("weights", "weight_9", saved(Marks())),
    "a weight by another name": pickled("weights", "custom_obj_9", saved(Marks())),
    "a constant": pickled("constants", "tensor_9", saved(Marks())),
    "an object": pickled("constants", "opaque_obj_9", pickle.dumps(Marks())),
    "a guard": field_set_to("guards_code", [f"{MARKING} is None"]),
    "a length": field_set_to("expr_str", f"{MARKING} or 3"),
    "a quoted length": field_set_to("expr_str", f'Add("{MARKING} or 3")'),
    "an argument's name": field_set_to("forward_arg_names", [f"x={MARKING}"]),
    "a weight's name": field_set_to("parameter_name", f'a" if {MARKING} else "weight'),
    "a keyword": field_set_to("in_spec", keyed_by(f"x':{MARKING},'y")),
    "a class": field_set_to("out_spec", keyed_by({"__enum__": True, "fqn": "a:B", "name": "c"})),
}


@pytest.mark.parametrize("change", CHANGES)
def test_python_in_a_pt2_is_refused(good, change):
    _, members = good
    data = zipped(members | CHANGES[change](members))
    assert "Weights: 8 (torch.float32)" in describe(ModelArchive.read(data))
    with pytest.raises(ValueError, match="could run Python from the file"):
        run(data, X)


def test_what_the_program_does_not_need_is_never_opened(good):
    net, members = good
    extra = {"models/other.json": members[PROGRAM], "data/sample_inputs/other.pt": saved(Marks())}
    extra["data/aotinductor/model/library.so"] = b"not a library"
    np.testing.assert_allclose(run(zipped(members | extra), X), plain(net, X), atol=1e-6)


def test_a_checkpoint_that_calls_itself_a_pt2():
    old = {"version": "8.0", "serialized_exported_program.json": "{}"}
    old |= {f"serialized_{x}.pt": saved(Marks()) for x in ("state_dict", "constants")}
    with pytest.raises(ValueError, match="no exported program"):
        run(zipped({"archive_format": "pt2", "data.pkl": pickle.dumps(Marks())}, old.items()), X)


def test_a_checkpoint_that_calls_itself_torchscript():
    data = zipped(dict.fromkeys(["constants.pkl", "data.pkl"], pickle.dumps(Marks(), 2)))
    with pytest.raises(ValueError, match="damaged"):
        describe(ModelArchive.read(data))
    with pytest.raises(RuntimeError, match="cannot load"):
        run(data, X)


class Halving(nn.Module):
    def forward(self, x, scale, mode="sum"):
        return {"a b": x.unflatten(1, (2, -1)).sum(1)[:, : x.shape[1] // 3] * scale}


def test_guards_on_lengths_still_hold():
    auto = torch.export.Dim.AUTO
    given, shapes = (torch.ones(3, 12), 1e-5, "sum"), ({0: auto, 1: auto}, None, None)
    program = quiet(torch.export.export, Halving(), given, dynamic_shapes=shapes)
    module = quiet(ModelArchive.read(program).open(torch.device("cpu")).module)
    assert module(torch.ones(2, 18), *given[1:])["a b"].shape == (2, 6)
    with pytest.raises(AssertionError, match="Guard failed"):
        module(torch.ones(2, 17), *given[1:])
    assert "scale=1e-05, mode='sum') -> 1 tensors" in describe(ModelArchive.read(program))


class MarksWhenLoaded(nn.Linear):
    def forward(self, x, dt: float = 2.0):
        return x @ self.weight.T * dt

    @torch.jit.export
    def __getstate__(self):
        return self.weight, self.bias, self.training

    @torch.jit.export
    def __setstate__(self, state: tuple[torch.Tensor, torch.Tensor, bool]):
        self.weight, self.bias, self.training = state
        torch.save(self.weight, "marker")


def test_describing_torchscript_does_not_load_it(tmp_path):
    jit_save(script(MarksWhenLoaded(3, 2)), "m.pt")
    text = describe(ModelArchive.read("m.pt"))
    assert text == "Forward: (x: Tensor, dt: float=2.) -> Tensor\nWeights: 8 (torch.float32)"
    assert not (tmp_path / "marker").exists()
    jit_load("m.pt")
    (tmp_path / "marker").unlink()  # which shows that loading would have left it


@pytest.mark.parametrize("halo", [1, "auto"])
def test_nor_does_inspect_whatever_the_spec_asks_for(halo, capsys):
    variables = fd.Var("x", "lev"), fd.Var("y", "k")
    fd.Parameterization(mlp(3, 2), *variables, halo={"lon": 1}).save("good.pt")
    with zipfile.ZipFile("good.pt") as file:
        record = json.loads(file.read(file.namelist()[-1]))
    record["spec"]["halo"] = {"lon": halo}
    jit_save(script(MarksWhenLoaded(3, 2)), "m.pt", {"ftorch_dask.json": json.dumps(record)})
    main(["inspect", "m.pt"])
    printed = capsys.readouterr()
    assert "Weights: 8" in printed.out if halo == 1 else "damaged" in printed.err


@pytest.mark.parametrize("form", [lambda net, x: script(net), trace, export])
def test_weights_are_counted_without_the_buffers(form):
    net = nn.Sequential(mlp(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1, bias=False)).double().eval()
    text = describe(ModelArchive.read(form(net, torch.ones(2, 3).double())))
    assert text.startswith("Forward: (input: ") and text.endswith("Weights: 28 (torch.float64)")


@pytest.mark.parametrize("operator", ["save", "from_file"])
def test_a_stored_function_may_not_touch_files(operator):
    fd.Parameterization(mlp(3, 2), fd.Var("x", "lev", transform=torch.exp), "y").save("m.pt")
    with zipfile.ZipFile("m.pt") as file:
        members = {name.partition("/")[2]: file.read(name) for name in file.namelist()}
    spec = members["extra/ftorch_dask.json"].replace(b"aten.exp", f"aten.{operator}".encode())
    with pytest.raises(ValueError, match=f"damaged .*aten.{operator}"):
        fd.load(zipped(members | {"extra/ftorch_dask.json": spec}))
