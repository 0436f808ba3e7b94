"""The text of a scheme's files: the kernel in C, the Fortran module, and CCPP's metadata."""

import hashlib
import itertools
import os
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any, NamedTuple

from ftorch_dask._engine.seeds import hashed
from ftorch_dask._engine.trials import unobserved
from ftorch_dask._io.fortran.scheme import TEST_COLUMNS, TEST_SEED, TEST_STEP, Scheme
from ftorch_dask._io.location import Location
from ftorch_dask._models.backends.fused import philox
from ftorch_dask._models.backends.fused.c_steps import TILE
from ftorch_dask._models.formats.archive import ModelArchive
from ftorch_dask._spec.errors import OptionError, one_of
from ftorch_dask._spec.spec import Spec
from ftorch_dask._spec.version import __version__

_REALS = {"float32": "float", "float64": "double"}
_NAME = re.compile(r"[A-Za-z]\w*", re.ASCII)
_LONGEST, _LONGEST_MODULE = 63, 40  # the second leaves room for suffixes, and on a line
# Fortran's keywords, and the names that an argument would hide from the body of the subroutine.
_TAKEN = """allocate associate block call case character class close common complex contains
    continue cycle data deallocate dimension do else end entry equivalence exit external forall
    format function goto if implicit import include integer intent interface logical module namelist
    open parameter pointer print private procedure program public read real return save select stop
    subroutine target then type use where while write c_loc c_ptr check_shape element_places
    kind_phys min n_columns next_column present run_columns shape size""".split()
# CCPP's standard names for the usual vertical dims. Any other dim keeps its own name.
_DIMENSIONS = {
    **dict.fromkeys("lev level levels layer pfull pver z".split(), "vertical_layer_dimension"),
    **dict.fromkeys("ilev interface phalf pverp".split(), "vertical_interface_dimension"),
}
_UNITS = re.compile(r"[\w%][\w %.^*/()+-]*", re.ASCII)


class _Dummy(NamedTuple):
    """An argument of the subroutine. One with a value for each column has its core `sizes`."""

    name: str
    type: str
    intent: str
    sizes: dict[str, int] | None
    about: str
    standard_name: Any
    units: Any

    @property
    def optional(self) -> bool:
        return self.type == "logical"

    def declaration(self) -> str:
        more = ", optional" * self.optional + ", target" * self.type.startswith("real")
        colons = "" if self.sizes is None else f"(:{', :' * len(self.sizes)})"
        return f"{self.type}, intent({self.intent}){more} :: {self.name}{colons}"

    def check(self) -> str:
        lengths = "".join(f",{n}" for n in (self.sizes or {}).values())  # a space could end a line
        given = f'shape({self.name}), [n_columns{lengths}], "{self.name}(columns{lengths})"'
        call = f"call check_shape({given}, errmsg, errflg)"
        return f"if (present({self.name})) " * self.optional + call

    def elements(self) -> Iterator[str]:
        """Yield an array's first element, and then the next along each axis."""
        nexts = ["next_column", *(str(min(n, 2)) for n in (self.sizes or {}).values())]
        for axis in range(-1, len(nexts)):
            yield f"{self.name}({', '.join(x if i == axis else '1' for i, x in enumerate(nexts))})"

    def metadata(self) -> dict[str, Any]:
        texts = (_NAME, self.standard_name), (_UNITS, self.units)
        if not all(isinstance(x, str) and pattern.fullmatch(x) for pattern, x in texts):
            raise ValueError(
                f"CCPP needs plain units and a standard name for {self.name!r}, which has "
                f"{self.units!r} and {self.standard_name!r}. Give its Var units=, and "
                "attrs={'standard_name': ...}."
            )
        core = [_DIMENSIONS.get(x) or _fortran_name(x, (), _LONGEST) for x in self.sizes or ()]
        dims = "" if self.sizes is None else ", ".join(["horizontal_loop_extent", *core])
        base, _, kind = self.type.removesuffix(")").partition("(")
        found = {"standard_name": self.standard_name, "units": self.units}
        found |= {"dimensions": f"({dims})", "type": base, "kind": kind, "intent": self.intent}
        return {key: x for key, x in (found | {"optional": self.optional}).items() if x}


def export_fortran(
    archive: ModelArchive,
    spec: Spec,
    folder: str | os.PathLike[str],
    name: str | None,
    dtype: str,
    ccpp: bool,
    dims: Sequence[str],
) -> list[Path]:
    """Write the files, once the text of all of them is made."""
    if not (place := Location.of(folder)).is_local:
        raise ValueError(f"Source is written to a local folder, which {place} is not.")
    one_of(dtype, tuple(_REALS), "dtype")
    if isinstance(dims, str) or not len(set(dims)) == len(dims) == 2:
        fault = f"draw_dims names the offline data's two dims, for steps and columns, not {dims!r}."
        raise OptionError(fault, "draw_dims")
    # A module cannot have the name of anything that it uses, and nor can its subroutines.
    code = re.sub(r'!.*|".*"|\$\w+', "", _template("module.f90").template)
    taken = {*_TAKEN, *_NAME.findall(code), "c_float", "c_double", "kernel"}
    name = _fortran_name(spec.name, taken, _LONGEST_MODULE) if name is None else name
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_MODULE or name.lower() in taken:
        form = f"Use up to {_LONGEST_MODULE} letters, digits and underscores, with a letter first."
        rule = "Fortran or the module itself uses that word." if name.lower() in taken else form
        raise OptionError(f"{name!r} cannot name the module. {rule}", "name")
    with unobserved():
        source = _Source(Scheme(archive, spec, dtype, dims), name, archive.sha256)
    texts = {f"{name}.f90": source.module(ccpp), f"{name}_kernel.h": source.header()}
    texts |= {f"{name}_kernel.c": source.kernel}
    texts |= {f"{name}.meta": source.metadata()} if ccpp else {}
    place.make_folder()
    for file, text in texts.items():
        (place / file).replace(text.encode())
    return [Path(place.path, file) for file in texts]


def _others(scheme: Scheme, name: str) -> Iterator[_Dummy]:
    """Yield the arguments that come after the arrays."""
    step, column = (f"its label along {dim!r} offline" for dim in scheme.dims)
    reason = "what went wrong"
    yield _Dummy("errmsg", "character(len=*)", "out", None, reason, "ccpp_error_message", "none")
    yield _Dummy("errflg", "integer", "out", None, "0 unless it failed", "ccpp_error_code", "1")
    if scheme.draws:
        yield _Dummy("seed", "integer", "in", None, "as offline", f"seed_for_{name}", "1")
        yield _Dummy("step", "integer", "in", None, step, "current_timestep_number", "count")
        yield _Dummy("column", "integer", "in", {}, column, "global_column_index", "index")
    if "outside" in scheme.flags:
        about = "optional. True where an input is outside its training range"
        yield _Dummy("outside", "logical", "out", {}, about, f"flag_for_outside_{name}", "flag")


class _Source:
    """Writes the text of each of a scheme's files."""

    def __init__(self, scheme: Scheme, name: str, sha256: str) -> None:
        self._scheme, self._name, self._sha256 = scheme, name, sha256
        self._fields, spec = {"name": name, "real": _REALS[scheme.dtype.name]}, scheme.spec
        self._arrays, self._others = list[_Dummy](), list(_others(scheme, name))
        taken = {*_TAKEN, *(x.name for x in self._others), name.lower(), f"{name.lower()}_run"}
        for number, (var, x) in enumerate(scheme.inputs + scheme.outputs):
            mapped = _fortran_name(var.name, taken, _LONGEST)
            taken.add(mapped.lower())
            intent = "in" if number < len(scheme.inputs) else "out"
            about = f"in {units}" if (units := var.result_attrs.get("units")) else "no units stated"
            about += f". This is {var.name!r}, renamed for Fortran" * (mapped != var.name)
            if intent == "out" and var.name in spec.state:
                old = self._arrays[spec.inputs.names.index(spec.state[var.name])]
                about += f". Copy it to {old.name} for the next step"
            sizes = dict(zip(var.dims, x.shape[1:], strict=True))
            described = about, var.attrs.get("standard_name"), units
            self._arrays.append(_Dummy(mapped, "real(kind_phys)", intent, sizes, *described))
        self.kernel = self._kernel()
        self._fields["stamp"] = hashlib.sha256(self.kernel.encode()).hexdigest()[:12]

    def _kernel(self) -> str:
        scheme, steps, count = self._scheme, self._scheme.steps, len(self._scheme.inputs)
        arrays, tests = [], [x.values for x in scheme.inputs + scheme.outputs]
        for row, x in zip(steps.inputs[:count] + steps.outputs, tests, strict=False):
            shape = ", ".join(map(str, x.shape[1:] or [1]))
            arrays.append(f"  {{{row}, {x.ndim - 1}, {x[0].size}, {{{shape}}}, {steps.table(x)}}},")
        kinds = sorted({normal for normal, _ in scheme.draws})
        draws = zip(steps.inputs[count:], scheme.draws, strict=True)
        flags = zip(scheme.flags, steps.outputs[len(scheme.outputs) :], strict=True)
        return _template("kernel.c").substitute(
            dict.fromkeys(["outside", "nan", "index"], -1) | dict(flags) | self._fields,
            steps=steps.text([philox.routine(TILE.lanes, normal) for normal in kinds]),
            arrays="\n".join(arrays),
            axes=max(1, *(x.ndim - 1 for x in tests)),
            inputs=count,
            nan_status=3 if scheme.spec.missing == "raise" else 0,
            draws="".join(f"{{{row}, {n}, {kinds.index(x)}}}, " for row, (x, n) in draws),
            step_dim=f"{hashed(scheme.dims[0]):#x}u",
            column_dim=f"{hashed(scheme.dims[1]):#x}u",
            test_columns=TEST_COLUMNS,
            test_seed=TEST_SEED,
            test_step=TEST_STEP,
        )

    def header(self) -> str:
        about = "\n".join(["/*", *_comment(self._about(self._arrays), " *"), " */"])
        return _template("kernel.h").substitute(self._fields, about=about)

    def module(self, ccpp: bool) -> str:
        run, dummies = f"{self._name}_run", self._arrays + self._others
        marks = f"  !> \\section arg_table_{run} Argument Table\n  !! \\htmlinclude {run}.html\n"
        heading = f"recursive subroutine {run}({', '.join(x.name for x in dummies)})"
        elements = list(enumerate((each for x in self._arrays for each in x.elements()), 1))
        others = ", ".join(f"{x.name}={x.name}" for x in self._others)
        return _template("module.f90").substitute(
            self._fields,
            bits=8 * self._scheme.dtype.itemsize,
            about="\n".join(_comment(self._about(dummies), "!")),
            heading=marks * ccpp + _code([heading], 2),
            declarations=_code(x.declaration() for x in dummies),
            places=len(elements),
            first=dummies[0].name,
            checks=_code(x.check() for x in dummies if x.sizes is not None),
            addresses=_code(f"element_places({i}) = c_loc({x})" for i, x in elements),
            call=_code([f"call run_columns(n_columns, element_places, {others})"]),
        )

    def metadata(self) -> str:
        tables = {
            "ccpp-table-properties": {"name": self._name, "type": "scheme"},
            "ccpp-arg-table": {"name": f"{self._name}_run", "type": "scheme"},
            **{f" {x.name} ": x.metadata() for x in self._arrays + self._others},
        }
        standards = [x.standard_name.lower() for x in self._arrays + self._others]
        if repeated := sorted({x for x in standards if standards.count(x) > 1}):
            raise ValueError(f"CCPP takes each standard name once, and {repeated} are repeated.")
        return "".join(
            f"[{title}]\n" + "".join(f"  {key} = {x}\n" for key, x in table.items())
            for title, table in tables.items()
        )

    def _about(self, dummies: Sequence[_Dummy]) -> Iterator[str]:
        """Describe the scheme and these arguments."""
        spec = self._scheme.spec
        yield f"The parameterization {spec.name!r}, written by ftorch_dask {__version__}."
        yield f"The model's SHA-256 is {self._sha256}."
        yield f"Compile {self._name}_kernel.c and {self._name}.f90, and link both with libm."
        yield ""
        yield f"The arguments, in order. Reals are {self._scheme.dtype}, with any strides."
        for x in dummies:
            sizes = "".join(f", {dim}={n}" for dim, n in (x.sizes or {}).items())
            shape = f"(column{sizes})" * (x.sizes is not None)
            yield f"  {x.name}{shape}: {x.intent}put, {x.about}."
        yield ""
        for dim in dict.fromkeys(dim for x in dummies for dim in x.sizes or ()):
            labels = spec.coords.get(dim)
            order = "as in training" if labels is None else f"from {labels[0]} to {labels[-1]}"
            yield f"The order along {dim} is {order}."
        yield f"NaN is treated as missing={spec.missing!r}."


def _template(name: str) -> Template:
    return Template(files(__package__).joinpath(name).read_text())


def _fortran_name(text: str, taken: Iterable[str], longest: int) -> str:
    """Map text to a name that Fortran takes, and that is not `taken` in either case."""
    stem = re.sub(r"^(?![A-Za-z])", "x", re.sub("[^A-Za-z0-9]", "_", text))
    suffixes = itertools.chain([""], (f"_{n}" for n in itertools.count(2)))
    names = (stem[: longest - len(suffix)] + suffix for suffix in suffixes)
    return next(name for name in names if name.lower() not in taken)


def _code(statements: Iterable[str], indent: int = 4) -> str:
    """Indent statements, and continue the long ones."""
    margins = {"initial_indent": " " * indent, "subsequent_indent": " " * (indent + 4)}
    wrapper = textwrap.TextWrapper(98, break_long_words=False, **margins)  # type: ignore[arg-type]
    return "\n".join(" &\n".join(wrapper.wrap(x)) for x in statements)


def _comment(paragraphs: Iterable[str], mark: str) -> Iterator[str]:
    """Wrap text as a comment. Spell out whatever could end or continue one, even under cpp."""
    for text in paragraphs:
        plain = re.sub(
            r"[^ -~]|[\\$]|(?<=\*)/|(?<=/)\*|(?<=\?)\?", lambda x: f"<U+{ord(x[0]):04X}>", text
        )
        for line in textwrap.wrap(plain, 97, subsequent_indent="    ") or [""]:
            yield f"{mark} {line}".rstrip()
