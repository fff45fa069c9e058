"""Translates one kernel or function, with all that it calls, into an LLVM module."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rtkernels.runtime.errors import Unsupported
from rtkernels.runtime.ptx import flow, lanes, parser, state, stops, syntax
from rtkernels.runtime.ptx.context import Context, Mode
from rtkernels.runtime.ptx.linking import Linked
from rtkernels.runtime.ptx.llvm import Code
from rtkernels.runtime.ptx.lowering import Lowering
from rtkernels.runtime.ptx.parser import Instruction, Label, Statement
from rtkernels.runtime.ptx.syntax import Function, Variable
from rtkernels.runtime.ptx.thread import Body

_FRAME_GAP = 64  # between threads' local memory, so that an overrun lands in none


@dataclass
class Translated:
    """What running the machine code needs to know. It is plain data, for the cache."""

    width: int = 1
    unit_bytes: int = 0
    frame_bytes: int = 0
    frame_stride: int = 0
    ranges: int = 0
    static_shared_bytes: int = 0  # where the dynamic shared memory begins
    declared_shared_bytes: int = 0  # the same without the checker's gaps
    has_loops: bool = False
    instructions: int = 0
    shared: list[tuple[str, int, int]] = field(default_factory=list)  # name, offset and size
    variables: list[tuple[str, bool]] = field(default_factory=list)  # name, and whether it may be written
    sites: list[Any] = field(default_factory=list)  # each a list of (file, line), innermost first
    remarks: dict[str, str] = field(default_factory=dict)  # by site: what is unsupported there
    lines: list[Any] = field(default_factory=list)  # for each flag of coverage, a list of (file, line)


def translate(linked: Linked, roots: list[Function], mode: Mode) -> tuple[Context, Translated]:
    """Several roots are only for the scheduler's own functions."""
    context, made = Context(linked, mode), Translated()
    used = [item for item in linked.reachable(roots) if isinstance(item, Variable)]
    made.variables = [(linked.names[v], v.space != "const") for v in used if v in linked.offsets]
    for root in roots:
        if root.is_kernel:
            _kernel(context, root, made)
        else:
            context.wanted[root] = None
    done: set[Function] = set()
    while pending := [function for function in context.wanted if function not in done]:
        for function in pending:
            done.add(function)
            _function(context, function, exported=function in roots)
    made.shared = [(each.name, offset, each.size) for each, offset in context.shared.items()]
    made.static_shared_bytes = context.shared_end + -context.shared_end % 128
    made.declared_shared_bytes = sum(each.size for each in context.shared)
    made.sites, made.remarks, made.lines = context.sites, context.remarks, context.lines
    made.ranges = context.ranges
    return context, made


def _kernel(context: Context, kernel: Function, made: Translated) -> None:
    mode = context.mode
    statements = _inlined(context.linked, kernel, kernel.parameters, ())
    if 0 < mode.row < lanes.WARP:  # the translation is only for blocks of this width
        for each in statements:
            if isinstance(each, Instruction) and each.name == "mov" and each.operands[1] == "%ntid.x":
                each.operands[1] = mode.row
    body = _body(kernel, statements)
    made.frame_bytes = body.frame_bytes
    made.frame_stride = body.frame_stride = body.frame_bytes and body.frame_bytes + _FRAME_GAP
    analysed = partial(
        lanes.Lanes, row=mode.row, frame_stride=body.frame_stride, parameters=kernel.parameters
    )
    in_step = mode.in_step and not analysed(body.blocks, guess=False).must_run_alone()
    body.blocks = stops.with_stops(body.blocks, alone=not in_step, catch_up=not mode.checked)
    flow.find_live_registers(body.blocks)
    if in_step:
        body.lanes, body.likely = analysed(body.blocks, guess=False), analysed(body.blocks, guess=True)
    lowering = Lowering(context, body, exported=True)
    lowering.emit()
    made.width, made.unit_bytes = lanes.WARP if in_step else 1, lowering.registers.unit_bytes
    made.has_loops = any(block.loop for block in body.blocks) or bool(context.wanted)
    made.instructions = sum(len(block.instructions) for block in body.blocks)


def _function(context: Context, function: Function, exported: bool) -> None:
    """One that cannot be translated is an error only if it is called, since a pointer may never reach it."""
    try:
        find = partial(context.linked.find, function.module)
        body = _body(function, parser.parse(function, find, function.parameters))
        Lowering(context, body, exported).emit()
    except Unsupported as error:
        if context.mode.trusted:
            raise
        linkage = "" if exported else "internal"
        code = Code(context.listing, context.symbol(function), "i32", ["ptr", "ptr"], linkage)
        context.remarks[str(site := context.site(None))] = str(error)
        context.support(code, "fail", code.parameters[0], state.Fault.UNSUPPORTED, 4 * site)
        code.finish(state.State.FAULTED)


def _inlined(
    linked: Linked, function: Function, parameters: list[Variable], callers: tuple[Function, ...]
) -> list[Statement]:
    """Only a kernel can stop and go on later, so the functions in which threads wait become part of it."""
    statements: list[Statement] = []
    for each in parser.parse(function, partial(linked.find, function.module), parameters):
        callee, passed = (
            _call_parts(each) if isinstance(each, Instruction) and each.name == "call" else (0, [])
        )
        reached = linked.reachable([callee]) if isinstance(callee, Function) and callee not in callers else []
        if not any(isinstance(item, Function) and stops.WAITS.search(item.body or "") for item in reached):
            statements.append(each)
            continue
        assert isinstance(each, Instruction) and isinstance(callee, Function)
        after = Label()
        if each.guard:
            opposite = each.guard.predicate if isinstance(each.guard, parser.Not) else parser.Not(each.guard)
            statements.append(Instruction("bra", [], [after], each.place, guard=opposite))
        for inner in _inlined(linked, callee, passed, (*callers, callee)):
            if isinstance(inner, Instruction) and inner.name == "ret":
                inner.name, inner.operands = "bra", [after]
            statements.append(inner)
        statements.append(after)
    return statements


def _call_parts(call: Instruction) -> tuple[Any, list[Variable]]:
    """What is called, and the variables of its result and arguments."""
    callee = next(operand for operand in call.operands if not isinstance(operand, list))
    passed = [each for operand in call.operands if isinstance(operand, list) for each in operand]
    if not all(isinstance(each, Variable) for each in passed):
        raise parser.unsupported("a call whose arguments are in registers", call.place)
    return callee, passed


def _body(function: Function, statements: list[Statement]) -> Body:
    """Lays out the frame: local variables, and after them the room for one call's result and arguments."""
    blocks = flow.blocks_of(flow.fold_constants(statements))
    flow.find_live_registers(blocks)
    instructions = [each for block in blocks for each in block.instructions]
    calls = [each for each in instructions if each.name == "call"]
    for call in calls:
        call.operands = [*_call_parts(call)]
    outgoing = {variable for call in calls for variable in call.operands[1]}
    named = (x.base if isinstance(x, parser.Sum) else x for each in instructions for x in each.operands)
    own = [x for x in named if isinstance(x, Variable) and x.space in ("local", "param")]
    own = [each for each in dict.fromkeys(own) if each not in outgoing and each not in function.parameters]
    offsets, end = syntax.packed(own)
    read = {register for each in instructions for register in each.read}
    clamping = {
        each for each in instructions if "sat" in each.modifiers and each.modifiers[-2:] == ["f32"] * 2
    }
    saturated = {register for each in clamping for register in each.written}
    saturated -= {register for each in instructions if each not in clamping for register in each.written}
    body = Body(function, blocks, dict(zip(own, offsets, strict=True)), end + -end % 32, read, saturated)
    for call in calls:
        offsets, last = syntax.packed(call.operands[1], body.outgoing)
        body.frame.update(zip(call.operands[1], offsets, strict=True))
        end = max(end, last, body.outgoing + 8)
    body.frame_bytes = end + -end % 32
    return body
