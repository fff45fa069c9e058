"""Writes one function's blocks as LLVM: their instructions, their stops, and the branches between them."""

from __future__ import annotations

from rtkernels.runtime.ptx import coverage, instructions
from rtkernels.runtime.ptx.context import Context, field
from rtkernels.runtime.ptx.flow import Block
from rtkernels.runtime.ptx.instructions.together import prepare_stop
from rtkernels.runtime.ptx.llvm import Slot, Value
from rtkernels.runtime.ptx.neighbours import neighbours
from rtkernels.runtime.ptx.state import LAUNCH, UNIT, Fault, State
from rtkernels.runtime.ptx.thread import Body, Thread

_MOST_OPTIMISED_INSTRUCTIONS = 6000  # of a function; LLVM takes minutes over one that holds many dtypes


class Lowering(Thread):
    def __init__(self, context: Context, body: Body, exported: bool) -> None:
        super().__init__(context, body, exported)
        code = self.code
        self._labels = {block: code.new_label() for block in body.blocks}
        self._resumes = {block: code.new_label() for block in body.blocks if block.stop}
        self._active = code.slot(
            "i32", first=field(self.unit, UNIT, "active").load("i32") if self.width else 1
        )
        # For each block, a bit for each lane that waits to run it.
        waited_at = {other for block in body.blocks for other in self._waiting_in(block)}
        self._waiting = {block: code.slot("i32", first=0) for block in body.blocks if block in waited_at}
        self._saved: dict[Block, int] = {}
        self._covered = coverage.lines_by_block(body.blocks) if self.mode.checked else {}

    def _waiting_in(self, block: Block) -> list[Block]:
        return sorted(self.body.lanes.waiting[block], key=lambda each: each.index) if self.body.lanes else []

    def emit(self) -> None:
        code, (*blocks, end) = self.code, self.body.blocks
        if not self.is_kernel and not self.mode.trusted:
            self._push_frame()
            is_huge = sum(len(block.instructions) for block in blocks) > _MOST_OPTIMISED_INSTRUCTIONS
            if is_huge or not (self.mode.in_step or any(block.loop for block in blocks)):
                code.attributes += " noinline optnone"  # it would take longer to optimise than to run
        if self._resumes:
            cases = {block.index + 1: label for block, label in self._resumes.items()}
            code.switch(field(self.unit, UNIT, "resume").load("i32"), cases, start := code.new_label())
            code.begin(start)
        self.registers.clear(blocks[0].live_in)
        code.jump(self._labels[blocks[0]])
        for block in blocks:
            code.begin(self._labels[block])
            self._block(block)
        code.begin(self._labels[end])
        if not self.is_kernel and not self.mode.trusted:
            self.own("stack").store(self.frame)
        code.finish(State.FINISHED)
        code.begin(self.faulted)
        code.finish(State.FAULTED)

    def _push_frame(self) -> None:
        """Frames lie apart from the native stack, whose return addresses no stray write may reach."""
        self.place = next((each.place for block in self.body.blocks for each in block.instructions), None)
        top = self.frame.as_address() + self.body.frame_bytes
        room = self.own("stack_begin").load("i64") + field(self.launch, LAUNCH, "stack_bytes").load("i64")
        native = self.code.reserve("i8").as_address()
        self.fail(Fault.STACK_OVERFLOW, (top > room) | (native < self.own("native_limit").load("i64")))
        self.own("stack").store(top)

    def _block(self, block: Block) -> None:
        code = self.code
        if self.width:
            self.active = self._active.get()
        if self.mode.checked and block.instructions:
            flag = field(self.launch, LAUNCH, "covered").load("ptr").at(len(self.context.lines))
            flag.store(code.constant(1, "i8"))
            self.context.lines.append(self._covered[block])
        self.neighbours = neighbours(block)
        for instruction in block.instructions:
            instructions.lower(self, instruction)
        self.place = block.place
        if block.loop and not self.mode.trusted:
            self._allow_an_end()
        state = prepare_stop(self, block.stop) if block.stop else None
        condition = block.condition and self.read(block.condition, "pred")
        self.registers.end_block(block, self.active)
        if state:
            self._stop(block, state)
        if not condition:
            self._go_on(block, {block.successors[0]: self.active})
        elif self.body.lanes and self.body.lanes.parts(block):
            taken = condition.as_mask() & self.active
            self._go_on(block, dict(zip(block.successors, (taken, self.active ^ taken), strict=True)))
        else:
            labels = [code.new_label() if self.width else self._labels[each] for each in block.successors]
            code.branch(condition, *labels)
            for label, target in zip(labels, block.successors, strict=True) if self.width else ():
                code.begin(label)
                self._go_on(block, {target: self.active})

    def _allow_an_end(self) -> None:
        """In each turn of a loop: Ctrl-C, another worker's fault, or the checker's patience may end it."""
        stop = field(self.launch, LAUNCH, "stop")
        self.code.leave_if(stop.load("i32", volatile=True).differs(0), self.faulted)
        if self.mode.checked or self.mode.counting:
            self.own("patience").store(left := self.own("patience").load("i64") - 1)
            self.fail(Fault.ENDLESS, left < 0)

    def _stop(self, block: Block, state: State) -> None:
        """Returns to the scheduler, and begins the code with which the unit goes on."""
        code = self.code
        saved: list[tuple[Slot, int]] = [(self._active, UNIT.offsets["active"])] if self.width else []
        for other in (
            each for each in self._waiting_in(block) if each.successors
        ):  # finished lanes need none
            if other not in self._saved:
                self._saved[other] = self.registers.in_unit(4)
            saved.append((self._waiting[other], self._saved[other]))
        for slot, offset in saved:
            self.unit.at(offset).store(slot.get())
        field(self.unit, UNIT, "resume").store(code.constant(block.index + 1, "i64"))
        code.finish(state)
        code.begin(self._resumes[block])
        for slot, offset in saved:
            slot.set(self.unit.at(offset).load("i32"))
        if self.width:
            self.active = self._active.get()

    def _go_on(self, block: Block, arriving: dict[Block, Value]) -> None:
        """Jumps to the earliest block at which any lane now waits. `arriving` are this block's own lanes."""
        code, others = self.code, self._waiting_in(block)
        candidates = sorted({*others, *arriving}, key=lambda each: each.index)
        surely = max(arriving, key=lambda each: each.index)
        for target in arriving:
            if target in others:
                arriving[target] = arriving[target] | self._waiting[target].get()
            if target is not candidates[0]:
                self._waiting[target].set(arriving[target])
        for target in candidates[: candidates.index(surely) + 1]:
            lanes = arriving.get(target) or self._waiting[target].get()
            if target is not surely:
                code.branch(lanes.differs(0), here := code.new_label(), further := code.new_label())
                code.begin(here)
            if self.width:
                self._active.set(lanes)
            if target in self._waiting:
                self._waiting[target].set(0)
            code.jump(self._labels[target])
            if target is not surely:
                code.begin(further)
