"""Writing routines with Python's operators, printing them as LLVM, and compiling them.

A Routine is a list of instructions, which `c_printer` also prints, so a new kind of instruction
needs a form in both. That printer runs a vector's lanes a few at a time. So a step must reach its
samples through whole vectors alone, and never through a scalar load or store of one lane.
"""

from __future__ import annotations

import functools
import hashlib
import struct
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ftorch_dask._models.backends import UnsupportedError

BYTES = {"float": 4, "double": 8, "i32": 4, "i64": 8, "i8": 1, "ptr": 8}
_LOCK = threading.Lock()
_ENGINES: list[Any] = []
# How each instruction is printed, from its operands and its result `y`.
_FORMS = {
    "binary": "{y.name} = {0} {1}, {2.name}",
    "negate": "{y.name} = fneg {0}",
    "splat": "{y.name}.first = insertelement {y.type} poison, {0}, i32 0\n{y.name} = shufflevector "
    "{y.type} {y.name}.first, {y.type} poison, <{y.lanes} x i32> zeroinitializer",
    "convert": "{y.name} = {0} {1} to {y.type}",
    "select": "{y.name} = select {0}, {1}, {2}",
    "at": "{y.name} = getelementptr {0}, {1}, {2}",
    "load": "{y.name} = load {y.type}, {0}, align 1",
    "store": "store {0}, {1}, align 1",
    "get": "{y.name} = load {y.type}, ptr {0.name}",
    "set": "store {1}, ptr {0.name}",
    "when": "br {0}, label %then{1}, label %end{1}\nthen{1}:",
    "end": "br label %{1}\nend{0}:",
    "label": "br label %{0}\n{0}:",
}


class Target(NamedTuple):
    """A processor. A vector is `width` bytes, and there are that many `registers` of them."""

    triple: str
    cpu: str
    features: str
    width: int
    registers: int


@functools.cache
def host() -> Target:
    import llvmlite.binding as llvm

    triple, has = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if triple.startswith(("aarch64", "arm64")):
        shape = 16, 32
    elif has.get("fma") and has.get("avx2"):
        shape = (64, 32) if has.get("avx512f") else (32, 16)
    else:
        raise UnsupportedError("this processor has neither AVX2 nor NEON")
    return Target(triple, llvm.get_host_cpu_name(), has.flatten(), *shape)


def optimized(text: str, target: Target) -> tuple[Any, Any]:
    """Parse and optimize a module, and return it with the machine that it is for."""
    import llvmlite.binding as llvm

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, jit=True
    )
    module = llvm.parse_assembly(text, llvm.create_context())
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    passes.run(module, builder)
    return module, machine


@functools.cache
def compiled(target: Target, write: Callable[..., Routine], *args: Any) -> int:
    """Compile `write(*args)` and return its address. All models in the process share the code."""
    import llvmlite.binding as llvm

    with _LOCK:
        _ENGINES.append(llvm.create_mcjit_compiler(*optimized(str(write(*args)), target)))
        return _ENGINES[-1].get_function_address("kernel")


def _binary(on_floats: str, on_integers: str, swap: bool = False) -> Any:
    def method(self: Term, other: Any) -> Term:
        a, b = (self.like(other), self) if swap else (self, self.like(other))
        operator = on_floats if self.kind in ("float", "double") else on_integers
        kind = "i1" if "cmp" in operator else self.kind
        return self.code.emit(kind, self.lanes, "binary", operator, a, b)

    return method


class Term:
    """A scalar, or a vector of `lanes`, whose `kind` is an LLVM type such as "float".

    Each operator writes one instruction. None reorders or contracts floating-point arithmetic.
    A literal has a `value`.
    """

    def __init__(self, code: Routine, kind: str, lanes: int, name: str, value: Any = None) -> None:
        self.code, self.kind, self.lanes, self.name, self.value = code, kind, lanes, name, value
        self.type = f"<{lanes} x {kind}>" if lanes else kind

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", swap=True)
    __truediv__, __rtruediv__ = _binary("fdiv", "sdiv"), _binary("fdiv", "sdiv", swap=True)
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr")
    __lt__, __le__ = _binary("fcmp olt", "icmp slt"), _binary("fcmp ole", "icmp sle")
    __gt__, __ge__ = _binary("fcmp ogt", "icmp sgt"), _binary("fcmp oge", "icmp sge")
    __eq__, __ne__ = _binary("fcmp oeq", "icmp eq"), _binary("fcmp une", "icmp ne")

    def __neg__(self) -> Term:
        return self.code.emit(self.kind, self.lanes, "negate", self)

    def like(self, value: Any) -> Term:
        """Give a number or a scalar this term's type."""
        if isinstance(value, Term):
            return value.splat(self.lanes)
        return self.code.literal(self.kind, value, self.lanes)

    def splat(self, lanes: int) -> Term:
        return self if lanes == self.lanes else self.code.emit(self.kind, lanes, "splat", self)

    def convert(self, how: str, kind: str) -> Term:
        return self.code.emit(kind, self.lanes, "convert", how, self)

    def to(self, kind: str) -> Term:
        """Cast a float or a condition to a float of this kind."""
        if self.kind == "i1":
            return where(self, self.code.literal(kind, 1, self.lanes), 0)
        how = "fpext" if kind == "double" else "fptrunc"
        return self if kind == self.kind else self.convert(how, kind)

    def call(self, name: str, *others: Any) -> Term:
        """Call one of LLVM's exactly rounded intrinsics."""
        return self.code.call(f"@llvm.{name}", self, *map(self.like, others), like=self)

    def at(self, offset: Any, kind: str = "i8") -> Term:
        """Move an address on by `offset` items, which may be a vector."""
        index = offset if isinstance(offset, Term) else self.code.literal("i64", offset)
        return self.code.emit("ptr", index.lanes, "at", kind, self, index)

    def load(self, kind: str, index: Any = 0, lanes: int = 0) -> Term:
        return self.code.emit(kind, lanes, "load", self.at(index, kind))

    def prefetch(self, cache: int) -> None:
        """Ask for the line at this address, into the cache of this level. Any address is safe."""
        options = (self.code.literal("i32", n) for n in (0, 4 - cache, 1))
        self.code.call("@llvm.prefetch", self, *options)

    def store(self, value: Term, index: Any = 0) -> None:
        self.code.do("store", value, self.at(index, value.kind))


def where(condition: Term, a: Any, b: Any) -> Term:
    x = a if isinstance(a, Term) else b
    return x.code.emit(x.kind, x.lanes, "select", condition, x.like(a), x.like(b))


class Local:
    """A variable that a loop may change. It ends up in a register."""

    def __init__(self, first: Term) -> None:
        code = first.code
        self._place = Term(code, first.kind, first.lanes, f"%local{len(code.locals)}")
        code.locals.append(self._place)
        self.set(first)

    def get(self) -> Term:
        x = self._place
        return x.code.emit(x.kind, x.lanes, "get", x)

    def set(self, value: Term) -> None:
        value.code.do("set", self._place, value)


class Instruction(NamedTuple):
    """One of `_FORMS`, or a "call". Any other `name` is LLVM's own text, which has no form in C."""

    name: str
    operands: tuple[Any, ...]
    result: Term | None = None


class Routine:
    """One function, whose `arguments` are of the given kinds. Its text is LLVM's."""

    def __init__(self, *kinds: str) -> None:
        self.arguments = [Term(self, kind, 0, f"%argument{i}") for i, kind in enumerate(kinds)]
        self.instructions: list[Instruction] = []
        self.locals: list[Term] = []

    def __str__(self) -> str:
        declared: dict[str, None] = {}
        lines = [f"{x.name} = alloca {x.type}" for x in self.locals]
        for name, operands, y in self.instructions:
            if name in _FORMS:
                lines.append(_FORMS[name].format(*operands, y=y))
                continue
            if name == "call":
                (called, *given), result = operands, y.type if y else "void"
                if isinstance(called, str):
                    types = ", ".join(x.type for x in given)
                    called += f".{hashlib.md5(types.encode()).hexdigest()[:6]}"
                    declared[f"declare {result} {called}({types})"] = None
                listed = ", ".join(map(str, given))
                name = f"call {result} {getattr(called, 'name', called)}({listed})"
            lines.append(f"{y.name} = {name}" if y else name)
        head = f"define void @kernel({', '.join(map(str, self.arguments))}) nounwind #0 {{"
        # Without this, LLVM splits 512-bit vectors on processors that once slowed down for them.
        tail = 'ret void\n}\nattributes #0 = {"prefer-vector-width"="512"}'
        return "\n".join([*declared, head, *lines, tail])

    def emit(self, kind: str, lanes: int, name: str, *operands: Any) -> Term:
        """Add an instruction, and give its result."""
        term = Term(self, kind, lanes, f"%term{len(self.instructions)}")
        self.instructions.append(Instruction(name, operands, term))
        return term

    def do(self, name: str, *operands: Any) -> None:
        """Add an instruction that has no result."""
        self.instructions.append(Instruction(name, operands))

    def literal(self, kind: str, value: Any, lanes: int = 0) -> Term:
        text = value
        if kind in ("float", "double"):
            with np.errstate(over="ignore"):
                value = np.array(value, f"f{BYTES[kind]}").item()
            text = f"0x{struct.pack('>d', value).hex()}"
        return Term(self, kind, lanes, f"splat ({kind} {text})" if lanes else str(text), value)

    def call(self, name: str | Term, *arguments: Any, like: Term | None = None) -> Any:
        """Call an intrinsic or an address. The result, if any, has the type of `like`."""
        if like:
            return self.emit(like.kind, like.lanes, "call", name, *arguments)
        return self.do("call", name, *arguments)

    @contextmanager
    def when(self, condition: Term, then: str | None = None) -> Iterator[None]:
        """Run the block if `condition` holds, and go on at the label `then`, or after it."""
        self.do("when", condition, n := len(self.instructions))
        yield
        self.do("end", n, then or f"end{n}")

    def label(self) -> str:
        self.do("label", name := f"loop{len(self.instructions)}")
        return name

    @contextmanager
    def loop(self, stop: Any, step: int = 1) -> Iterator[Term]:
        counter, top = Local(self.literal("i64", 0)), self.label()
        with self.when((index := counter.get()) < stop, top):
            yield index
            counter.set(index + step)
