"""Traced: a box's samples as a lattice. cuda_src/roi_align/roi_lattice.cuh is the CUDA side of this file.

All bins' samples together form one regular lattice. Only the window of it that can touch the map is
kept, found in float64, so a huge box costs no more than the map and its samples stay precise.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from rtkernels.ops.roi_align.rules import MAX_UNBOUNDED_SAMPLES, Form, level_ratio
from rtkernels.ops.sampling.footprint import Footprint
from rtkernels.runtime.cpu import simd
from rtkernels.runtime.cpu.kernel import Body, cpu_kernel
from rtkernels.runtime.cpu.memory import Pointer
from rtkernels.runtime.cpu.simd import Value, Variable, ceil, clamp, constant, floor, fma, loop, select, when

_LOCALITY_PIXELS = 32  # boxes are visited in strips of this height, so that they share cached pixels


class Axis(NamedTuple):
    """The window along the box's width or height. Bin b has samples [shift + b * per_bin, + per_bin)."""

    length: Any
    per_bin: Any
    shift: Any
    step_x: Any
    step_y: Any
    # For the box's own gradient:
    first: Any  # the window's first sample, in steps from the centre
    per_sample: Any  # 1 / the samples across the whole box
    size: Any
    by_size: Any  # the derivative of `size` by the RoI's


class Lattice(NamedTuple):
    map: Any  # level * images + image
    order: Any  # sorts by map, then by place
    level: Any
    image: Any
    x: Any  # of the window's first sample
    y: Any
    weight: Any  # of one sample
    cos: Any
    sin: Any
    scale: Any
    across: Any
    down: Any


FIELDS = len(Lattice._fields) - 2 + 2 * len(Axis._fields)


class Boxes(NamedTuple):
    rois: int
    boxes: int
    table: int  # float64 [boxes, FIELDS], then the first bad row or -1
    levels: int  # float64 [level_count, 3]: height, width, scale
    level_count: int
    images: int
    height: int
    width: int
    sampling_ratio: int
    aligned: int
    clockwise: int
    finest_scale: float


def read_lattice(table: Value, box: Value) -> Lattice:
    row = Pointer(table, "float64") + box * FIELDS
    fields = (row[i] for i in range(FIELDS))
    scalars = [next(fields) for _ in Lattice._fields[:-2]]
    return Lattice._make([*scalars, *(Axis._make(next(fields) for _ in Axis._fields) for _ in range(2))])


def _axis(
    form: Form, args: Any, bins: Value, side: Value, scale: Value, direction: Any, towards: Any, half_map: Any
) -> tuple[Axis, Value]:
    """Also gives the samples per bin. `towards` leads from the box's centre to the map's."""
    # Rounded to `real` first, so that a size that divides evenly there gets no extra sample.
    scaled = (side.to(form.real) * scale.to(form.real)).to("float64")
    grows = (args.aligned != 0) | ~(scaled < 1.0)
    size, bins = select(grows, scaled, 1.0), bins.to("float64")
    grid = select(
        args.sampling_ratio > 0, args.sampling_ratio.to("float64"), simd.maximum(ceil(size / bins), 0.0)
    )
    total = simd.maximum(bins * grid, 1.0)
    step, last = size / total, (total - 1.0) / 2
    first, count = -last, total
    if math.isfinite(form.reach):
        middle = towards[0] * direction[0] + towards[1] * direction[1]
        radius = half_map[0] * abs(direction[0]) + half_map[1] * abs(direction[1])
        phase = select(floor(total / 2) * 2 == total, 0.5, 0.0)
        middle = select(step < 0.0, -middle, middle)
        # For a step of 0 the quotients are infinite or NaN, and the clamps keep every sample.
        first = clamp(ceil((middle - radius) / abs(step) - phase) + phase, -last, last)
        end = simd.minimum(floor((middle + radius) / abs(step) - phase) + phase, last) + 1.0
        count = clamp(end - first, 0.0, 4 * radius + 4 + bins * simd.maximum(args.sampling_ratio, 1))
    count = select(grid > 0.0, simd.minimum(count, 2.0**30), 0.0)
    per_bin, samples = simd.minimum(grid, count), simd.maximum(grid, 1.0)
    odd = bins / 2 - floor(bins / 2)
    first_bin = floor(first / samples + odd)  # from the middle, where float64 is finest
    left_in_bin = clamp((first_bin + 1.0 - odd) * samples - (first - 0.5), 0.0, per_bin)
    shift = left_in_bin - clamp(first_bin + floor(bins / 2) + 1.0, 0.0, bins) * per_bin
    steps = step * direction[0], step * direction[1]
    return Axis(count, per_bin, shift, *steps, first, 1.0 / total, size, select(grows, scale, 0.0)), samples


class Grouping(NamedTuple):
    table: int
    boxes: int
    maps: int
    order: int  # int64 [boxes]
    bounds: int  # int64 [maps + 2]: where each map's boxes start in `order`


@cpu_kernel(Grouping)
def group_by_map() -> Body:
    """A stable counting sort. A map's count begins two places on, so that its start ends up in its own."""

    def body(_: Value, __: Value, args: Any) -> None:
        order, bounds = Pointer(args.order, "int64"), Pointer(args.bounds, "int64")
        bounds.clear(args.maps + 2)
        for box in loop(0, args.boxes):
            count = bounds + read_lattice(args.table, box).map.to("int64") + 2
            count[0] = count[0] + 1
        for place in loop(2, args.maps + 2):
            bounds[place] = bounds[place] + bounds[place - 1]
        for box in loop(0, args.boxes):
            free = bounds + read_lattice(args.table, box).map.to("int64") + 1
            order[free[0]] = box
            free[0] = free[0] + 1

    return body


@cpu_kernel(Boxes)
def prepare(form: Form) -> Body:
    def body(_: Value, __: Value, args: Any) -> None:
        table, first_bad = Pointer(args.table, "float64"), Variable(constant(-1, "int64"))
        for box in loop(0, args.boxes):
            roi = (Pointer(args.rois, form.roi_dtype) + box * 6).load(6).to("float64")
            image, x, y, width, height, angle = (roi[i] for i in range(6))
            ratio = level_ratio(simd.intrinsic("sqrt", width * height), args.finest_scale)
            exponent = (simd.maximum(ratio, 1.0).bits_as("int64") >> 52) - 1023
            level = simd.minimum(exponent, args.level_count - 1)
            map_height, map_width, scale = (Pointer(args.levels, "float64")[level * 3 + i] for i in range(3))
            angle = select(args.clockwise != 0, -angle, angle)
            cos, sin = simd.intrinsic("cos", angle), simd.intrinsic("sin", angle)
            x, y = (centre * scale - select(args.aligned != 0, 0.5, 0.0) for centre in (x, y))
            towards = (map_width - 1.0) / 2 - x, (map_height - 1.0) / 2 - y
            half_map = (map_width + 1.0) / 2 + form.reach, (map_height + 1.0) / 2 + form.reach
            across, columns = _axis(form, args, args.width, width, scale, (cos, -sin), towards, half_map)
            down, rows = _axis(form, args, args.height, height, scale, (sin, cos), towards, half_map)

            sound = (image > -1.0) & (image < args.images)
            for number in (x, y, width, height, angle, across.size, down.size):
                sound &= simd.is_finite(number)
            if not math.isfinite(form.reach):
                sound &= simd.maximum(across.length, down.length) <= MAX_UNBOUNDED_SAMPLES
            with when(~sound & (first_bad.value < 0)):
                first_bad.value = box
            image = floor(simd.maximum(image, 0.0))
            map_index = image + level * args.images
            strip = floor(clamp(y / map_height, 0.0, 1.0) * map_height / _LOCALITY_PIXELS)
            place = (strip + clamp(x / map_width, 0.0, 1.0)) / (map_height / _LOCALITY_PIXELS + 2.0)
            x += across.first * across.step_x + down.first * down.step_x
            y += across.first * across.step_y + down.first * down.step_y
            lattice = Lattice(
                map_index,
                map_index + place,
                level,
                image,
                x,
                y,
                1.0 / columns / rows,
                cos,
                sin,
                scale,
                across,
                down,
            )
            for i, field in enumerate([*lattice[:-2], *across, *down]):
                table[box * FIELDS + i] = field
        table[args.boxes * FIELDS] = first_bad.value

    return body


def _divmod(whole: Value, divisor: Value) -> tuple[Value, Value]:
    quotient = floor((whole + 0.5) / divisor)
    return quotient, fma(quotient, -divisor, whole)


class Bins:
    """The samples of `count` bins in a row-major grid `width` across, each with as many slots as the next.

    One bin alone has slots only for its samples in the window, however large the box.
    """

    def __init__(self, form: Form, lattice: Lattice, first: Value, count: Any, width: Value) -> None:
        self.form, self.lattice, self.count, self.width = form, lattice, count, width
        self.column, alone = first % width, constant(1, "int64") == count
        self.first, self.counts = (
            [],
            [],
        )  # of the first bin: its lattice column and row, and its slots along each
        for axis, index in ((lattice.across, self.column), (lattice.down, first // width)):
            length, per_bin = axis.length.to("int64"), axis.per_bin.to("int64")
            start = axis.shift.to("int64") + index * per_bin
            self.first.append(select(alone, clamp(start, 0, length), start))
            self.counts.append(select(alone, clamp(start + per_bin, 0, length) - self.first[-1], per_bin))
        self.slots_per_bin = self.counts[0] * self.counts[1]
        self.slots = self.slots_per_bin * count

    def vectors(self, first: Value, end: Value, lanes: int) -> Iterator[tuple[Value, Value, Value, Value]]:
        """Yields each vector's first slot, its lattice columns and rows, and which lanes have a sample."""
        real, lattice = self.form.real, self.lattice
        numbers = constant(list(range(lanes)), real, lanes)
        columns, rows, width = (x.to(real) for x in (*self.counts, self.width))
        # Integer division is slow, and only a bin with very many samples starts past the first.
        row, column = Variable(constant(0, real)), Variable(constant(0, real))
        with when(first > 0):
            row.value, column.value = (first // self.counts[0]).to(real), (first % self.counts[0]).to(real)
        for slot in loop(first, end, lanes):
            stacked_row, i = _divmod(numbers + (column.value + (slot - first)), columns)
            bin, j = _divmod(stacked_row, rows)
            down, across = _divmod(bin + self.column, width)
            i = fma(across - self.column, columns, i) + self.first[0]
            j = fma(down, rows, j) + (row.value + self.first[1])
            inside = (i >= 0.0) & (j >= 0.0) & (i < lattice.across.length) & (j < lattice.down.length)
            yield slot, i, j, inside & (numbers < (end - slot))

    def footprint(self, i: Value, j: Value, width: Value, height: Value) -> Footprint:
        lattice = self.lattice
        x = fma(i, lattice.across.step_x, fma(j, lattice.down.step_x, lattice.x))
        y = fma(i, lattice.across.step_y, fma(j, lattice.down.step_y, lattice.y))
        return Footprint(
            self.form.filter, x, y, width.to("int32").spread(i.lanes), height.to("int32").spread(i.lanes)
        )


def may_touch_rows(form: Form, lattice: Lattice, first: Any, counts: Any, top: Value, end: Value) -> Value:
    """False only if these lattice columns and rows surely miss map rows [top, end)."""
    if not math.isfinite(form.reach):
        return constant(1, "bool")
    middle, radius = lattice.y, form.reach + 2.0
    for axis, start, count in zip((lattice.across, lattice.down), first, counts, strict=True):
        half = count.to("float64") * 0.5
        middle, radius = middle + (half + start) * axis.step_y, radius + half * abs(axis.step_y)
    return ~((middle + radius < top) | (middle - radius > end))
