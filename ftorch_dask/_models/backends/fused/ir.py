"""Writing LLVM functions with Python's operators, and compiling them."""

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
        return self.code.emit(kind, self.lanes, f"{operator} {a}, {b.name}")

    return method


class Term:
    """A scalar, or a vector of `lanes`, whose `kind` is an LLVM type such as "float".

    Each operator writes one instruction. None reorders or contracts floating-point arithmetic.
    """

    def __init__(self, code: Routine, kind: str, lanes: int, name: str) -> None:
        self.code, self.kind, self.lanes, self.name = code, kind, lanes, name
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
        return self.code.emit(self.kind, self.lanes, f"fneg {self}")

    def like(self, value: Any) -> Term:
        """Give a number or a scalar this term's type."""
        if isinstance(value, Term):
            return value.splat(self.lanes)
        return self.code.literal(self.kind, value, self.lanes)

    def splat(self, lanes: int) -> Term:
        if lanes == self.lanes:
            return self
        none = Term(self.code, self.kind, lanes, "poison")
        first = self.code.emit(self.kind, lanes, f"insertelement {none}, {self}, i32 0")
        text = f"shufflevector {first}, {none}, <{lanes} x i32> zeroinitializer"
        return self.code.emit(self.kind, lanes, text)

    def convert(self, how: str, kind: str) -> Term:
        target = Term(self.code, kind, self.lanes, "").type
        return self.code.emit(kind, self.lanes, f"{how} {self} to {target}")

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
        lanes = getattr(offset, "lanes", 0)
        index = offset if isinstance(offset, Term) else f"i64 {offset}"
        return self.code.emit("ptr", lanes, f"getelementptr {kind}, {self}, {index}")

    def load(self, kind: str, index: Any = 0, lanes: int = 0) -> Term:
        text = f"load {Term(self.code, kind, lanes, '').type}, {self.at(index, kind)}, align 1"
        return self.code.emit(kind, lanes, text)

    def prefetch(self, cache: int) -> None:
        """Ask for the line at this address, into the cache of this level. Any address is safe."""
        options = (self.code.literal("i32", n) for n in (0, 4 - cache, 1))
        self.code.call("@llvm.prefetch", self, *options)

    def store(self, value: Term, index: Any = 0) -> None:
        self.code.lines.append(f"store {value}, {self.at(index, value.kind)}, align 1")


def where(condition: Term, a: Any, b: Any) -> Term:
    x = a if isinstance(a, Term) else b
    return x.code.emit(x.kind, x.lanes, f"select {condition}, {x.like(a)}, {x.like(b)}")


class Local:
    """A variable that a loop may change. It ends up in a register."""

    def __init__(self, first: Term) -> None:
        self._first, self._name = first, f"%local{len(first.code.locals)}"
        first.code.locals.append(f"{self._name} = alloca {first.type}")
        self.set(first)

    def get(self) -> Term:
        x = self._first
        return x.code.emit(x.kind, x.lanes, f"load {x.type}, ptr {self._name}")

    def set(self, value: Term) -> None:
        value.code.lines.append(f"store {value}, ptr {self._name}")


class Routine:
    """The text of one function, whose `arguments` are of the given kinds."""

    def __init__(self, *kinds: str) -> None:
        self.arguments = [Term(self, kind, 0, f"%argument{i}") for i, kind in enumerate(kinds)]
        self.lines: list[str] = []
        self.locals: list[str] = []
        self._declared: dict[str, None] = {}

    def __str__(self) -> str:
        head = f"define void @kernel({', '.join(map(str, self.arguments))}) nounwind #0 {{"
        # Without this, LLVM splits 512-bit vectors on processors that once slowed down for them.
        tail = 'ret void\n}\nattributes #0 = {"prefer-vector-width"="512"}'
        return "\n".join([*self._declared, head, *self.locals, *self.lines, tail])

    def emit(self, kind: str, lanes: int, text: str) -> Term:
        term = Term(self, kind, lanes, f"%term{len(self.lines)}")
        self.lines.append(f"{term.name} = {text}")
        return term

    def literal(self, kind: str, value: Any, lanes: int = 0) -> Term:
        if kind in ("float", "double"):
            with np.errstate(over="ignore"):
                rounded = np.array(value, f"f{BYTES[kind]}").item()
            value = f"0x{struct.pack('>d', rounded).hex()}"
        return Term(self, kind, lanes, f"splat ({kind} {value})" if lanes else str(value))

    def call(self, name: str | Term, *arguments: Any, like: Term | None = None) -> Any:
        """Call an intrinsic or an address. The result, if any, has the type of `like`."""
        result = like.type if like else "void"
        if isinstance(name, str):
            types = [x.type for x in arguments]
            name += f".{hashlib.md5(repr(types).encode()).hexdigest()[:6]}"
            self._declared[f"declare {result} {name}({', '.join(types)})"] = None
        text = f"call {result} {getattr(name, 'name', name)}({', '.join(map(str, arguments))})"
        return self.emit(like.kind, like.lanes, text) if like else self.lines.append(text)

    @contextmanager
    def when(self, condition: Term, then: str | None = None) -> Iterator[None]:
        """Run the block if `condition` holds, and go on at the label `then`, or after it."""
        n = len(self.lines)
        self.lines += [f"br {condition}, label %then{n}, label %end{n}", f"then{n}:"]
        yield
        self.lines += [f"br label %{then or f'end{n}'}", f"end{n}:"]

    def label(self) -> str:
        name = f"loop{len(self.lines)}"
        self.lines += [f"br label %{name}", f"{name}:"]
        return name

    @contextmanager
    def loop(self, stop: Any, step: int = 1) -> Iterator[Term]:
        counter, top = Local(self.literal("i64", 0)), self.label()
        with self.when((index := counter.get()) < stop, top):
            yield index
            counter.set(index + step)
