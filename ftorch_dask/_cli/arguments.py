"""The command line. This does not import torch, so that --help is quick."""

import argparse
import contextlib
import importlib
import json
import multiprocessing.forkserver
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from ftorch_dask._grids.geometry import RULES
from ftorch_dask._spec.errors import OptionError
from ftorch_dask._spec.options import PRECISIONS

CAN_FORK = "forkserver" in multiprocessing.get_all_start_methods()
_COMMANDS = "ftorch_dask._cli.commands"  # imported only once the arguments are parsed
_MANY: dict[str, Any] = {"action": "extend", "default": []}
# How the command spells each option that an OptionError may name.
_FLAGS = {
    "rename": "--rename SPEC=DATA, or SPEC=CENTRES:FACES",
    "boundary": "--boundary DIM=RULE",
    "units": "--units NAME=UNITS",
    "initial": "--initial NAME=0",
    "rollout": "--along DIM",
    "dt": "--dt SECONDS",
    "steps": "--steps N",
    "seed": "--seed N",
    "mask": "--mask NAME, or INPUT=NAME",
    "weights": "--weights NAME, or --weights none",
    "over": "--over DIM,DIM",
    "chunks": "--chunks DIM=N",
    "group": "--group NAME",
    "concat_dim": "--concat-dim DIM",
    "overwrite": "--overwrite",
    "resume": "--resume",
    "append": "--append DIM",
    "zarr_format": "--zarr-format N",
    "name": "--name NAME",
    "sizes": "--sizes DIM=N",
    "draw_dims": "--draw-dims DIM,DIM",
}


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    if args.command in ("apply", "score") and args.workers and CAN_FORK:
        # The fork server imports torch once for all workers, while this process does the same.
        multiprocessing.set_forkserver_preload([_COMMANDS])
        multiprocessing.forkserver.ensure_running()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            return getattr(importlib.import_module(_COMMANDS), args.command)(args)
    except KeyboardInterrupt:
        print("ftorch-dask: interrupted", file=sys.stderr)
        return 128 + signal.SIGINT
    except Exception as error:
        if args.traceback:
            raise
        print("ftorch-dask: error:", _one_line(error), file=sys.stderr)
        return 1


def _show_warning(message: Warning | str, *args: Any, **kwargs: Any) -> None:
    print("ftorch-dask: warning:", *str(message).split(), file=sys.stderr)


def _one_line(error: Exception) -> str:
    # A model's error has its source between the first line and the last.
    lines = str(error).strip().splitlines() or [type(error).__name__]
    parts = [lines[0], lines[-1], *getattr(error, "__notes__", [])]
    if isinstance(error, OptionError) and error.option in _FLAGS:
        parts.append(f"Here, that is {_FLAGS[error.option]}.")
    elif isinstance(error, ImportError):
        parts.append("The command needs its extra: pip install 'ftorch-dask[cli]'.")
    *earlier, last = dict.fromkeys(parts)
    return " ".join(" ".join([*(x + "." * x[-1:].isalnum() for x in earlier), last]).splitlines())


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see --help)\n")


def _pairs(text: str) -> list[tuple[str, str]]:
    parts = [part.partition("=") for part in text.split(",")]
    if not all(key.strip() and value.strip() for key, _, value in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE, or several with commas")
    return [(key.strip(), value.strip()) for key, _, value in parts]


def _number_or_word(text: str) -> int | float | str:
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text)
    return text


def _valued_pairs(text: str) -> list[tuple[str, Any]]:
    return [(key, _number_or_word(value)) for key, value in _pairs(text)]


def _for_all_or_some(text: str) -> list[tuple[str, str]]:
    """Read NAME=VALUE pairs, where a VALUE alone is for all names and gets the name ""."""
    parts = (part.strip() for part in text.split(","))
    return [("", part) if part and "=" not in part else _pairs(part)[0] for part in parts]


def _rules(text: str) -> list[tuple[str, Any]]:
    pairs = _for_all_or_some(text)
    ends = ((dim, tuple(map(_number_or_word, rule.split(":")))) for dim, rule in pairs)
    return [(dim, rules if len(rules) > 1 else rules[0]) for dim, rules in ends]


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _storage(text: str) -> list[tuple[str, Any]]:
    try:
        if text.lstrip().startswith("{"):
            return list(json.loads(text).items())
        flags = {"true": True, "false": False}
        return [(key, flags.get(value.lower(), value)) for key, value in _pairs(text)]
    except (ValueError, argparse.ArgumentTypeError):  # whose text would show a secret key
        raise argparse.ArgumentTypeError("it takes KEY=VALUE pairs, or a JSON object") from None


def counts(text: str) -> list[int]:  # argparse shows this name in its error
    return [int(part) for part in text.split(",")]


def _add_data(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file that Parameterization.save wrote")
    add("inputs", metavar="INPUT", nargs="+", help="NetCDF files, Zarr stores, globs or URLs")
    _add_call(parser)


def _add_call(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--group", metavar="NAME", help="read this NetCDF or Zarr group")
    add("--sel", type=_pairs, metavar="DIM=LABELS", help="as time=2000-01:2000-12,lev=500", **_MANY)
    add("--isel", type=_pairs, metavar="DIM=CELLS", help="by position, as y=0:-1,x=1:-1", **_MANY)
    add("--drop", type=_names, metavar="NAME,NAME", help="leave out these coordinates", **_MANY)
    land = "a variable that is 0 where there is no data; or INPUT=NAME for each input"
    add("--mask", type=_for_all_or_some, metavar="NAME", help=land, **_MANY)
    add("--units", type=_pairs, metavar="NAME=UNITS", help="override a wrong label", **_MANY)
    add("--chunks", type=_valued_pairs, metavar="DIM=N", help="such as time=4,lat=-1", **_MANY)
    renamed = "the data's word for a name, or CENTRES:FACES"
    add("--rename", type=_pairs, metavar="SPEC=DATA", help=renamed, **_MANY)
    rules = f"{', '.join(RULES)} or a number; or LOW:HIGH. A RULE alone is for all other dims"
    add("--boundary", type=_rules, metavar="DIM=RULE", help=rules, **_MANY)
    links = "fv3, or a JSON file of xgcm's face_connections"
    add("--faces", type=_pairs, metavar="DIM=LINKS", help=links)
    add("--concat-dim", metavar="DIM", help="join inputs along this dim, in the order given")
    add = parser.add_argument_group("run options").add_argument
    add("--device", help="auto, cpu, cuda, cuda:N, mps or xpu")
    add("--batch-size", type=_number_or_word, metavar="N", help="samples in a forward pass")
    add("--tile-size", type=_number_or_word, metavar="N", help="the longest side of a tile")
    add("--threads", type=_number_or_word, metavar="N", help="threads in each task")
    add("--optimize", action=argparse.BooleanOptionalAction, help="use the tuned kernels")
    add("--precision", choices=PRECISIONS)
    add("--seed", type=int, metavar="N", help="make a random model's numbers repeat")
    add("--members", type=int, metavar="N", help="run so many draws, along a dim 'member'")


def _add_apply(parser: argparse.ArgumentParser) -> None:
    _add_data(parser)
    group = parser.add_argument_group("output options")
    add = group.add_argument
    add("-o", "--output", required=True, help="a path or URL that ends in .zarr or .nc")
    add("--keep", type=_names, metavar="NAME,NAME", help="carry these variables over", **_MANY)
    add("--mean", type=_names, metavar="DIM,DIM", help="write only this weighted mean", **_MANY)
    sizes = "the cells' sizes for --mean, or none (default: bounds, cell_measures or latitudes)"
    add("--weights", type=_names, metavar="NAME", help=sizes, **_MANY)
    add("--each", action="store_true", help="OUTPUT is a folder, with an output for each input")
    add("--append", metavar="DIM", help="add the new steps to a finished Zarr store")
    add("--zarr-format", type=int, choices=(2, 3), help="default 2")
    add("--compress", action="store_true", help="compress NetCDF, as Zarr always is")
    add = group.add_mutually_exclusive_group().add_argument
    add("--overwrite", action="store_true", help="replace the output, once the new one is whole")
    add("--resume", action="store_true", help="compute only the chunks or files that are missing")
    _add_running(parser)


def _add_score(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("models", metavar="MODEL", nargs="+", help="files that Parameterization.save wrote")
    both = "files, stores or globs, with the inputs and with the truth under the outputs' names"
    add("--data", dest="inputs", metavar="INPUT", nargs="+", required=True, help=both)
    add("-o", "--output", help="a .html file for the report, or a .nc or .zarr for the numbers")
    add("--overwrite", action="store_true", help="replace numbers that are there")
    add("--over", type=_names, metavar="DIM,DIM", help="default: all but levels and leads", **_MANY)
    add("--weights", type=_names, metavar="NAME", help="the cells' sizes, or none", **_MANY)
    _add_call(parser)
    _add_running(parser)


def _add_running(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("rollout options").add_argument
    add("--along", metavar="DIM", help="step along this dim, carrying the model's state")
    starts = "a file, or NAME=NUMBER (default: the inputs' first step)"
    add("--initial", action="append", default=[], metavar="START", help=starts)
    add("--steps", type=int, metavar="N", help="how many (default: as many as the inputs have)")
    add("--every", type=int, metavar="N", help="keep only steps 0, N, 2N and so on")
    add("--tendencies", type=_pairs, metavar="OUTPUT=INPUT", help="advance inputs", **_MANY)
    add("--dt", type=float, metavar="SECONDS", help="the time step (default: from the labels)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--scheduler", metavar="ADDRESS", help="run on a cluster (default: threads here)")
    add("--scheduler-file", metavar="FILE", help="the same, from the scheduler's file")
    add("--workers", type=int, metavar="N", help="run on N local processes")


def _add_bench(parser: argparse.ArgumentParser) -> None:
    _add_data(parser)
    add = parser.add_argument
    add("--workers", type=counts, default=[1, 2, 4], metavar="N,N", help="default 1,2,4")
    add("--scaling", choices=("strong", "weak"), default="strong")
    add("--plot", metavar="FILE", help="save a plot here")


def _add_inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a TorchScript or .pt2 file")


def _add_export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a file that Parameterization.save wrote")
    add("-o", "--output", required=True, metavar="FOLDER", help="where to write the source")
    add("--name", help="the Fortran module's (default: the model's)")
    add("--dtype", choices=("float64", "float32"), default="float64", help="of the host's arrays")
    add("--ccpp", action="store_true", help="also write CCPP's metadata")
    add("--sizes", type=_valued_pairs, metavar="DIM=N", help="lengths of core dims", **_MANY)
    dims = "the offline dims that a random model's step and column count (default: time,ncol)"
    add("--draw-dims", type=_names, default=["time", "ncol"], metavar="DIM,DIM", help=dims)


def _parser() -> argparse.ArgumentParser:
    purpose = "Run a PyTorch parameterization over model output."
    top = _Parser(prog="ftorch-dask", description=purpose)
    commands = top.add_subparsers(dest="command", required=True)
    for name, add_own, summary in (
        ("apply", _add_apply, "Run a model over data, and write the result."),
        ("score", _add_score, "Score models against the truth, and write a report."),
        ("check", _add_data, "Try a model on a small sample of the data."),
        ("inspect", _add_inspect, "Describe a model file."),
        ("export", _add_export, "Write a column model as Fortran and C source."),
        ("bench", _add_bench, "Time a model at several local worker counts."),
    ):
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(along=None, append=None, keep=[], mean=[], weights=[])
        add_own(command)
        add = command.add_argument
        add("--storage-options", type=_storage, metavar="KEY=VALUE", help="for URLs", **_MANY)
        add("--traceback", action="store_true", help="show where an error arose")
    return top
