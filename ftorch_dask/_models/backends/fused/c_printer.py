"""Printing a Routine as C: in plain C99, or with the vector types of GCC and Clang.

Each instruction becomes one statement, so the order of the arithmetic and its bits are LLVM's. A
routine's vectors may be longer than a processor's. The printed function therefore takes one more
argument, the `count` of lanes that are wanted, and runs its body for a few lanes at a time. It
relies on kernel.c for its types, such as `float_16`, and for `load_float` and its like.
"""

import math
from typing import Any, NamedTuple

from ftorch_dask._models.backends import UnsupportedError
from ftorch_dask._models.backends.fused.ir import BYTES, Instruction, Routine, Term

_TYPES = {"float": "float", "double": "double", "i32": "int32_t", "i64": "int64_t"}
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "sdiv": "/", "shl": "<<", "ashr": ">>"}
_SIGNS |= {"fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/", "and": "&", "or": "|", "xor": "^"}
_SIGNS |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_CASTS = ("fpext", "fptrunc", "sitofp", "fptosi", "trunc", "sext")


class Form(NamedTuple):
    """A form of the code, with vectors of `width` bytes. Those for x86 name their `target`."""

    name: str
    width: int
    target: str = ""


FORMS = (
    Form("avx512", 64, "avx512f,avx512dq,avx512vl,avx2,fma"),
    Form("avx2", 32, "avx2,fma"),
    Form("neon", 16),
    Form("plain", 0),
)


def printed(code: Routine, name: str, form: Form) -> str:
    """Give the definition of a static function."""
    return _Printer(code, form).function(name)


def has_vectors(code: Routine) -> bool:
    return any(x.result and x.result.lanes for x in code.instructions)


def _needed(code: Routine) -> list[Instruction]:
    """Leave out prefetches, which plain C lacks, and values that a compiler would call unused."""
    kept, read = [], set[str]()
    for each in reversed(code.instructions):
        if each.result.name in read if each.result else str(each.operands[0]) != "@llvm.prefetch":
            kept.append(each)
            read.update(x.name for x in each.operands if isinstance(x, Term))
    return kept[::-1]


class _Printer:
    """Has a method for each kind of instruction, which gives its value or its statement."""

    def __init__(self, code: Routine, form: Form) -> None:
        self._code, self._form = code, form
        # Compilers split vectors that are longer than a register badly, so the widest kind decides.
        kinds = {x.result.kind for x in code.instructions if x.result and x.result.lanes}
        size = 8 if kinds & {"double", "i64"} else 4
        self._lanes, self._mask = form.width // size, f"i{8 * size}"

    def function(self, name: str) -> str:
        code, form = self._code, self._form
        lines = [f"{self._type(x)} {self._text(x)};" for x in code.locals]
        for instruction, operands, y in _needed(code):
            if not (method := getattr(self, f"print_{instruction}", None)):
                raise UnsupportedError(f"{instruction!r} has no form in C")
            text = method(y, *operands)
            lines.append(f"{self._type(y)} {self._text(y)} = {text};" if y else text)
            if form.width and instruction == "binary" and operands[0] == "fmul" and y and y.lanes:
                # Clang's -ffp-contract=fast ignores pragmas, and would fuse this with an addition.
                lines.append(f'__asm__("" : "+{"v" if form.target else "w"}"({self._text(y)}));')
        given = ", ".join(f"{self._type(x)} {self._text(x)}" for x in code.arguments)
        unused = "".join(f"(void){self._text(x)}; " for x in code.arguments)
        target = f'__attribute__((target("{form.target}"))) ' if form.target else ""
        loop = f"for (int64_t lane = 0; lane < count; lane += {self._lanes or 1}) "
        head = f"{target}static void {name}({given}, int64_t count) {{\n  {unused}(void)count;"
        return "\n    ".join([f"{head}\n  {loop * has_vectors(code)}{{", *lines]) + "\n  }\n}"

    def _is_vector(self, x: Term) -> bool:
        return bool(x.lanes and self._lanes)

    def _type(self, x: Term, kind: str | None = None) -> str:
        """Name the type of a term, or of its like in another `kind`. A condition is a mask."""
        kind = kind or x.kind
        if not self._is_vector(x):
            return {"ptr": "char *", "i1": "int"}.get(kind) or _TYPES[kind]
        return f"{_TYPES[self._mask if kind == 'i1' else kind]}_{self._lanes}"

    def _text(self, x: Term) -> str:
        if x.value is None:
            return x.name.removeprefix("%")
        if x.kind == "i1":
            text = str(-x.value if self._is_vector(x) else x.value)
        elif x.kind in ("float", "double") and not math.isfinite(x.value):
            text = str(x.value).upper().replace("INF", "INFINITY")
        else:
            text = x.value.hex() if isinstance(x.value, float) else str(x.value)
        return self._spread(x, f"({text})")

    def _spread(self, y: Term, scalar: str) -> str:
        """Put a scalar in each lane of `y`. Subtracting 0 changes no number, not even -0."""
        cast = f"({self._type(y).removesuffix(f'_{self._lanes}')}){scalar}"
        return f"({cast} - ({self._type(y)}){{0}})" if self._is_vector(y) else cast

    def _cast(self, x: Term, text: str, kind: str) -> str:
        """Convert the value in each lane."""
        if self._is_vector(x):
            return f"__builtin_convertvector({text}, {self._type(x, kind)})"
        return f"({self._type(x, kind)})({text})"

    def _address(self, pointer: Term, x: Term) -> str:
        return self._text(pointer) + f" + {BYTES[x.kind]} * lane" * bool(x.lanes)

    def print_binary(self, y: Term, operator: str, a: Term, b: Term) -> str:
        left, right = self._text(a), self._text(b)
        if "cmp" in operator:
            return self._cast(y, f"{left} {_SIGNS[operator[-2:]]} {right}", "i1")
        sign, kind = _SIGNS[operator], self._type(y)
        if operator in ("add", "sub", "mul", "shl"):  # which wrap round, as only unsigned ones may
            return f"({kind})((u{kind}){left} {sign} (u{kind}){right})"
        return f"{left} {sign} {right}"

    def print_negate(self, y: Term, x: Term) -> str:
        return f"-{self._text(x)}"

    def print_splat(self, y: Term, x: Term) -> str:
        return self._spread(y, "-" * (x.kind == "i1" and self._is_vector(y)) + self._text(x))

    def print_convert(self, y: Term, how: str, x: Term) -> str:
        if how in _CASTS and "i1" not in (x.kind, y.kind):
            return self._cast(x, self._text(x), y.kind)
        if how != "bitcast":
            raise UnsupportedError(f"{how} of {x.kind} has no form in C")
        if self._is_vector(x):
            return f"({self._type(y)}){self._text(x)}"
        return f"((union {{ {self._type(x)} a; {self._type(y)} b; }}){{{self._text(x)}}}).b"

    def print_select(self, y: Term, condition: Term, a: Term, b: Term) -> str:
        if not self._is_vector(condition):
            return " ".join([self._text(condition), "?", self._text(a), ":", self._text(b)])
        kind = "i1" if y.kind == "i1" else f"i{8 * BYTES[y.kind]}"
        return self._mixed(y, kind, self._cast(y, self._text(condition), kind), a, b)

    def _mixed(self, y: Term, kind: str, mask: str, a: Term, b: Term) -> str:
        """Take the bits of `a` that are in a `mask` of this `kind`, and the rest from `b`."""
        first, second = (f"({self._type(y, kind)}){self._text(x)}" for x in (a, b))
        return f"({self._type(y)})(({first} & {mask}) | ({second} & ~{mask}))"

    def print_at(self, y: Term, kind: str, pointer: Term, index: Term) -> str:
        return f"{self._text(pointer)} + (int64_t){BYTES[kind]} * {self._text(index)}"

    def print_load(self, y: Term, pointer: Term) -> str:
        if self._is_vector(y):
            return f"*({self._type(y)} *)({self._address(pointer, y)})"
        return f"load_{y.kind}({self._address(pointer, y)})"

    def print_store(self, y: None, x: Term, pointer: Term) -> str:
        if self._is_vector(x):
            return f"*({self._type(x)} *)({self._address(pointer, x)}) = {self._text(x)};"
        return f"store_{x.kind}({self._address(pointer, x)}, {self._text(x)});"

    def print_get(self, y: Term, local: Term) -> str:
        return self._text(local)

    def print_set(self, y: None, local: Term, x: Term) -> str:
        return f"{self._text(local)} = {self._text(x)};"

    def print_label(self, y: None, name: str) -> str:
        return f"{name}:;"

    def print_when(self, y: None, condition: Term, number: int) -> str:
        return f"if ({self._text(condition)}) {{"

    def print_end(self, y: None, number: int, then: str) -> str:
        return "}" if then == f"end{number}" else f"goto {then}; }}"

    def print_call(self, y: Any, called: str, *given: Term) -> str:
        name, texts = called.removeprefix("@llvm."), list(map(self._text, given))
        lanes = [f"[{i}]" for i in range(self._lanes)] or [""]
        if name == "vector.reduce.or":
            return f"({' | '.join(texts[0] + lane for lane in lanes)}) != 0"
        function = name.replace("roundeven", "rint") + "f" * (y.kind == "float")
        if not self._is_vector(y):
            return f"{function}({', '.join(texts)})"
        size = BYTES[y.kind]
        if name in ("fabs", "copysign"):
            sign = f"({self._type(y, f'i{8 * size}')}){self._text(y.like(-0.0))}"
            return self._mixed(y, f"i{8 * size}", sign, (*given, y.like(0))[1], given[0])
        if name in ("fma", "sqrt"):
            return self._intrinsic(name, size, texts)
        each = (f"{function}({', '.join(x + lane for x in texts)})" for lane in lanes)
        return f"{{{', '.join(each)}}}"

    def _intrinsic(self, name: str, size: int, texts: list[str]) -> str:
        """Call the processor's own instruction, for which C's vectors have no operator."""
        bits = 8 * size * self._lanes
        if self._form.target:
            name = f"_mm{bits}_{name.replace('fma', 'fmadd')}_p{'s' if size == 4 else 'd'}"
            return f"{name.replace('128', '')}({', '.join(texts)})"
        return f"v{name}{'q' * (bits == 128)}_f{8 * size}({', '.join(texts[-1:] + texts[:-1])})"
