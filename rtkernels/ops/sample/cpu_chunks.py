"""Traced: walks one group's samples in chunks, which are runs of rows whose taps fit the first-level cache.

A chunk's points, weights and origin are first copied to the stack, in the type of the sums and with every
broadcast undone. From there on the samples are one flat list, a vector of which gives a stencil.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rtkernels.ops.sample.strided import Form
from rtkernels.ops.sampling.footprint import Stencil, Weigh, axis_taps, weigh_by_profile
from rtkernels.runtime.cpu import rows, simd
from rtkernels.runtime.cpu.kernel import Address
from rtkernels.runtime.cpu.memory import Pointer, on_stack
from rtkernels.runtime.cpu.simd import Value, Variable, constant, fma, loop, minimum, when

_TABLE_TAPS = 1024
_MOST_SAMPLES = 256


class Arguments(NamedTuple):
    value: Address  # or its gradient
    image_stride: int
    planes: Address  # with `Pattern.packed`, scratch for one plane for each worker
    rows: Address  # [rows, G, D]: the output, or its gradient
    points: Address
    weights: Address
    origin: Address
    parameters: Address
    parameter_stride: int
    polynomials: Address
    batch: Address  # or 0
    table: Address  # int64 [rank + 1, 4]: the size and three strides of each leading axis, then of the groups
    rank: int
    rows_per_image: int
    all_rows: int
    points_per_row: int
    width: int
    height: int
    depth: int
    together: int  # groups in a task
    tile: int  # rows in a task; for scatter, layers of the last axis
    # For projection its three results, or 0. For scatter with `batch`, the first axis's entries sorted by
    # image, and where each image starts among those.
    first: Address
    second: Address
    third: Address
    sums: Address  # for a projection that also scatters, the value's gradient


class Pattern(NamedTuple):
    """What the CPU kernels are specialised on, besides the form."""

    points: int  # 0 if a row has too many for one chunk
    steps: tuple[tuple[int, int], ...]  # the strides of P and N in the points, weights and origin
    packed: bool = False  # a task works on a dense copy of one (image, group)
    past_cache: bool = False  # the result is too large to stay in the caches
    narrow: bool = False  # a row has one point and a few channels, so vectors run over samples
    by_tap: bool = False  # a row's first taps are added, then its second ones, and so on
    scatters: bool = False  # a packed projection scatters too, to sums after each pixel of its plane


def capacity_for(form: Form) -> int:
    """The samples in a chunk: whole vectors."""
    lanes = rows.vector_lanes(form.real)
    return max(lanes, min(_MOST_SAMPLES, _TABLE_TAPS // form.taps // lanes * lanes))


class Chunk(NamedTuple):
    row: Value  # the first, counted through all leading axes
    rows: Value
    image: Value
    first_point: Any
    points: Any  # of each row


class Strided(NamedTuple):
    """A chunk's rows in some array."""

    first: Pointer
    stride: Any
    width: int


def _move(to: Pointer, source: Pointer, count: Value, real: str, add: bool) -> None:
    lanes = rows.vector_lanes(real)
    whole = count // lanes * lanes
    for start, stop, width in ((0, whole, lanes), (whole, count, None)):
        for at in loop(start, stop, width or 1):
            numbers = (source + at).load(width).to(real)
            to[at] = numbers + (to + at).load(width) if add else numbers


def move_rows(
    to: Pointer,
    source: Pointer,
    strides: Sequence[Any],
    count: Value,
    picks: list[int],
    real: str,
    add: bool = False,
) -> None:
    """to[row, i] = source[row, picks[i]], or with `add` +=. `strides` are those of `to` and `source`."""
    flat = constant(picks == [*range(len(picks))], "bool")
    for stride in strides:
        flat &= constant(len(picks), "int64") == stride
    with when(flat):
        _move(to, source, count * len(picks), real, add)
    with when(~flat):
        for row in loop(0, count):
            for offset, lanes in rows.pieces(len(picks), real):
                own, target = picks[offset : offset + lanes], to + (row * strides[0] + offset)
                span = (source + (row * strides[1] + min(own))).load(max(own) - min(own) + 1)
                numbers = span[[i - min(own) for i in own]].to(real)
                target.store(numbers + target.load(lanes) if add else numbers)


def interleave(vectors: list[Value]) -> Value:
    lanes, joined = vectors[0].lanes, vectors[0]
    for vector in vectors[1:]:
        joined = simd.shuffle(joined, vector.padded(joined.lanes), range(joined.lanes + lanes))
    return joined[[lane + axis * lanes for lane in range(lanes) for axis in range(len(vectors))]]


def _polynomials(table: Pointer, taps: int) -> Weigh:
    terms = [[table[tap * taps + power] for power in range(taps)] for tap in range(taps)]

    def horner(coefficients: list[Value], x: Value) -> Value:
        total = coefficients[-1].spread(x.lanes) if coefficients else constant(0, x.dtype, x.lanes)
        for coefficient in coefficients[-2::-1]:
            total = fma(total, x, coefficient)
        return total

    def weigh(step: int, fraction: Value) -> list[Value]:
        own = terms[step + (taps - 1) // 2]
        return [horner(own, fraction), horner([c * float(n) for n, c in enumerate(own) if n], fraction)]

    return weigh


class Chunks:
    def __init__(self, form: Form, pattern: Pattern, args: Any) -> None:
        self.form, self.pattern, self.args, self.axes = form, pattern, args, len(form.borders)
        self.lanes, self.capacity = rows.vector_lanes(form.real), capacity_for(form)
        self.table = Pointer(args.table, "int64")
        self.groups = self.table[args.rank * 4]
        self.sides = [side.to("int32") for side in (args.width, args.height, args.depth)[: self.axes]]
        self._widths = self.axes, 1, self.axes
        self._staged = [on_stack(self.capacity * width, form.real) for width in self._widths]
        for staged, width in zip(self._staged, self._widths, strict=True):
            staged.clear(self.capacity * width)  # a chunk's last vector has spare lanes
        self._mean = (1.0 / simd.maximum(args.points_per_row, 1).to("float64")).to(form.real)
        self._weigh: list[Weigh] = []
        self.at_once = self.capacity // pattern.points if pattern.points else 1  # rows in a chunk
        self.sources: list[Strided] = []  # of the present chunk

    def each_group(self, block: Value) -> Iterator[Value]:
        args, filter = self.args, self.form.filter
        for group in loop(block * args.together, minimum((block + 1) * args.together, self.groups)):
            own = Pointer(args.parameters, self.form.real) + group * args.parameter_stride
            table = Pointer(args.polynomials, self.form.real)
            self._weigh = [
                _polynomials(table + axis * filter.taps**2, filter.taps)
                if filter.polynomials
                else weigh_by_profile(filter, [own[i] for i in range(filter.parameters)])
                for axis in range(self.axes)
            ]
            yield group

    def _locate(self, run: Value, group: Value) -> tuple[Value, list[Value]]:
        """A run is all of the last leading axis. Gives its image, and each operand's offset."""
        rank, rest = self.args.rank, Variable(run)
        offsets = [Variable(group * self.table[rank * 4 + i]) for i in (1, 2, 3)]
        for back in loop(2, rank):
            axis = self.table + (rank - back) * 4
            for i, offset in enumerate(offsets, 1):
                offset.value += rest.value % axis[0] * axis[i]
            rest.value //= axis[0]
        first = rest.value
        with when(self.args.batch != 0):
            rest.value = Pointer(self.args.batch, "int64")[first]
        return rest.value, [offset.value + first * self.table[i] for i, offset in enumerate(offsets, 1)]

    def _stage(self, chunk: Chunk, offsets: list[Value], strides: list[Value]) -> None:
        args, points, real, self.sources = self.args, self.pattern.points, self.form.real, []
        for i, address in enumerate((args.points, args.weights, args.origin)):
            if not self.form.dtypes[i]:
                continue
            source, staged = Pointer(address, self.form.dtypes[i]) + offsets[i], self._staged[i]
            (per_point, per_axis), width = self.pattern.steps[i], self._widths[i]
            picks = [p * per_point + axis * per_axis for p in range(points or 1) for axis in range(width)]
            if points:
                self.sources.append(Strided(source, strides[i], max(picks) + 1))
                move_rows(staged, source, (len(picks), strides[i]), chunk.rows, picks, real)
            else:
                move_rows(
                    staged,
                    source + chunk.first_point * per_point,
                    (width, per_point),
                    chunk.points,
                    picks,
                    real,
                )

    def each(self, first: Value, end: Value, group: Value) -> Iterator[Chunk]:
        """Stages these rows, a chunk at a time."""
        last_axis, points = self.table + (self.args.rank - 1) * 4, self.pattern.points
        length, strides = last_axis[0], [last_axis[i] for i in (1, 2, 3)]
        for run in loop(first // length, (end + length - 1) // length):
            image, offsets = self._locate(run, group)
            start, stop = simd.maximum(first - run * length, 0), minimum(end - run * length, length)
            for row in loop(start, stop, self.at_once):
                for point in [0] if points else loop(0, self.args.points_per_row, self.capacity):
                    count = points or minimum(self.args.points_per_row - point, self.capacity)
                    chunk = Chunk(run * length + row, minimum(stop - row, self.at_once), image, point, count)
                    self._stage(chunk, [a + row * b for a, b in zip(offsets, strides, strict=True)], strides)
                    yield chunk

    def vectors(self, chunk: Chunk) -> Iterator[Value]:
        """The first sample of each."""
        return loop(0, chunk.rows * chunk.points, self.lanes)

    def weights(self, first: Value) -> Value:
        return (
            (self._staged[1] + first).load(self.lanes)
            if self.form.dtypes[1]
            else self._mean.spread(self.lanes)
        )

    def stencil(self, first: Value) -> Stencil:
        form, axes = self.form, self.axes
        positions = (self._staged[0] + first * axes).load(self.lanes * axes)
        if form.dtypes[2]:
            positions += (self._staged[2] + first * axes).load(self.lanes * axes)
        if form.filter.taps == 1:
            positions = simd.floor(positions + 0.5)
        taps = [
            axis_taps(form.filter, border, positions[axis::axes], self.sides[axis], self._weigh[axis])
            for axis, border in enumerate(form.borders)
        ]
        return Stencil(taps, self.sides)
