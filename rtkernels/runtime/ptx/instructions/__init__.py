"""What each PTX instruction does. The files beside this one fill the table, one entry an instruction."""

from __future__ import annotations

from rtkernels.runtime.ptx import lanes
from rtkernels.runtime.ptx.instructions import calls, conversions, floats, integers, matrices, moves, together
from rtkernels.runtime.ptx.instructions.step import Step
from rtkernels.runtime.ptx.parser import Instruction
from rtkernels.runtime.ptx.thread import Thread

_FOR_ANY_TYPE = calls.TABLE | conversions.TABLE | matrices.TABLE | moves.TABLE | together.TABLE
_NAMES = {"tex": "textures", "tld4": "textures", "txq": "textures", "suld": "surfaces", "sust": "surfaces"}


def lower(thread: Thread, instruction: Instruction) -> None:
    thread.place = instruction.place
    step, name = Step(thread, instruction), instruction.name
    by_type = floats.TABLE if step.kinds and floats.is_float(step.kinds[-1]) else integers.TABLE
    meaning = _FOR_ANY_TYPE.get(name) or by_type.get(name)
    if meaning is None:
        raise step.lacks(_NAMES.get(name, ""))
    result = thread.pattern(instruction.operands[0]) if instruction.results and thread.width else None
    if result and name in lanes.KEEP_PATTERNS:
        # An index that wraps around is right in the lanes on its sane side: the low ones if it is signed.
        source = thread.pattern(instruction.operands[1]) or result
        thread.only_lane(source.offsets.index((min if step.signed else max)(source.offsets)))
    meaning(step)
    thread.only_lane(None)
    if step.unheeded:
        raise step.lacks()
