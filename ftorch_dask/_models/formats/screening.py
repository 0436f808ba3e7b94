"""Keeping Python out of a .pt2 file, before torch loads it.

``torch.export.load`` unpickles parts of a file, loads any compiled library in it, evaluates its
lengths and guards as Python, and writes its names into source code.
"""

import io
import json
import pickle
import re
import zipfile
from typing import Any

import torch

_HEADERS = ("archive_format", "archive_version", "byteorder", ".data/version")
_PROGRAM, _SAMPLES = "models/model.json", "data/sample_inputs/model.pt"
# A custom_obj is one of torch's C++ classes, which Python's pickle never sees.
_PAYLOAD = r"(weight|tensor|custom_obj)_\d+"
_NAME, _QUOTABLE = r"[\w.]*", r"[^'\"\\\n\r]*"
# What each of these fields may hold. torch keeps the rest as text.
_FIELDS = {
    **dict.fromkeys(["name", "as_name", "forward_arg_names"], _NAME),
    **dict.fromkeys(["parameter_name", "buffer_name", "user_input_name"], _QUOTABLE),
    **dict.fromkeys(["tensor_constant_name", "custom_obj_name"], _QUOTABLE),
    "as_operator": r"torch\.ops(\.(?!__)\w+){3}",
}
# Arithmetic on lengths is made of these terms and of punctuation. Capitals start sympy's classes.
_TERM = re.compile(
    r"\b(Symbol|Float)\('[\w.+-]*'|(\bL|(?<=\]))\['\w*'|\b[a-z_]+=(True|False|\d+)\b"
    r"|\.(size|stride|storage_offset|shape)\b|\b(math\.[a-z]|torch\._?sym_)\w*"
    r"|\b([A-Z][A-Za-z]*|[a-z]{1,3}\d+|\d[\d.]*(e[+-]?\d+)?|floor|ceiling|min|max|abs|round|int"
    r"|float|and|or|not|if|else|true|false|inf|oo|int_oo)\b"
)


class UnsafeError(ValueError):
    """Loading a file might run Python that came with it."""


def screened(data: bytes) -> bytes:
    """Give a new archive that has only the program and its tensors, or raise UnsafeError.

    It is a copy because torch's zip reader may find other members than Python's does.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer, "w") as new:
        members = {name.partition("/")[2]: name for name in old.namelist()}
        if _PROGRAM not in members:
            raise UnsafeError("it has no exported program, only pickles or compiled code")
        _require_plain(json.loads(old.read(members[_PROGRAM])))
        kept, pickles = {*_HEADERS, _PROGRAM}, {_SAMPLES}
        for kind in ("weights", "constants"):
            kept.add(listing := f"data/{kind}/model_{kind}_config.json")
            pickles.add(f"data/{kind}/model.pt")  # where older versions of torch put them all
            listed = json.loads(old.read(members[listing]))["config"] if listing in members else {}
            for name, entry in listed.items():
                if not re.fullmatch(_PAYLOAD, path := entry["path_name"]):
                    raise UnsafeError(f"its {name!r:.60} is a pickled Python object")
                pickled = entry["use_pickle"] and (kind, path[:6]) != ("constants", "custom")
                (pickles if pickled else kept).add(f"data/{kind}/{path}")
        for name in (kept | pickles) & members.keys():
            content = old.read(members[name])
            content = _tensors_only(content, name) if content and name in pickles else content
            new.writestr(f"archive/{name}", content)
    return buffer.getvalue()


def _tensors_only(content: bytes, member: str) -> bytes:
    """Read a pickle with torch's restricted unpickler, and write what that gave."""
    try:
        found = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UnsafeError(f"its {member} is a pickle of more than tensors") from None
    torch.save(found, buffer := io.BytesIO())
    return buffer.getvalue()


def _require_plain(value: Any, field: str = "") -> None:
    """Refuse text anywhere in a program's JSON that torch would turn into code."""
    if isinstance(value, list):
        for each in value:
            _require_plain(each, field)
    elif field in ("expr_str", "guards_code"):
        _require(r"[ ,()\[\]+\-*/%<>=!&|^~]*", _TERM.sub(" ", value), value)
    elif field in ("in_spec", "out_spec") and isinstance(value, str):
        _require_containers(json.loads(value)[1], _NAME if field == "in_spec" else "(?s).*")
    elif isinstance(value, dict):
        for key, each in value.items():
            _require_plain(each, key)
        for each in value.get("inputs", ()) if "nodes" in value else ():  # guards quote these
            _require(_QUOTABLE, each.get("as_string", ""))
    elif field in _FIELDS and isinstance(value, str):
        _require(_FIELDS[field], value)


def _require_containers(tree: dict[str, Any], keys: str) -> None:
    """Refuse arguments or results in containers for which torch would import a module."""
    context = tree["context"]
    if tree["type"] != "collections.namedtuple":  # whose context is a name that was registered
        context = json.loads(context) if isinstance(context, str) else context
        for key in context if isinstance(context, list) else [context]:
            if isinstance(key, dict | list):
                raise UnsafeError(f"its arguments or results need a class, {key!r:.80}")
            _require(keys, str(key))
    for child in tree["children_spec"]:
        _require_containers(child, keys)


def _require(pattern: str, text: str, shown: str | None = None) -> None:
    if not re.fullmatch(pattern, text):
        raise UnsafeError(f"it has {shown or text!r:.80} where a name or a length belongs")
