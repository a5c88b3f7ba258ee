"""Writes LLVM IR as text. Python's operators work on registers, and loops are Python's `for`."""

import functools
import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from ..host import CACHE_LINE

Int: TypeAlias = "Register | int"  # known when the code runs, or already now
Span: TypeAlias = tuple[Int, Int]  # a start and a count

FLOAT_KINDS = ("float", "double")
ZERO_BYTES = 512
_BYTES = {"i8": 1, "i16": 2, "i32": 4, "float": 4, "i64": 8, "double": 8, "ptr": 8}
_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0"}


def type_of(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


@functools.lru_cache(256)
def _listed(kind: str, numbers: tuple[int, ...]) -> str:
    return "<" + ", ".join(f"{kind} {number}" for number in numbers) + ">"


def _operator(integer: str, real: str = "", *, neutral: int | None = None, swapped: bool = False) -> Any:
    def method(self: "Register", other: Any) -> "Register":
        if self.kind not in FLOAT_KINDS and isinstance(other, int) and other == neutral:
            return self
        a, b = self.code.alike(*((other, self) if swapped else (self, other)))
        opcode = real if self.kind in FLOAT_KINDS else integer
        return self.code.value("i1" if "cmp" in opcode else a.kind, a.lanes, f"{opcode} {a}, {b.name}")

    return method


class Register:
    """A scalar or a vector. Division and right shifts are unsigned; comparisons are signed, and false for NaN."""

    __slots__ = ("code", "kind", "lanes", "name", "type")

    def __init__(self, code: "Code", kind: str, lanes: int, name: str) -> None:
        self.code, self.kind, self.lanes, self.name = code, kind, lanes, name
        self.type = type_of(kind, lanes)

    @property
    def suffix(self) -> str:
        """How an intrinsic's name spells this type."""
        return f"v{self.lanes}" * (self.lanes > 1) + _SUFFIXES.get(self.kind, self.kind)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _operator("add", "fadd", neutral=0)
    __mul__ = __rmul__ = _operator("mul", "fmul", neutral=1)
    __sub__, __rsub__ = _operator("sub", "fsub", neutral=0), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv", neutral=1), _operator("urem")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("lshr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals, differs = _operator("icmp eq", "fcmp oeq"), _operator("icmp ne", "fcmp une")
    below = _operator("icmp ult")

    def __invert__(self) -> "Register":
        return self ^ -1

    def __neg__(self) -> "Register":
        return self.code.value(self.kind, self.lanes, f"fneg {self}") if self.kind in FLOAT_KINDS else 0 - self

    def cast(self, opcode: str, kind: str) -> "Register":
        if kind == self.kind:
            return self
        return self.code.value(kind, self.lanes, f"{opcode} {self} to {type_of(kind, self.lanes)}")

    def select(self, a: Any, b: Any) -> "Register":
        a, b = self.code.alike(a, b, lanes=self.lanes)
        return self.code.value(a.kind, a.lanes, f"select {self}, {a}, {b}")

    def shuffle(self, picks: Sequence[int], other: "Register | None" = None) -> "Register":
        """The lanes `picks` of this vector followed by `other`."""
        if len(picks) == 1:
            return self.code.value(self.kind, 1, f"extractelement {self}, i32 {picks[0]}") if self.lanes > 1 else self
        mask = self.code.vector("i32", picks)
        return self.code.value(self.kind, len(picks), f"shufflevector {self}, {other or self}, {mask}")

    def splat(self, lanes: int) -> "Register":
        if lanes == self.lanes:
            return self
        if not self.name.startswith("%"):
            return Register(self.code, self.kind, lanes, f"<{', '.join([str(self)] * lanes)}>")
        first = self.code.value(self.kind, lanes, f"insertelement {type_of(self.kind, lanes)} poison, {self}, i32 0")
        return first.shuffle([0] * lanes)

    def resize(self, lanes: int, fill: float = 0) -> "Register":
        """The first `lanes` lanes, with `fill` in any new ones."""
        if lanes == self.lanes:
            return self
        x = self.splat(2) if self.lanes == 1 else self
        picks = [lane if lane < self.lanes else x.lanes for lane in range(lanes)]
        return x.shuffle(picks, self.code.constant(x.kind, fill, x.lanes))


class Pointer:
    """The address of elements of one kind."""

    def __init__(self, address: Register, kind: str) -> None:
        self.address, self.kind, self._code = address, kind, address.code

    def __add__(self, offset: Int) -> "Pointer":
        if isinstance(offset, int):
            text = f"getelementptr {self.kind}, {self.address}, i64 {offset}"
            return Pointer(self._code.value("ptr", 1, text), self.kind) if offset else self
        text = f"getelementptr {self.kind}, {self.address}, {offset}"
        address = self._code.value("ptr", offset.lanes, text)
        # Otherwise LLVM analyses every fixed offset from it as a counter of its own, for a quarter of the compile time.
        return Pointer(self._code.value("ptr", offset.lanes, f"freeze {address}"), self.kind)

    def only_if(self, condition: Register, other: "Pointer | None" = None) -> "Pointer":
        """This address where `condition` holds; else `other`, or that of `ZERO_BYTES` zeros."""
        fallback = other.address if other else Register(self._code, "ptr", 1, "@zeros")
        return Pointer(condition.select(self.address, fallback), self.kind)

    def load(self, lanes: int = 1, stride: int = 1) -> Register:
        code, vector = self._code, type_of(self.kind, lanes)
        if stride == 1 or lanes == 1:
            return code.value(self.kind, lanes, f"load {vector}, {self.address}, align {_BYTES[self.kind]}")
        return code.pack([(self + lane * stride).load() for lane in range(lanes)])

    def load_masked(self, mask: Register) -> Register:
        """Zero where `mask` is false, and that memory is not touched. A vector of addresses gathers."""
        zeros, alignment = self._code.constant(self.kind, 0, mask.lanes), self._code.constant("i32", _BYTES[self.kind])
        name = f"llvm.masked.{'gather' if self.address.lanes > 1 else 'load'}.{zeros.suffix}.{self.address.suffix}"
        return self._code.call(name, self.kind, mask.lanes, self.address, alignment, mask, zeros)

    def prefetch(self, count: int = 1) -> None:
        """Asks for the cache lines of `count` elements. It is only a hint, so any address will do."""
        for offset in range(0, count, CACHE_LINE // _BYTES[self.kind]):
            self._code.emit(f"call void @llvm.prefetch.p0({(self + offset).address}, i32 0, i32 3, i32 1)")

    def store(self, x: Register, stride: int = 1) -> None:
        """A vector of addresses scatters."""
        if x.lanes == 1 or (stride == 1 and self.address.lanes == 1):
            self._code.emit(f"store {x}, {self.address}, align {_BYTES[self.kind]}")
            return
        for lane in range(x.lanes):
            cell = Pointer(self.address.shuffle([lane]), self.kind) if self.address.lanes > 1 else self + lane * stride
            cell.store(x.shuffle([lane]))


class Code:
    """One function, `run(bases, operands, item, thread, fresh)`, that does one item of a stage's work.

    Each of `operands` is a position in `bases` and an offset from that address. `fresh` is whether this item is the
    first that its thread does of the stage.
    """

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._declarations: dict[str, str] = {}
        self._numbers = itertools.count()
        self._block = "entry"
        self.item, self.fresh = Register(self, "i64", 1, "%item"), Register(self, "i1", 1, "%fresh")
        self._bases, self._operands = (Pointer(Register(self, "ptr", 1, x), "i64") for x in ("%bases", "%operands"))

    def source(self) -> str:
        return "\n".join(
            [
                f"@zeros = private constant [{ZERO_BYTES} x i8] zeroinitializer, align 64",
                "declare void @llvm.prefetch.p0(ptr, i32, i32, i32)",
                *self._declarations.values(),
                "define void @run(ptr %bases, ptr %operands, i64 %item, i64 %thread, i1 %fresh) nounwind {",
                "entry:",
                *self._lines,
                "ret void\n}",
            ]
        )

    def emit(self, line: str) -> None:
        self._lines.append(line)

    def value(self, kind: str, lanes: int, instruction: str) -> Register:
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {instruction}")
        return Register(self, kind, lanes, name)

    def constant(self, kind: str, number: float, lanes: int = 1) -> Register:
        if kind in FLOAT_KINDS:
            rounded = struct.unpack("f", struct.pack("f", number))[0] if kind == "float" else number
            text = "0x" + struct.pack(">d", rounded).hex()
        else:
            text = str(int(number) % 2 ** int(kind[1:]))
        return Register(self, kind, 1, text).splat(lanes)

    def vector(self, kind: str, numbers: Sequence[int]) -> Register:
        return Register(self, kind, len(numbers), _listed(kind, tuple(numbers)))

    def pack(self, scalars: Sequence[Register]) -> Register:
        if len(scalars) == 1:
            return scalars[0]
        x = Register(self, scalars[0].kind, len(scalars), "poison")
        for lane, scalar in enumerate(scalars):
            x = self.value(x.kind, x.lanes, f"insertelement {x}, {scalar}, i32 {lane}")
        return x

    def alike(self, *operands: Any, lanes: int = 1) -> list[Register]:
        """Registers and numbers as registers of one type. Numbers alone are indices."""
        registers = [x for x in operands if isinstance(x, Register)]
        if len(registers) == len(operands) and len({x.lanes for x in registers}) == 1 and lanes == 1:
            return registers
        kind, lanes = registers[0].kind if registers else "i64", max([lanes, *(x.lanes for x in registers)])
        return [(x if isinstance(x, Register) else self.constant(kind, x)).splat(lanes) for x in operands]

    def call(self, name: str, kind: str, lanes: int, *arguments: Register) -> Register:
        result = type_of(kind, lanes)
        self._declarations[name] = f"declare {result} @{name}({', '.join(x.type for x in arguments)})"
        return self.value(kind, lanes, f"call {result} @{name}({', '.join(map(str, arguments))})")

    def intrinsic(self, name: str, *operands: Any) -> Register:
        first, *others = self.alike(*operands)
        return self.call(f"llvm.{name}.{first.suffix}", first.kind, first.lanes, first, *others)

    def least(self, a: Int, b: Int) -> Int:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.intrinsic("smin", a, b)

    def same(self, a: Int, b: Int) -> Register | bool:
        return a == b if a is b or (isinstance(a, int) and isinstance(b, int)) else self.alike(a)[0].equals(b)

    def operand(self, number: int, kind: str) -> Pointer:
        position = (self._operands + 2 * number).load()
        base = (Pointer(self._bases.address, "ptr") + position).load()
        return Pointer((Pointer(base, "i8") + self.offset(number)).address, kind)

    def offset(self, number: int) -> Register:
        """An operand's offset alone, by which stages that share a function pass it a number."""
        return (self._operands + (2 * number + 1)).load()

    def own(self, kind: str) -> Pointer:
        """The thread's own memory, which keeps its contents from one item to the next."""
        start, spacing = Pointer(Pointer(self._bases.address, "ptr").load(), "i8"), (self._bases + 1).load()
        return Pointer((start + Register(self, "i64", 1, "%thread") * spacing).address, kind)

    def stack(self, kind: str, count: int) -> Pointer:
        name = f"%v{next(self._numbers)}"
        self._lines.insert(0, f"{name} = alloca [{count} x {kind}], align 64")
        return Pointer(Register(self, "ptr", 1, name), kind)

    # ---- Control flow. The body may replace entries of `carried`; they hold the right values afterwards.

    def _enter(self, block: str) -> None:
        self.emit(f"{block}:")
        self._block = block

    def when(self, condition: Register | bool, carried: list[Register] | None = None) -> Iterator[None]:
        if isinstance(condition, bool):
            yield from [None] * condition
            return
        carried = carried or []
        label, before, old = f"b{next(self._numbers)}", self._block, list(carried)
        self.emit(f"br {condition}, label %{label}, label %{label}.end")
        self._enter(label)
        yield None
        last = self._block
        self.emit(f"br label %{label}.end")
        self._enter(f"{label}.end")
        for i, (x, y) in enumerate(zip(old, carried)):
            carried[i] = self.value(x.kind, x.lanes, f"phi {x.type} [{x.name}, %{before}], [{y.name}, %{last}]")

    def unless(self, condition: Register | bool, carried: list[Register] | None = None) -> Iterator[None]:
        return self.when(not condition if isinstance(condition, bool) else ~condition, carried)

    def loop(self, start: Int, count: Int, carried: list[Register] | None = None, unroll: int = 1) -> Iterator[Int]:
        """Counts from `start`. A known count of at most `unroll` is written out; an unknown one must be positive."""
        if isinstance(count, int) and count <= unroll:
            yield from (start + i for i in range(count))
            return
        carried = carried or []
        label, before = f"b{next(self._numbers)}", self._block
        first, end = self.alike(start, start + count)
        self.emit(f"br label %{label}")
        self._enter(label)
        initial, line = [first, *carried], len(self._lines)
        counter, *carried[:] = phis = [self.value(x.kind, x.lanes, "") for x in initial]
        yield counter
        following = counter + 1
        for phi, x, y in zip(phis, initial, [following, *carried]):
            line = self._lines.index(f"{phi.name} = ", line)
            self._lines[line] += f"phi {x.type} [{x.name}, %{before}], [{y.name}, %{self._block}]"
        self.emit(f"br {following.differs(end)}, label %{label}, label %{label}.end")
        self._enter(f"{label}.end")

    def loops(self, spans: Sequence[Span], carried: list[Register] | None = None) -> Iterator[list[Int]]:
        """One loop in another."""
        if not spans:
            yield []
            return
        for i in self.loop(*spans[0], carried):
            for others in self.loops(spans[1:], carried):
                yield [i, *others]

    def blocks(
        self, extent: int, size: int, span: Span | None = None, carried: list[Register] | None = None, unroll: int = 1
    ) -> Iterator[tuple[Int, int]]:
        """The number and the length of each block of `extent` cells, or of those in `span`. The last may be short."""
        whole, rest = divmod(extent, size)
        start, count = span or (0, whole + bool(rest))
        if isinstance(count, int) and count == 1 and not isinstance(start, int):
            for length in [size] * bool(whole) + [rest] * bool(rest):
                for _ in self.when(
                    (start < whole if length == size else start >= whole) if whole and rest else True, carried
                ):
                    yield start, length
            return
        if whole:
            full = self.least(count, whole - start) if rest else count
            for _ in self.when(full > 0 if rest else True, carried):
                for block in self.loop(start, full, carried, unroll):
                    yield block, size
        if rest:
            for _ in self.when(start + count > whole, carried):
                yield whole, rest


def joined(sources: Mapping[str, str]) -> str:
    """Several `Code`s' sources as one module, with each function under its name."""
    parts = [source.partition("define void @run") for source in sources.values()]
    declarations = dict.fromkeys(line for head, _, _ in parts for line in head.splitlines())
    return "\n".join([*declarations, *(f"define void @{name}{body}" for name, (_, _, body) in zip(sources, parts))])
