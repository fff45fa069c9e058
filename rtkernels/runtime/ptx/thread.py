"""The running thread or warp, as an instruction sees it: its operands, its place in the grid, its faults."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rtkernels.runtime.ptx import syntax
from rtkernels.runtime.ptx.context import ENTRY, Context, field
from rtkernels.runtime.ptx.flow import Block
from rtkernels.runtime.ptx.lanes import UNIFORM, WARP, Lanes, Pattern
from rtkernels.runtime.ptx.llvm import RARELY, Code, Value
from rtkernels.runtime.ptx.neighbours import Neighbours
from rtkernels.runtime.ptx.parser import Instruction, Not, Register, Special, Sum, unsupported
from rtkernels.runtime.ptx.registers import Registers, kind_of
from rtkernels.runtime.ptx.state import LAUNCH, WORKER, Fault, State
from rtkernels.runtime.ptx.syntax import Function, Place, Variable

_FROM_THE_LAUNCH = {"%ntid": "block_", "%nctaid": "grid_", "%dynamic_smem_size": "dynamic_shared_bytes"}
_CONSTANTS = {"%smid": 0, "%nsmid": 1, "%gridid": 0, "%nwarpid": 64}
_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")
_LANE_MASKS = {
    "eq": lambda own: own,
    "lt": lambda own: own - 1,
    "le": lambda own: own + own - 1,
    "gt": lambda own: -(own + own),
    "ge": lambda own: -own,
}


@dataclass
class Body:
    """A function that is ready to be lowered. `lanes` is set if it runs a warp at a time."""

    function: Function
    blocks: list[Block]
    frame: dict[Variable, int]  # the offsets of its local variables, and of what it passes to calls
    outgoing: int  # where the latter begin
    read: set[Register]  # those that any instruction reads
    saturated: set[Register]  # those that only ever hold a float from 0 to 1
    frame_bytes: int = 0
    frame_stride: int = 0
    lanes: Lanes | None = None
    likely: Lanes | None = None


class Thread:
    """A kernel is `i32 entry(worker, unit)`, and any other function `i32 f(worker, arguments)`."""

    def __init__(self, context: Context, body: Body, exported: bool) -> None:
        self.context, self.body, self.mode = context, body, context.mode
        self.is_kernel, self.width = body.function.is_kernel, WARP if body.lanes else 0
        name = ENTRY if self.is_kernel else context.symbol(body.function)
        second = "ptr noalias" if self.is_kernel else "ptr"
        self.code = code = Code(context.listing, name, "i32", ["ptr", second], "" if exported else "internal")
        self.worker, self.unit = code.parameters
        self.registers = Registers(code, body.blocks, body.lanes, self.unit)
        self.place: Place | None = None
        self.active = code.constant(1, "i32")  # the lanes that run the current block
        self.faulted = code.new_label()
        self.neighbours: dict[Instruction, Neighbours] = {}  # of the current block
        self._lane = -1
        self._parameters = dict(
            zip(body.function.parameters, syntax.packed(body.function.parameters)[0], strict=True)
        )
        self.arguments = self.unit
        if self.mode.trusted:
            self.frame = code.reserve(f"[{body.frame_bytes} x i8]", 32)
            return
        self.launch = self.own("launch").load("ptr")
        self.index = self.own("thread").load("i64")  # in the block, of the first lane
        if self.is_kernel:
            self.arguments = field(self.launch, LAUNCH, "arguments").load("ptr")
            self.frame = self.own("frames").load("ptr").at(self.index * body.frame_stride)
        else:
            self.frame = self.own("stack").load("ptr")

    def own(self, name: str) -> Value:
        """A pointer to a field of the worker."""
        return field(self.worker, WORKER, name)

    def lane_number(self) -> Value:
        return self.code.vector(range(WARP), "i32") if self.width else (self.index & 31).resize(32)

    def lacks(self, what: str) -> Exception:
        return unsupported(what, self.place)

    def fail(self, fault: Fault, condition: Value | None = None) -> None:
        """Ends the launch if the condition holds in any active lane."""
        if condition and condition.width:
            condition = (condition.as_mask() & self.active).differs(0)
        with self.code.when(condition or self.code.constant(1, "i1"), RARELY):
            self.context.support(self.code, "fail", self.worker, fault, 4 * self.context.site(self.place))
            self.code.finish(State.FAULTED)
            self.code.begin(self.code.new_label())

    def only_where(self, condition: Value) -> Iterator[None]:
        """A loop of one turn or none, in which only the lanes with this condition are active."""
        outer = self.active
        self.active = outer & condition.as_mask()
        with self.code.when(self.active.differs(0)):
            yield
        self.active = outer

    def pattern(self, operand: Any) -> Pattern | None:
        return self.body.lanes.of(operand) if self.body.lanes else UNIFORM

    def only_lane(self, lane: int | None) -> None:
        """Until this is undone with None, `read` and `write` see that lane alone, as a scalar.

        That is how an instruction is run whose result has a pattern: one lane tells the base.
        """
        self._lane = -1 if lane is None else lane

    def read(self, operand: Any, kind: str) -> Value:
        """As this PTX type. A wider register gives its low bits."""
        if isinstance(operand, (int, float)):
            bits = self.code.constant(syntax.encoded(operand, kind), f"i{syntax.bits_of(kind)}")
            return bits.as_kind(kind_of(kind))
        if isinstance(operand, Not):
            return ~self.read(operand.predicate, kind)
        value, pattern = self.base(operand), self.pattern(operand)
        if pattern and not pattern.uniform:
            offsets = self.code.vector(pattern.offsets, f"i{value.bits}")
            value = value.as_integer() + (offsets if self._lane < 0 else pattern.offsets[self._lane])
        if value.bits != syntax.bits_of(kind):
            value = value.as_integer().resize(syntax.bits_of(kind))
        return value.as_kind(kind_of(kind))

    def write(self, register: Register | None, value: Value, signed: bool = False) -> None:
        """A wider register is filled with the sign, or with zeros."""
        if register is None:
            return
        if value.bits != syntax.bits_of(register.kind):
            value = value.as_integer().resize(syntax.bits_of(register.kind), signed)
        if (pattern := self.pattern(register)) and not pattern.uniform:
            value = value.as_integer() - pattern.offsets[self._lane]
        self.registers.set(register, value)

    def base(self, operand: Any) -> Value:
        """The operand's value without its pattern's offsets."""
        if isinstance(operand, Register):
            return self.registers.get(operand)
        if isinstance(operand, Sum):
            return self.base(operand.base) + operand.offset
        if isinstance(operand, Special):
            return self._special(operand)
        if isinstance(operand, Function):
            return self.code.constant(self.context.linked.pointer_to(operand), "i64")
        if isinstance(operand, int):
            return self.code.constant(operand, "i64")
        if not isinstance(operand, Variable):
            raise self.lacks("an operand of this kind")
        if operand.space != "shared":
            return self.pointer_to(operand).as_address()
        if operand.size:
            return self.code.constant(self.context.shared_offset(operand), "i64")
        return self._of_launch("shared_bytes") - self._of_launch("dynamic_shared_bytes")

    def pointer_to(self, variable: Variable) -> Value:
        """Any but a shared one. For a warp, the first lane's."""
        if variable in self._parameters:
            return self.arguments.at(self._parameters[variable])
        if variable in self.body.frame:
            return self.frame.at(self.body.frame[variable])
        if variable not in self.context.linked.offsets or self.mode.trusted:
            raise self.lacks(f"a use of {variable.name}, which no source defines")
        return field(self.launch, LAUNCH, "variables").load("ptr").at(self.context.linked.offsets[variable])

    def _of_launch(self, name: str) -> Value:
        return field(self.launch, LAUNCH, name).load("i64")

    def _special(self, operand: Special) -> Value:
        name, _, axis = operand.partition(".")
        if name == "%tid":
            table = self.own(f"thread_{axis}").at(self.index * 4)
            return table.load("i32", 0 if self.pattern(operand) else WARP)
        if name == "%ctaid":
            return self.own(f"block_{axis}").load("i64").resize(32)
        if name in _FROM_THE_LAUNCH:
            return self._of_launch(_FROM_THE_LAUNCH[name] + axis).resize(32)
        if name == "%laneid":
            return self.code.constant(0, "i32") if self.width else self.lane_number()
        if name == "%warpid":
            return (self.index >> 5).resize(32)
        if name.startswith("%lanemask_"):
            return _LANE_MASKS[name[-2:]](1 << self.lane_number())
        if name in _CONSTANTS:
            return self.code.constant(_CONSTANTS[name], "i64")
        if name in _CLOCKS:  # it only has to advance, so that a loop which waits for it ends
            self.own("clock").store(now := self.own("clock").load("i64") + 1000)
            return now
        raise self.lacks(
            "barriers across a grid" if name.startswith("%envreg") else f"the register {operand}"
        )
