"""What a model file says about its model, read without loading it.

Loading is not an option here, since TorchScript runs a file's own `__setstate__` as it loads.
"""

import io
import json
import math
import pickle
import re
import zipfile
from typing import Any

from ftorch_dask._models.formats import torchscript
from ftorch_dask._models.formats.archive import ModelArchive

_Weights = list[tuple[str, list[int]]]  # the dtype and shape of each
# TorchScript names a dtype by its storage class, and torch.export by a number.
_STORAGES = "Byte Char Short Int Long Half Float Double Bool BFloat16".split()
_NAMES = "uint8 int8 int16 int32 int64 float16 float32 float64 bool bfloat16".split()
_KEYS = [*(f"{each}Storage" for each in _STORAGES), *range(1, 9), 12, 13]
_DTYPES = {key: f"torch.{name}" for key, name in zip(_KEYS, _NAMES * 2, strict=True)}


def describe(archive: ModelArchive) -> str:
    """Give two lines on a file: the signature of its `forward`, and the number of its weights."""
    try:
        with zipfile.ZipFile(io.BytesIO(archive.data)) as file:
            root = zipfile.Path(file, file.namelist()[0].partition("/")[0] + "/")
            signature, weights = (_exported if archive.format == "pt2" else _scripted)(root)
        count = sum(math.prod(map(int, shape)) for _, shape in weights)
    except Exception as error:  # the file's records may hold anything
        raise ValueError(f"{archive.name} is damaged ({error!r}). Copy or save it again.") from None
    layers_first = sorted(weights, key=lambda each: len(each[1]) < 2)
    dtype = next((name for name, _ in layers_first if "float" in name), "no dtype")
    shown = "".join(x if x.isprintable() else "?" for x in signature)  # it goes to a terminal
    return f"Forward: {shown}\nWeights: {count:,} ({dtype})"


def _exported(root: zipfile.Path) -> tuple[str, _Weights]:
    module = json.loads((root / "models/model.json").read_bytes())["graph_module"]

    def tensor(argument: dict[str, str]) -> tuple[str, list[Any]]:
        found = module["graph"]["tensor_values"][argument["name"]]
        sizes = (
            x["as_expr"]["expr_str"] if "as_expr" in x else x["as_int"] for x in found["sizes"]
        )
        plain = r"Symbol\('(\w+)'[^)]*\)|Integer\((-?\d+)\)"
        return _DTYPES.get(found["dtype"], "?"), [re.sub(plain, r"\1\2", str(x)) for x in sizes]

    shown, parameters, others = [], list[Any](), list[Any]()
    for ((kind, spec),) in map(dict.items, module["signature"]["input_specs"]):
        if kind == "constant_input":
            ((form, value),) = spec["value"].items()
            shown.append(f"{spec['name']}={None if form == 'as_none' else value!r}")
        elif kind == "user_input" and (argument := spec["arg"].get("as_tensor")):
            dtype, shape = tensor(argument)
            shown.append(f"{argument['name']}: {dtype} [{', '.join(shape)}]")
        elif kind in ("parameter", "buffer", "tensor_constant"):
            (parameters if kind == "parameter" else others).append(tensor(spec["arg"]))
    results = sum("user_output" in each for each in module["signature"]["output_specs"])
    return f"({', '.join(shown)}) -> {results} tensors", parameters or others


def _scripted(root: zipfile.Path) -> tuple[str, _Weights]:
    def source(module: Any) -> str:
        code = (root / "code" / f"{module.home.replace('.', '/')}.py").read_text("utf-8")
        return next(x[0] for x in torchscript.CLASS.finditer(code) if x[1] == module.name)

    reader = _InertUnpickler((root / "data.pkl").read_bytes())
    found = re.search(r"def forward\(self: [^,)]*,?\s*(.*?):\n", source(reader.load()), re.DOTALL)
    parameters: list[Any] = []
    for each in (x for x in reader.made if isinstance(x.state, dict) and "training" in x.state):
        listed = re.findall(r'"(.*?)",', source(each).partition("__buffers__")[0])
        parameters += filter(None, map(each.state.get, listed))
    if not parameters:  # freezing turns them into constants
        constants = _InertUnpickler((root / "constants.pkl").read_bytes())
        constants.load()
        made = reader.made + constants.made
        parameters = [x for x in made if x.name == "_rebuild_tensor_v2" and x.args[2]]
    tensors = (x.args for x in dict.fromkeys(parameters))  # tied weights count once
    weights = [(_DTYPES.get(storage[1].name, "?"), shape) for storage, _, shape, *_ in tensors]
    return "(" + " ".join(found[1].split()) if found else "none", weights


class _InertUnpickler(pickle.Unpickler):
    """Imports and calls nothing. Each object in the pickle becomes a record of its arguments."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self.made: list[Any] = []

    def persistent_load(self, storage: Any) -> Any:
        return storage

    def find_class(self, module: str, name: str) -> type:
        def new(cls: Any, *args: Any) -> Any:
            self.made.append(record := object.__new__(cls))
            record.args = args
            return record

        methods = {"__new__": new, "__setstate__": lambda record, x: setattr(record, "state", x)}
        return type("Record", (), {"home": module, "name": name, "state": None, **methods})
