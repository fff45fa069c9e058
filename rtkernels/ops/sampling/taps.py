"""Traced: a table of pixels and weights, and the three passes over it, vectorised over channels."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from math import gcd
from typing import Any

from rtkernels.runtime.arrays import ITEMSIZE
from rtkernels.runtime.cpu import rows
from rtkernels.runtime.cpu.memory import Pointer, on_stack
from rtkernels.runtime.cpu.simd import Value, Variable, constant, fma, loop, select, vector_of, when

_MOST_ADDRESSED = 1024  # channels; a worker keeps one row on its stack
_APART = 4  # vectors


class Pixels:
    """A map's pixels, `stride` elements apart. Channels are adjacent unless `channel_stride` is given."""

    entry = "int32"

    def __init__(self, first: Pointer, stride: Any, channel_stride: Any = None) -> None:
        self.first, self.stride, self.channel_stride = first, stride, channel_stride

    def entries(self, pixels: list[Value]) -> list[Value]:
        """What a tap table holds for these pixels."""
        return pixels

    def at(self, index: Value, channel: Any, elsewhere: Pointer | None = None) -> Pointer:
        """Index -1 gives `elsewhere`: a branch there would be mispredicted along every border."""
        start = self.first + (channel if self.channel_stride is None else self.channel_stride * channel)
        pixel = Pointer(
            start.address + index.to("int64") * (self.stride * ITEMSIZE[start.dtype]), start.dtype
        )
        return (
            pixel
            if elsewhere is None
            else Pointer(select(index < 0, elsewhere.address, pixel.address), pixel.dtype)
        )


class PackedPixels(Pixels):
    """Adjacent pixels after a spare one, which index -1 reaches by itself: a tap then needs no arithmetic."""

    def entries(self, pixels: list[Value]) -> list[Value]:
        return [pixel * self.stride for pixel in pixels]

    def at(self, index: Value, channel: Any, elsewhere: Pointer | None = None) -> Pointer:
        return self.first + channel + index


class AddressedPixels(Pixels):
    """For rows of `width` channels. A tap table holds whole addresses, worked out a vector at a time."""

    entry = "int64"

    def __init__(self, first: Pointer, stride: Any, width: int) -> None:
        super().__init__(first, stride)
        self.nowhere = on_stack(width, first.dtype)
        self.nowhere.clear(width)

    def entries(self, pixels: list[Value]) -> list[Value]:
        # Both factors fit 32 bits, which makes the product one instruction.
        step = (constant(ITEMSIZE[self.first.dtype], "int64") * self.stride) & 0xFFFFFFFF
        wide = [pixel.to("int64") for pixel in pixels]
        return [
            select(pixel < 0, self.nowhere.address, (pixel & 0xFFFFFFFF) * step + self.first.address)
            for pixel in wide
        ]

    def at(self, index: Value, channel: Any, elsewhere: Pointer | None = None) -> Pointer:
        return Pointer(index, self.first.dtype) + channel


def in_place(first: Pointer, stride: Any, width: int) -> Pixels:
    return AddressedPixels(first, stride, width) if width <= _MOST_ADDRESSED else Pixels(first, stride)


def dot(left: list[Value], right: list[Value]) -> Value:
    """A vector whose lanes add up to the dot product of two rows."""
    total = left[0] * right[0]
    for a, b in zip(left[1:], right[1:], strict=True):
        total = fma(a.padded(total.lanes), b.padded(total.lanes), total)
    return total


class Taps:
    """Room for `capacity` samples of `taps` pixels each, over rows of `width` channels."""

    def __init__(self, taps: int, capacity: int, width: int, real: str, entry: str = "int32") -> None:
        self.taps, self.capacity, self.width, self.real = taps, capacity, width, real
        self._pixels = on_stack(taps * capacity, entry)
        self._weights = on_stack(taps * capacity, real)
        self._dots = on_stack(taps * capacity, real)
        # What samples outside the map read, or add to. Zeros in any dtype.
        longest_run = rows.block_lanes(real) + rows.vector_lanes(real)
        self._nowhere = on_stack(longest_run, real)
        self._nowhere.clear(longest_run)

    def put(self, first: Any, pixels: list[Value], weights: Iterable[Value] = ()) -> None:
        for tap, vector in enumerate(pixels):
            self._pixels[first + tap * self.capacity] = vector
        for tap, vector in enumerate(weights):
            self._weights[first + tap * self.capacity] = vector

    def _slots(self, sample: Value) -> Iterable[Value]:
        taps = range(self.taps) if self.taps <= 4 else loop(0, self.taps)
        return (sample + tap * self.capacity for tap in taps)

    def _read(self, source: Pixels, slot: Value, first: Any, run: list[rows.Piece]) -> list[Value]:
        index = self._pixels[slot]
        pixel = source.at(index, first, Pointer(self._nowhere.address, source.first.dtype))
        if source.channel_stride is None:
            return [(pixel + offset).load(lanes).to(self.real) for offset, lanes in run]
        step = select(index < 0, 0, source.channel_stride)
        return [
            vector_of([pixel[step * (offset + i)] for i in range(lanes)]).to(self.real)
            for offset, lanes in run
        ]

    def prefetch(self, source: Pixels, samples: int) -> None:
        """For pixels that are far apart: more misses are in flight than the loads alone would have."""
        for sample in loop(0, samples):
            for slot in self._slots(sample):
                source.at(self._pixels[slot], 0).prefetch(min(self.width, 128))

    def gather(
        self,
        source: Pixels,
        start: Any,
        stop: Any,
        out: Pointer,
        accumulate: bool | Value = False,
        past_cache: bool = False,
    ) -> None:
        """out = the sum of weight * pixel over these samples."""
        for first, run in rows.blocks(self.width, self.real):
            sums = [Variable(constant(0, self.real, lanes)) for _, lanes in run]
            for sample in loop(start, stop):
                # A sample is summed apart, so that the chains of successive samples overlap. That takes
                # registers, so only a few vectors at a time.
                for at in range(0, len(run), _APART):
                    few = run[at : at + _APART]
                    parts = [Variable(constant(-0.0, self.real, lanes)) for _, lanes in few]
                    for slot in self._slots(sample):
                        weight = self._weights[slot]
                        for part, values in zip(parts, self._read(source, slot, first, few), strict=True):
                            part.value = fma(values, weight, part.value)
                    for total, part in zip(sums[at:], parts, strict=False):
                        total.value += part.value
            # Only now, so that a long sum is made of short ones and stays accurate.
            with when(accumulate if isinstance(accumulate, Value) else constant(accumulate, "bool")):
                for (offset, lanes), total in zip(run, sums, strict=True):
                    total.value += (out + first + offset).load(lanes)
            for (offset, _), total in zip(run, sums, strict=True):
                (out + first + offset).store(total.value, past_cache)

    def scatter(
        self,
        target: Pixels,
        start: Any,
        stop: Any,
        gradient: Pointer,
        mostly_outside: bool = False,
        by_tap: bool = False,
    ) -> None:
        """pixel += weight * gradient, sample by sample; or `by_tap`, the first tap of each, and so on."""
        for first, run in rows.blocks(self.width, self.real):
            vectors = [(gradient + first + offset).load(lanes).to(self.real) for offset, lanes in run]
            if by_tap:
                slots = (at + tap * self.capacity for tap in loop(0, self.taps) for at in loop(start, stop))
            else:
                slots = (slot for sample in loop(start, stop) for slot in self._slots(sample))
            for slot in slots:
                index = self._pixels[slot]
                with when(index >= 0 if mostly_outside else constant(1, "bool")):
                    self._add(
                        target.at(index, first, None if mostly_outside else self._nowhere), slot, run, vectors
                    )

    def project(
        self,
        source: Pixels,
        start: Any,
        count: int,
        group: int,
        gradient: Pointer,
        per_row: int | None = None,
    ) -> None:
        """Each tap's pixel . gradient, for `dots`. Works on whole groups of samples, a power of two.

        With `per_row`, `gradient` has a row for every so many samples.
        """
        for tap in loop(0, self.taps):
            for sample in loop(0, count, group):
                self._dots[start + sample + tap * self.capacity] = constant(0, self.real, group)

        def load(row: Pointer, run: list[rows.Piece]) -> list[Value]:
            return [(row + offset).load(lanes).to(self.real) for offset, lanes in run]

        for first, run in rows.blocks(self.width, self.real):
            vectors = [load(gradient + first, run)] * group
            for sample in loop(0, count, group):
                for tap in loop(0, self.taps):
                    if per_row:
                        vectors = [
                            load(gradient + first + (sample + i) // per_row * self.width, run)
                            for i in range(group)
                        ]
                    slot = start + sample + tap * self.capacity
                    sums = rows.sum_each(
                        [dot(self._read(source, slot + i, first, run), vectors[i]) for i in range(group)]
                    )
                    self._dots[slot] = (self._dots + slot).load(group) + sums

    def project_and_scatter(self, source: Pixels, target: Pixels, group: int, gradient: Pointer) -> None:
        """`project`, and `scatter` by tap, over the whole table.

        They are interleaved, since one waits on the vector units and the other on its stores.
        """
        self._dots.clear(self.taps * self.capacity)
        for first, run in rows.blocks(self.width, self.real):
            vectors = [(gradient + first + offset).load(lanes).to(self.real) for offset, lanes in run]
            for start in loop(0, self.taps * self.capacity, group):
                products = []
                for slot in (start + i for i in range(group)):
                    products.append(dot(self._read(source, slot, first, run), vectors))
                    self._add(target.at(self._pixels[slot], first, self._nowhere), slot, run, vectors)
                self._dots[start] = (self._dots + start).load(group) + rows.sum_each(products)

    def _add(self, pixel: Pointer, slot: Value, run: list[rows.Piece], vectors: list[Value]) -> None:
        weight = self._weights[slot]
        for (offset, lanes), vector in zip(run, vectors, strict=True):
            pixel[offset] = fma(vector, weight, (pixel + offset).load(lanes))

    def project_each(
        self, source: Pixels, start: Value, count: int, rows_of: Callable[[Value, int], list[Pointer]]
    ) -> None:
        """`project`, where `rows_of(sample, n)` gives the gradient's row for each of n samples from there on.

        Two taps of half a vector of samples are summed together, so fewer rows are held in registers.
        """
        group, together = rows.vector_lanes(self.real) // 2, 2 - self.taps % 2
        for sample in loop(start, start + count, group):
            gradients = rows_of(sample, group)
            for first, run in rows.blocks(self.width, self.real):
                vectors = [[(row + first + at).load(n).to(self.real) for at, n in run] for row in gradients]
                for tap in loop(0, self.taps, together):
                    slots = [sample + (tap + i) * self.capacity for i in range(together)]
                    reads = [(slot + i, own) for slot in slots for i, own in enumerate(vectors)]
                    sums = rows.sum_each([dot(self._read(source, at, first, run), own) for at, own in reads])
                    for i, slot in enumerate(slots):
                        earlier = select(constant(0, "int64") == first, -0.0, (self._dots + slot).load(group))
                        self._dots[slot] = sums[i * group : (i + 1) * group] + earlier

    def project_and_scatter_row(self, source: Pixels, start: Value, count: int, gradient: Pointer) -> None:
        """`project_each`, and `scatter` by tap, with the same bits, for the `count` samples of one row.

        Each pixel's sums lie right after it.
        """
        lanes = rows.vector_lanes(self.real)
        together = gcd(self.taps, lanes // gcd(count, lanes))  # taps, so that their dots fill whole vectors
        for first, run in rows.blocks(self.width, self.real):
            vectors = [(gradient + first + at).load(n).to(self.real) for at, n in run]
            for tap in loop(0, self.taps, together):
                slots = [start + (tap + i) * self.capacity for i in range(together)]
                products = []
                for slot in (slot + i for slot in slots for i in range(count)):
                    products.append(dot(self._read(source, slot, first, run), vectors))
                    self._add(source.at(self._pixels[slot], first + self.width), slot, run, vectors)
                products += products[-1:] * (-len(products) % lanes)
                sums = [rows.sum_each(products[at : at + lanes]) for at in range(0, len(products), lanes)]
                for i, slot in enumerate(slots):
                    own = vector_of(
                        [sums[at // lanes][at % lanes] for at in range(i * count, (i + 1) * count)]
                    )
                    earlier = select(constant(0, "int64") == first, -0.0, (self._dots + slot).load(count))
                    self._dots[slot] = own + earlier

    def put_dots(self, first: Any, tap: int, dots: Value) -> None:
        self._dots[first + tap * self.capacity] = dots

    def dots(self, first: Any, lanes: int) -> list[Value]:
        return [(self._dots + first + tap * self.capacity).load(lanes) for tap in range(self.taps)]
