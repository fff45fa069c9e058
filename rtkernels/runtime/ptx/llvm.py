"""Writes LLVM IR as text, which is several times quicker than building llvmlite's objects.

A `Value` is one number, or a vector with a number for each lane of a warp. Operators take any mix of the
two, so an instruction's meaning is written once and stays scalar where its operands are.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_FLOAT_BITS = {"float": 32, "double": 64}
_MANGLED = {"float": "f32", "double": "f64"}
RARELY = ', !prof !{!"branch_weights", i32 1, i32 2000}'
MOSTLY = ', !prof !{!"branch_weights", i32 2000, i32 1}'


def size_of(kind: str) -> int:
    """In bits."""
    return _FLOAT_BITS.get(kind) or int(kind[1:])


def type_of(kind: str, width: int) -> str:
    return f"<{width} x {kind}>" if width else kind


class Value:
    """`kind` is "i1" to "i128", "float", "double" or "ptr". `width` is 0 for a scalar.

    `<` and its kin compare integers as signed, and `>>` shifts in zeros.
    """

    __slots__ = ("code", "kind", "name", "width")

    def __init__(self, code: Code, kind: str, width: int, name: str) -> None:
        self.code, self.kind, self.width, self.name = code, kind, width, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def type(self) -> str:
        return type_of(self.kind, self.width)

    @property
    def bits(self) -> int:
        return size_of(self.kind)

    @property
    def is_float(self) -> bool:
        return self.kind in _FLOAT_BITS

    def spread(self, width: int) -> Value:
        """A vector of this in every lane, unless it is a vector already."""
        if self.width or not width:
            return self
        if self.name[0] != "%":
            return Value(self.code, self.kind, width, f"splat ({self})")
        one = self.code.emit(self.kind, 1, f"insertelement <1 x {self.kind}> poison, {self}, i32 0")
        return self.code.emit(
            self.kind, width, f"shufflevector {one}, {one}, <{width} x i32> zeroinitializer"
        )

    def alike(self, *others: Any) -> list[Value]:
        """This and the others at one width. Python numbers get this one's kind."""
        values = [self, *[x if type(x) is Value else self.code.constant(x, self.kind) for x in others]]
        width = max([value.width for value in values])
        return [value.spread(width) for value in values] if width else values

    def apply(self, operation: str, other: Any) -> Value:
        a, b = self.alike(other)
        return self.code.emit(a.kind, a.width, f"{operation} {a}, {b.name}")

    def compare(self, predicate: str, other: Any) -> Value:
        a, b = self.alike(other)
        return self.code.emit("i1", a.width, f"{'f' if a.is_float else 'i'}cmp {predicate} {a}, {b.name}")

    def _arithmetic(self, operation: str, other: Any) -> Value:
        return self.apply(f"f{operation}" if self.is_float else operation, other)

    def _ordered(self, relation: str, other: Any) -> Value:
        return self.compare(("o" if self.is_float else "s") + relation, other)

    def __add__(self, other: Any) -> Value:
        return self._arithmetic("add", other)

    def __sub__(self, other: Any) -> Value:
        return self._arithmetic("sub", other)

    def __rsub__(self, other: Any) -> Value:
        return self.code.constant(other, self.kind) - self

    def __mul__(self, other: Any) -> Value:
        return self._arithmetic("mul", other)

    def __truediv__(self, other: Any) -> Value:
        return self.apply("fdiv", other)

    def __rtruediv__(self, other: Any) -> Value:
        return self.code.constant(other, self.kind) / self

    def __neg__(self) -> Value:
        return self.code.emit(self.kind, self.width, f"fneg {self}") if self.is_float else 0 - self

    def __and__(self, other: Any) -> Value:
        return self.apply("and", other)

    def __or__(self, other: Any) -> Value:
        return self.apply("or", other)

    def __xor__(self, other: Any) -> Value:
        return self.apply("xor", other)

    def __invert__(self) -> Value:
        return self.apply("xor", -1)

    def __lshift__(self, other: Any) -> Value:
        return self.apply("shl", other)

    def __rlshift__(self, other: Any) -> Value:
        return self.code.constant(other, self.kind) << self

    def __rshift__(self, other: Any) -> Value:
        return self.apply("lshr", other)

    def __lt__(self, other: Any) -> Value:
        return self._ordered("lt", other)

    def __le__(self, other: Any) -> Value:
        return self._ordered("le", other)

    def __gt__(self, other: Any) -> Value:
        return self._ordered("gt", other)

    def __ge__(self, other: Any) -> Value:
        return self._ordered("ge", other)

    def equals(self, other: Any) -> Value:
        return self.compare("oeq" if self.is_float else "eq", other)

    def differs(self, other: Any) -> Value:
        return self.compare("une" if self.is_float else "ne", other)

    def choose(self, yes: Any, no: Any) -> Value:
        """`yes` where this is true. At least one of the two is a `Value`."""
        a, b = yes.alike(no) if type(yes) is Value else no.alike(yes)[::-1]
        a, b = a.spread(self.width), b.spread(self.width)
        return self.code.emit(a.kind, a.width, f"select {self}, {a}, {b}")

    def convert(self, operation: str, kind: str) -> Value:
        if kind == self.kind:
            return self
        return self.code.emit(kind, self.width, f"{operation} {self} to {type_of(kind, self.width)}")

    def as_kind(self, kind: str) -> Value:
        """The same bits."""
        return self.convert("bitcast", kind)

    def as_integer(self) -> Value:
        return self.as_kind(f"i{self.bits}")

    def resize(self, bits: int, signed: bool = False) -> Value:
        return self.convert("trunc" if bits < self.bits else "sext" if signed else "zext", f"i{bits}")

    def intrinsic(self, name: str, *others: Any, flag: str = "") -> Value:
        """One of LLVM's whose result and operands have one type. `flag` is a last, constant operand."""
        values = self.alike(*others)
        kind, width = values[0].kind, values[0].width
        suffix = (f"v{width}" if width else "") + _MANGLED.get(kind, kind)
        constants = [Value(self.code, "i1", 0, flag)] if flag else []
        return self.code.call(f"llvm.{name}.{suffix}", [*values, *constants], kind, width)

    def shuffle(self, lanes: Iterable[int], other: Value | None = None) -> Value:
        """The vector of these lanes. Those of `other` follow this one's."""
        indices = self.code.vector([*lanes], "i32")
        return self.code.emit(self.kind, indices.width, f"shufflevector {self}, {other or self}, {indices}")

    def lane(self, index: int) -> Value:
        return self.code.emit(self.kind, 0, f"extractelement {self}, i32 {index}") if self.width else self

    def any_bits(self) -> Value:
        """The bits that are set in any lane."""
        return self.code.call(f"llvm.vector.reduce.or.v{self.width}{self.kind}", [self], self.kind)

    def total(self) -> Value:
        """Of a vector's lanes, summed in pairs."""
        left = self
        while left.width > 1:
            half = left.width // 2
            left = left.shuffle(range(half)) + left.shuffle(range(half, 2 * half))
        return left.lane(0)

    def as_mask(self) -> Value:
        """From a truth for each lane to an i32 with a bit for each."""
        if not self.width:
            return self.resize(32, signed=True)
        return self.code.emit("i32", 0, f"bitcast {self} to i32")

    def as_truths(self) -> Value:
        """The inverse of `as_mask`. Without mask registers, this is quicker than a cast."""
        return (self & self.code.vector([1 << lane for lane in range(32)], "i32")).differs(0)

    def at(self, offset: int | Value) -> Value:
        """This pointer plus a number of bytes."""
        if not isinstance(offset, Value) and not offset:
            return self
        step = offset if isinstance(offset, Value) else f"i64 {offset}"
        return self.code.emit("ptr", 0, f"getelementptr i8, {self}, {step}")

    def as_pointer(self) -> Value:
        return self.convert("inttoptr", "ptr")

    def as_address(self) -> Value:
        return self.convert("ptrtoint", "i64")

    def load(self, kind: str, width: int = 0, volatile: bool = False) -> Value:
        how = "load volatile" if volatile else "load"
        return self.code.emit(kind, width, f"{how} {type_of(kind, width)}, {self}, align 1")

    def store(self, value: Value, volatile: bool = False) -> None:
        self.code.line(f"{'store volatile' if volatile else 'store'} {value}, {self}, align 1")


def joined(vectors: Sequence[Value]) -> Value:
    """One after another. They have one length, and the last may be repeated as padding."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [left.shuffle(range(2 * left.width), right) for left, right in pairs]
    return vectors[0]


class Slot:
    """A variable: memory that holds one type, and that LLVM turns into registers where it can."""

    def __init__(self, pointer: Value, kind: str, width: int = 0) -> None:
        self.pointer, self.kind, self.width = pointer, kind, width

    def get(self) -> Value:
        return self.pointer.load(self.kind, self.width)

    def set(self, value: Any) -> None:
        value = value if type(value) is Value else self.pointer.code.constant(value, self.kind)
        self.pointer.store(value.spread(self.width))


class Listing:
    """An LLVM module."""

    def __init__(self) -> None:
        self.functions: dict[str, Code] = {}
        self.declarations: dict[str, str] = {}

    def __str__(self) -> str:
        declared = [text for name, text in self.declarations.items() if name not in self.functions]
        return "\n".join([*declared, *map(str, self.functions.values())])


class Code:
    """One function, written from top to bottom. `parameters` are LLVM types, with any attributes."""

    def __init__(
        self, listing: Listing, name: str, result: str, parameters: Sequence[str], linkage: str = "internal"
    ) -> None:
        listing.functions[name] = self
        self.listing, self.attributes, self.label = listing, "nounwind", "start"
        self.parameters = [Value(self, text.split()[0], 0, f"%p{n}") for n, text in enumerate(parameters)]
        listed = ", ".join(f"{text} %p{n}" for n, text in enumerate(parameters))
        self._head = f'define {linkage} {result} @"{name}"({listed})'
        self._entry: list[str] = []
        self._lines = ["br label %start", "start:"]
        self._count, self.is_exported = 0, not linkage
        self._scratch: dict[str, Value] = {}
        self.line = self._lines.append

    def __str__(self) -> str:
        return "\n".join([f"{self._head} {self.attributes} {{", *self._entry, *self._lines, "}"])

    def emit(self, kind: str, width: int, text: str) -> Value:
        self._count += 1
        self.line(f"%v{self._count} = {text}")
        return Value(self, kind, width, f"%v{self._count}")

    def constant(self, number: float, kind: str) -> Value:
        if kind == "float":
            number = struct.unpack("f", struct.pack("f", number))[0]
        if kind in _FLOAT_BITS:
            return Value(self, kind, 0, f"0x{struct.pack('>d', number).hex()}")
        return Value(self, kind, 0, str(int(number) % 2 ** int(kind[1:])))

    def vector(self, numbers: Sequence[int], kind: str) -> Value:
        size = 2 ** int(kind[1:])
        return Value(self, kind, len(numbers), f"<{', '.join([f'{kind} {n % size}' for n in numbers])}>")

    def symbol(self, name: str) -> Value:
        """The address of a variable that another module defines."""
        self.listing.declarations[name] = f'@"{name}" = external global i8'
        return Value(self, "ptr", 0, f'@"{name}"')

    def call(
        self, callee: str | Value, arguments: Sequence[Value], kind: str = "i32", width: int = 0
    ) -> Value:
        result = type_of(kind, width)
        if isinstance(callee, str) and callee not in self.listing.declarations:
            types = ", ".join([argument.type for argument in arguments])
            self.listing.declarations[callee] = f'declare {result} @"{callee}"({types}) nounwind'
        target = f'@"{callee}"' if isinstance(callee, str) else callee.name
        return self.emit(kind, width, f"call {result} {target}({', '.join(map(str, arguments))})")

    def reserve(self, what: str, alignment: int = 16) -> Value:
        """Memory for an LLVM type, on the native stack."""
        self._count += 1
        self._entry.append(f"%v{self._count} = alloca {what}, align {alignment}")
        return Value(self, "ptr", 0, f"%v{self._count}")

    def scratch(self, purpose: str, what: str) -> Value:
        """As `reserve`, but once in a function for each purpose."""
        if purpose not in self._scratch:
            self._scratch[purpose] = self.reserve(what, 64)
        return self._scratch[purpose]

    def slot(self, kind: str, width: int = 0, first: Any = None) -> Slot:
        made = Slot(self.reserve(type_of(kind, width), 32 if width else 8), kind, width)
        if first is not None:
            made.set(first)
        return made

    def new_label(self) -> str:
        self._count += 1
        return f"b{self._count}"

    def begin(self, label: str) -> None:
        self.label = label
        self.line(f"{label}:")

    def jump(self, label: str) -> None:
        self.line(f"br label %{label}")

    def branch(self, condition: Value, yes: str, no: str, odds: str = "") -> None:
        self.line(f"br {condition}, label %{yes}, label %{no}{odds}")

    def leave_if(self, condition: Value, label: str, odds: str = RARELY) -> None:
        self.branch(condition, label, onward := self.new_label(), odds)
        self.begin(onward)

    def switch(self, value: Value, cases: dict[int, str], otherwise: str) -> None:
        listed = " ".join(f"{value.kind} {number}, label %{label}" for number, label in cases.items())
        self.line(f"switch {value}, label %{otherwise} [{listed}]")

    def finish(self, result: Value | int) -> None:
        self.line(f"ret {result}" if isinstance(result, Value) else f"ret i32 {result}")

    def merge(self, incoming: Sequence[tuple[Value, str]]) -> Value:
        """Whichever value belongs to the label that control came from."""
        first = incoming[0][0]
        listed = ", ".join(f"[{value.name}, %{label}]" for value, label in incoming)
        return self.emit(first.kind, first.width, f"phi {first.type} {listed}")

    @contextmanager
    def when(self, condition: Value, odds: str = "") -> Iterator[None]:
        self.branch(condition, inside := self.new_label(), after := self.new_label(), odds)
        self.begin(inside)
        yield
        self.jump(after)
        self.begin(after)

    def each_lane(self, mask: Value) -> Iterator[Value]:
        """A loop at run time over the bits that are set, of which there must be one."""
        left = self.slot("i32", first=mask)
        self.jump(top := self.new_label())
        self.begin(top)
        now = left.get()
        yield now.intrinsic("cttz", flag="true").resize(64)
        left.set(rest := now & (now - 1))
        self.leave_if(rest.differs(0), top, "")
