"""Whether a backward kernel's launch can reach all of its gradients, as far as its PTX shows.

Zeros in a gradient prove nothing, and looking for them would make a GPU wait. A kernel that loops or
scatters may well need fewer threads than elements, so the code is all that can tell.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

from rtkernels.lab._resources import usual_architecture
from rtkernels.runtime.arrays import Array, Shape
from rtkernels.runtime.cuda.launch import CudaKernel, blocks_for
from rtkernels.runtime.errors import Unsupported
from rtkernels.runtime.ptx import flow, parser, syntax
from rtkernels.runtime.ptx.parser import Instruction, Register

_ACCESSES = ("ld", "st", "atom", "red")
_UNCOUNTED_WRITES = ("atom", "red", "wmma", "cp", "call")


class _Reach(NamedTuple):
    checks_its_place: bool  # it compares its block's index, as in `if (i < n)`, so spare blocks do no harm
    bytes_per_thread: float  # the most that one stores; infinite if it loops or scatters


_known: WeakKeyDictionary[CudaKernel, _Reach] = WeakKeyDictionary()


def _computed_from(code: list[Instruction], is_origin: Callable[[Instruction], bool]) -> set[Register]:
    """The registers that hold results of those instructions, or of arithmetic on them."""
    found = {register for x in code if is_origin(x) for register in x.written}
    steps = [(x.written, x.read) for x in code if x.name not in _ACCESSES]
    while new := {x for written, read in steps if found.intersection(read) for x in written} - found:
        found |= new
    return found


def _may_write_arrays(instruction: Instruction) -> bool:
    if any(x.startswith(("shared", "local", "param")) for x in instruction.modifiers[:3]):
        return False
    # What is only declared is CUDA's own, such as printf and assert.
    built_in = any(isinstance(x, syntax.Function) and x.body is None for x in instruction.operands)
    return instruction.name in ("st", *_UNCOUNTED_WRITES) and not built_in


def _reach(kernel: CudaKernel) -> _Reach:
    compiled = kernel.ptx(usual_architecture())
    module = syntax.Module(compiled.ptx)
    function = module.items[compiled.lowered[kernel.names[0]]]
    assert isinstance(function, syntax.Function)
    try:
        blocks = flow.blocks_of(parser.parse(function, module.items.get, function.parameters))
    except Unsupported:  # it may still run on a GPU
        return _Reach(False, math.inf)
    code = [x for block in blocks for x in block.instructions]
    looping = {x for block in blocks for inner in block.loop for x in inner.instructions}
    placed = _computed_from(code, lambda x: "%ctaid.x" in x.operands)
    loaded = _computed_from(code, lambda x: x.name == "ld" and "param" not in x.modifiers)
    stored = 0.0
    for x in filter(_may_write_arrays, code):
        if x.name != "st" or x in looping or x.operands[0].base in loaded:
            stored = math.inf
        else:
            count = len(x.operands[1]) if isinstance(x.operands[1], list) else 1
            stored += count * syntax.bits_of(x.modifiers[-1]) // 8
    return _Reach(any(block.condition in placed for block in blocks), stored)


def blocks_to_cover(
    kernel: CudaKernel, gradients: Mapping[str, Array], blocks: Shape, threads: Shape, may_grow: bool
) -> Shape:
    """`blocks`, or enough for a thread per element. A gradient that cannot be covered is an error."""
    name, largest = max(gradients.items(), key=lambda item: item[1].size)
    launched = math.prod(blocks) * math.prod(threads)
    if launched >= largest.size or 0 in threads:
        return blocks
    if kernel not in _known:
        _known[kernel] = _reach(kernel)
    if may_grow and _known[kernel].checks_its_place:
        return (blocks_for(largest.size, math.prod(threads)),)
    if launched and launched * _known[kernel].bytes_per_thread < largest.size * largest.itemsize:
        raise ValueError(
            f"{kernel.entry} is launched as the forward kernel was, with {launched} threads: too few "
            f"to write the {largest.size} elements of {name}. Give it a launch of its own: "
            f"backward={kernel.entry}.function({name}=..., blocks=...)"
        )
    return blocks
