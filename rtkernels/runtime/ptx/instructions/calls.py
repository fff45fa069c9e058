"""Calls and traps. A function always runs one thread, so a warp calls it once for each active lane."""

from __future__ import annotations

from rtkernels.runtime.ptx.context import SUPPORT, Context
from rtkernels.runtime.ptx.instructions.step import Step, Table
from rtkernels.runtime.ptx.llvm import Code, Value
from rtkernels.runtime.ptx.state import Fault, State
from rtkernels.runtime.ptx.syntax import Function


def _enter(context: Context, callee: Function, worker: Value, arguments: Value, site: Value) -> Value:
    """Gives the `State` that the callee returns. One that no source defines is left to Python."""
    code = worker.code
    if callee.body is not None:
        context.wanted[callee] = None
        return code.call(context.symbol(callee), [worker, arguments])
    if context.mode.trusted:
        return code.call(SUPPORT + callee.name, [worker, arguments])
    return context.support(
        code, "call_python", worker, context.linked.numbers[callee], arguments, site
    ).resize(32)


def _dispatcher(context: Context, sizes: list[int]) -> str:
    """`f(worker, arguments, site, pointer)` calls the function, if its parameters have these sizes."""
    name = f"dispatch{sizes}"
    if name not in context.listing.functions:
        code = Code(context.listing, name, "i32", ["ptr", "ptr", "i64", "i64"])
        worker, arguments, site, pointer = code.parameters
        suited = [f for f in context.linked.pointed_at if [each.size for each in f.parameters] == sizes]
        labels = {function: code.new_label() for function in suited}
        code.switch(
            pointer, {context.linked.pointer_to(f): labels[f] for f in suited}, bad := code.new_label()
        )
        for function, label in labels.items():
            code.begin(label)
            code.finish(_enter(context, function, worker, arguments, site))
        code.begin(bad)
        context.support(code, "fail", worker, Fault.BAD_CALL, site)
        code.finish(State.FAULTED)
    return name


def _call(step: Step) -> None:
    thread, code, (callee, passed) = step.thread, step.code, step.instruction.operands
    context, arguments = thread.context, thread.frame.at(thread.body.outgoing)
    site = code.constant(4 * context.site(thread.place), "i64")
    pointers = None if isinstance(callee, Function) else code.scratch("callees", "[32 x i64]")
    if pointers:
        pointers.store(thread.read(callee, "u64").spread(thread.width))
    for lane in code.each_lane(thread.active) if thread.width else [code.constant(0, "i64")]:
        own = arguments.at(lane * thread.body.frame_stride) if thread.width else arguments
        if thread.width:
            thread.own("thread").store(thread.index + lane)
        if pointers:
            dispatcher = _dispatcher(context, [each.size for each in passed])
            state = code.call(dispatcher, [thread.worker, own, site, pointers.at(lane * 8).load("i64")])
        else:
            state = _enter(context, callee, thread.worker, own, site)
        code.leave_if(state.differs(State.FINISHED), thread.faulted)
    if thread.width:
        thread.own("thread").store(thread.index)


TABLE: Table = {
    "call": _call,
    "trap": lambda step: step.thread.fail(Fault.TRAP),
    "brkpt": lambda step: step.thread.fail(Fault.TRAP),
}
