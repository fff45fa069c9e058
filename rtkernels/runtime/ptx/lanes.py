"""Finds out how a warp's lanes differ: which registers they share, and where some may be left waiting.

A register that all lanes share is kept as one number, and so is one that differs by constants, such as
`threadIdx.x` or an address made from it. Only the rest need vectors.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rtkernels.runtime.ptx import flow, stops
from rtkernels.runtime.ptx.flow import Block
from rtkernels.runtime.ptx.parser import Instruction, Memory, Not, Register, Special, Sum
from rtkernels.runtime.ptx.syntax import Variable, bits_of

WARP = 32
_LANES = range(WARP)
_SAME = (0,) * WARP
_LINEAR = {"add", "sub", "mul", "mad", "shl", "neg", "mov", "cvt", "cvta"}
_BITWISE = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
KEEP_PATTERNS = {*_LINEAR, *_BITWISE, "shr"}
_PLAIN_MODIFIERS = {"lo", "wide", "to", "global", "shared", "local", "const", "param"}
_ALWAYS_VARYING = {"atom", "shfl", "match", "elect", "mma", "wmma", "ldmatrix"}
_WIDEST_INDEX_SPREAD = 1 << 16


class Pattern(NamedTuple):
    """Lane i holds a base plus `offsets[i]`. The lowest `zeros` bits of the base are known to be zero."""

    offsets: tuple[int, ...]
    zeros: int = 0

    @property
    def uniform(self) -> bool:
        return self.offsets == _SAME

    @property
    def carry_free(self) -> bool:
        """Whether the offsets only fill bits that are zero in the base."""
        return min(self.offsets) >= 0 and max(self.offsets) >> self.zeros == 0


UNIFORM = Pattern(_SAME)


def row_of(block: Sequence[int]) -> int:
    """How many lanes of a warp share a `threadIdx.y`, if that is the same in every warp. Else 0."""
    x, y, _ = block
    return WARP if x % WARP == 0 else x if WARP % x == 0 and x * y % WARP == 0 else 0


def special_pattern(name: str, row: int) -> Pattern | None:
    if name == "%laneid":
        return Pattern(tuple(_LANES), 64)
    if name.startswith("%lanemask") or (name.startswith("%tid") and not row):
        return None
    if name == "%tid.x":
        return Pattern(tuple(lane % row for lane in _LANES), 5 if row == WARP else 64)
    if name == "%tid.y":
        return Pattern(tuple(lane // row for lane in _LANES), (WARP // row).bit_length() - 1)
    return Pattern(_SAME, max(row.bit_length() - 1, 0)) if name == "%ntid.x" else UNIFORM


def _trailing_zeros(number: int) -> int:
    return (number & -number).bit_length() - 1 if number else 64


def _combined(function: Callable[..., int], bits: int, zeros: int, *patterns: Pattern) -> Pattern:
    half = 2 ** (bits - 1)
    offsets = map(function, *[pattern.offsets for pattern in patterns])
    return Pattern(tuple([(offset + half) % (2 * half) - half for offset in offsets]), min(zeros, 64))


def _is_plain_integer(instruction: Instruction) -> bool:
    modifiers = [word for word in instruction.modifiers if word not in _PLAIN_MODIFIERS]
    operands_are_plain = not any(isinstance(operand, list) for operand in instruction.operands)
    return operands_are_plain and all(word[0] in "sub" and word[1:].isdecimal() for word in modifiers)


def _only_in_addresses(instructions: Sequence[Instruction]) -> set[Register]:
    """The registers whose values reach nothing but the addresses of loads and stores."""
    sources: dict[Register, list[Register]] = {}
    pending = []
    for each in instructions:
        if each.name in _LINEAR and _is_plain_integer(each):
            sources.setdefault(each.operands[0], []).extend(each.read)
        else:
            plain = [operand for operand in each.operands[each.results :] if type(operand) is not Memory]
            pending += Instruction("", [], plain, None).read
    found = set(sources)
    while pending:
        found.discard(register := pending.pop())
        pending += sources.pop(register, [])
    return found


class Lanes:
    """`patterns` has None for a register that needs a vector. `frame_stride` separates threads' locals.

    `waiting` has, for each block, the later blocks at which other lanes may wait while it runs.
    With `guess`, lanes are taken never to part, which gives the patterns that are likely and not certain.
    """

    def __init__(
        self,
        blocks: Sequence[Block],
        row: int,
        frame_stride: int,
        parameters: Sequence[Variable],
        guess: bool,
    ) -> None:
        self.blocks, self._row, self._guess, self._parameters = blocks, row, guess, parameters
        self._frame = Pattern(tuple(lane * frame_stride for lane in _LANES))
        self.patterns: dict[Register, Pattern | None] = dict.fromkeys(blocks[0].live_in, Pattern(_SAME, 64))
        self.waiting: dict[Block, set[Block]] = {block: set() for block in blocks}
        self._addresses = _only_in_addresses([each for block in blocks for each in block.instructions])
        self._changed = True
        while self._changed:
            self._changed = False
            for block in blocks:
                self._visit(block)

    def _visit(self, block: Block) -> None:
        kept = self.needed_by_others(block) & block.live_out
        for each in block.instructions:
            written = each.written
            if all(self.patterns.get(register, UNIFORM) is None for register in written):
                continue
            found = self._result(each)
            for register in written:
                known = self.patterns.get(register, found)
                agree = found and known and found.offsets == known.offsets and register not in kept
                joined = min(found, known) if found and known and agree else None
                self._changed |= self.patterns.get(register, ...) != joined
                self.patterns[register] = joined
        if self._guess:
            return
        for targets in [block.successors] if self.parts(block) else [[each] for each in block.successors]:
            candidates = self.waiting[block] | set(targets)
            for first in candidates:
                if first.index <= max(target.index for target in targets):
                    later = {other for other in candidates if other.index > first.index} - self.waiting[first]
                    self._changed |= bool(later)
                    self.waiting[first] |= later

    def parts(self, block: Block) -> bool:
        """Whether lanes may leave it in different directions."""
        return block.condition is not None and self.patterns.get(block.condition) is None

    def needed_by_others(self, block: Block) -> set[Register]:
        """The registers that this block may change only in its own lanes."""
        return set().union(*[other.live_in for other in self.waiting[block]])

    def of(self, operand: Any) -> Pattern | None:
        if isinstance(operand, Register):
            return self.patterns.get(operand)
        if isinstance(operand, Special):
            return special_pattern(operand, self._row)
        if isinstance(operand, (Sum, Not)):
            return (found := self.of(operand[0])) and Pattern(found.offsets)
        if isinstance(operand, list):
            return UNIFORM if all((found := self.of(each)) and found.uniform for each in operand) else None
        if isinstance(operand, Variable) and operand.space in ("local", "param"):
            return UNIFORM if operand in self._parameters else self._frame
        return Pattern(_SAME, _trailing_zeros(operand)) if isinstance(operand, int) else UNIFORM

    def _result(self, instruction: Instruction) -> Pattern | None:
        name, operands = instruction.name, instruction.operands[instruction.results :]
        if name in ("vote", "redux", "bar", "barrier", "activemask"):
            operands = operands[-1:] if name in ("vote", "redux") else []
        sources = [found for operand in operands if (found := self.of(operand))]
        if name in _ALWAYS_VARYING or len(sources) < len(operands):
            return None
        found = self._integer(instruction, sources) if _is_plain_integer(instruction) else None
        return found or (UNIFORM if all(source.uniform for source in sources) else None)

    def _integer(self, instruction: Instruction, sources: list[Pattern]) -> Pattern | None:
        """The result's pattern, if the operands' offsets alone decide its offsets."""
        name, (target, *operands) = instruction.name, instruction.operands or [None]
        if not isinstance(target, Register) or name not in KEEP_PATTERNS:
            return None
        bits, own_bits = bits_of(target.kind), bits_of(instruction.modifiers[-1])
        if bits < 32 or own_bits < 32 or (name == "cvt" and bits_of(instruction.modifiers[0]) != bits):
            return None
        number: Any
        (a, *rest), number = sources, operands[1] if len(operands) > 1 else None
        if name == "cvt" and isinstance(operands[0], Register) and bits_of(operands[0].kind) > own_bits:
            a = _combined(int, own_bits, a.zeros, a)
        # Lanes on both sides of the place where a 32-bit number wraps around would lose their pattern when it
        # is widened. As an index, it would send some of them 2³² elements astray, which no sound kernel does.
        may_wrap = self._guess or (
            target in self._addresses and max(map(abs, a.offsets)) < _WIDEST_INDEX_SPREAD
        )
        if bits > own_bits and not (may_wrap or (a.carry_free and max(a.offsets) < 2**31)):
            return None
        if name in ("mov", "cvt", "cvta", "neg"):
            return _combined(
                operator.neg if name == "neg" else int, bits, 0 if name == "cvta" else a.zeros, a
            )
        if name in ("add", "sub"):
            return _combined(getattr(operator, name), bits, min(a.zeros, rest[0].zeros), a, rest[0])
        if name in _BITWISE:
            return self._bitwise(name, bits, a, rest[0], number)
        if name in ("shl", "shr") and not (isinstance(number, int) and 0 <= number < bits):
            return None
        if name == "shr":
            shifted = _combined(lambda x: x >> number, bits, max(a.zeros - number, 0), a)
            return shifted if a.carry_free else None
        if name == "shl":
            return _combined(lambda x: x << number, bits, a.zeros + number, a)
        if isinstance(number, int):
            factor = number % 2**own_bits if instruction.modifiers[-1][0] == "u" else number
            product = _combined(lambda x: x * factor, bits, a.zeros + rest[0].zeros, a)
        elif a.uniform and rest[0].uniform:
            product = Pattern(_SAME, min(a.zeros + rest[0].zeros, 64))
        else:
            return None
        if name == "mul":
            return product
        return _combined(operator.add, bits, min(product.zeros, rest[1].zeros), product, rest[1])

    @staticmethod
    def _bitwise(name: str, bits: int, a: Pattern, b: Pattern, number: Any) -> Pattern | None:
        function = _BITWISE[name]
        if not isinstance(number, int):
            zeros = min(a.zeros, b.zeros)
            apart = Pattern(a.offsets, zeros).carry_free and Pattern(b.offsets, zeros).carry_free
            return _combined(function, bits, zeros, a, b) if apart else None
        if not a.carry_free:
            return None
        kept = number >> a.zeros << a.zeros
        zeros = _trailing_zeros(kept) if name == "and" else min(a.zeros, b.zeros)
        return _combined(lambda x: function(x, number) - function(0, number), bits, zeros, a)

    def must_run_alone(self) -> bool:
        """Whether some lanes may wait for others of their warp that are elsewhere in the code.

        Lanes that move in step cannot do that. It happens with locks, and with a warp's operation that is
        written once on each side of a branch.
        """
        meetings = {}
        for block in self.blocks:
            for each in block.instructions:
                if stops.is_across_a_warp(each) and each.operands[-1:] in ([-1], [2**32 - 1]):
                    meetings[block] = True
                elif stops.is_barrier(each):
                    meetings.setdefault(block, False)
        for block, across_a_warp in meetings.items():
            for waiting in self.waiting[block] - {self.blocks[-1]}:
                elsewhere = flow.reachable(waiting, waiting) - flow.reachable(block, waiting)
                if any(across_a_warp or meetings[other] for other in elsewhere & meetings.keys()):
                    return True
        return bool(stops.spinning_loops(self.blocks))
