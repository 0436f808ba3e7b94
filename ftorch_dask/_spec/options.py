"""Run options, with their defaults in Dask's config under ``ftorch.``."""

import re
from dataclasses import dataclass, fields
from typing import Any, Self

import dask.config

from ftorch_dask._spec.errors import one_of, whole_number

PRECISIONS = ("native", "tf32", "bfloat16", "float16")
_DEFAULTS = {
    "device": "auto",
    "batch_size": "auto",
    "optimize": True,
    "precision": "native",
    "threads": "auto",
    "tile_size": "auto",
    "gpu": None,
    "cache_size": 8,
    "tune_malloc": True,
}
dask.config.update_defaults({"ftorch": _DEFAULTS})


def setting(name: str) -> Any:
    """Read this process's value of ``ftorch.<name>``."""
    return dask.config.get(f"ftorch.{name}", _DEFAULTS[name])


@dataclass(frozen=True)
class Options:
    """How to run, as settled when the call was made. None stands for "auto"."""

    device: str
    batch_size: int | None
    optimize: bool
    precision: str
    threads: int | None
    tile_size: int | None
    seed: int | None = None
    members: int | None = None

    @classmethod
    def read(cls, **given: Any) -> Self:
        names = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in names]:
            raise TypeError(f"{unknown} are not run options. These are: {', '.join(names)}.")
        values = {name: setting(name) for name in names if name in _DEFAULTS} | given
        seed, members = values.get("seed"), values.get("members")
        if seed is not None and whole_number(seed, "seed", 0) >= 1 << 63:
            raise ValueError(f"seed must be under 2**63, not {seed}.")
        if members is not None and whole_number(members, "members") > 1 << 20:
            raise ValueError(f"members is {members:,}, and the limit is {1 << 20:,}.")
        if not re.fullmatch(r"auto|cpu|mps|(cuda|xpu)(:\d+)?", device := str(values["device"])):
            raise ValueError(
                f"device must be 'auto', 'cpu', 'cuda[:N]', 'mps' or 'xpu', not {device!r}."
            )
        return cls(
            device=device,
            batch_size=_auto_or_number(values["batch_size"], "batch_size"),
            optimize=bool(one_of(values["optimize"], (True, False), "optimize")),
            precision=one_of(values["precision"], PRECISIONS, "precision"),
            threads=_auto_or_number(values["threads"], "threads"),
            tile_size=_auto_or_number(values["tile_size"], "tile_size"),
            seed=None if seed is None else int(seed),
            members=None if members is None else int(members),
        )


def _auto_or_number(value: Any, role: str) -> int | None:
    return None if value == "auto" else whole_number(value, f"{role}, unless 'auto',")
