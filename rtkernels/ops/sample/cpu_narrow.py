"""Traced: gather and projection for rows with one point and a few channels, as in warping an image.

Such a row fills little of a vector, so here vectors run over samples. Mostly a whole vector of them lies
well inside the map. Each then needs only its first pixel, from which the other taps are fixed steps away.
Both ways of reading give the same bits.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from operator import or_

from rtkernels.ops.sample.cpu_chunks import Chunk, Chunks, Strided, interleave, move_rows
from rtkernels.ops.sampling.footprint import Stencil
from rtkernels.ops.sampling.taps import Pixels, Taps, dot
from rtkernels.runtime.cpu.memory import Pointer, on_stack
from rtkernels.runtime.cpu.simd import Value, constant, fold, select, shuffle, vector_of, when

MOST_CHANNELS = 4  # of float32: 16 bytes, within which every processor shuffles quickly
MOST_TAPS = 8  # since they are unrolled


def _joined(parts: list[Value]) -> Value:
    while len(parts) > 1:
        parts = [shuffle(a, b, range(2 * a.lanes)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


def _in_fours(a: Value, b: Value, picks: tuple[int, ...]) -> Value:
    """The same shuffle in every four lanes. Picks from 4 on are of `b`."""
    return shuffle(a, b, [at + i % 4 + i // 4 * a.lanes for at in range(0, a.lanes, 4) for i in picks])


def _channels(pixels: list[Pointer], width: int, loaded: int) -> list[Value]:
    """A vector for each of `width` channels, from loads of `loaded` elements."""
    if width == 1:
        return [vector_of([pixel.load() for pixel in pixels])]
    a, b, c, d = (_joined([pixel.load(loaded).padded(4) for pixel in pixels[i::4]]) for i in range(4))
    halves = [(_in_fours(a, b, picks), _in_fours(c, d, picks)) for picks in ((0, 4, 1, 5), (2, 6, 3, 7))]
    return [_in_fours(*half, picks) for half in halves for picks in ((0, 1, 4, 5), (2, 3, 6, 7))][:width]


class NarrowRows:
    """Reads a map of `area` pixels, in place. Sums are float32."""

    def __init__(self, chunks: Chunks, pixels: Pixels, area: Value) -> None:
        self.chunks, self.pixels, self.area, self.width = (
            chunks,
            pixels,
            area.to("int32"),
            chunks.form.channels,
        )
        self._corners = on_stack(chunks.capacity, "int32")  # each sample's first pixel, or -1 near a border
        self._addresses = [on_stack(chunks.capacity, pixels.entry) for _ in range(chunks.form.taps)]
        self._staged = on_stack(chunks.capacity * self.width, "float32")
        self._staged.clear(chunks.capacity * self.width)
        self._steps = [constant(0, "int32")]  # from the first pixel to each tap
        for side in chunks.sides[::-1]:
            self._steps = [
                outer * side + tap for outer, tap in product(self._steps, range(chunks.form.filter.taps))
            ]

    def _place(self, chunk: Chunk, *ahead: Strided) -> Iterator[tuple[Value, Stencil]]:
        """Finds the first pixels. That only computes, so meanwhile it prefetches what comes next."""
        chunks = self.chunks
        for first in chunks.vectors(chunk):
            stencil, corner, plain = chunks.stencil(first), constant(0, "int32"), constant(1, "bool")
            for taps, side in zip(stencil.axes[::-1], chunks.sides[::-1], strict=True):
                corner = corner * side + taps[0].pixel
                plain &= taps[0].inside & taps[-1].inside & (taps[-1].pixel - taps[0].pixel == len(taps) - 1)
            if self.width == 3:  # loaded as four, which the map's last pixel does not have
                plain &= corner < self.area - self._steps[-1] - 1
            self._corners[first] = select(plain, corner, -1)
            with when(fold(~plain, or_)):
                for table, addresses in zip(
                    self._addresses, self.pixels.entries(stencil.pixels()), strict=True
                ):
                    table[first] = addresses
            # A smooth flow reads these pixels one line of the image later.
            below = (corner[0] + self._steps[-1] + chunks.sides[0]).to("int64")
            (self.pixels.first + below * self.pixels.stride).prefetch(chunks.lanes * self.width)
            for source, stride, width in chunks.sources:
                (source + (first + chunks.at_once) * stride).prefetch(chunks.lanes * width)
            for source, stride, width in ahead:
                (source + first * stride).prefetch(chunks.lanes * width)
            yield first, stencil

    def _read(self, first: Value) -> Iterator[Iterator[list[Value]]]:
        """For each tap, a vector for each channel. It yields once in each of two branches."""
        pixels, lanes, width = self.pixels, range(self.chunks.lanes), self.width
        near_a_border = fold((self._corners + first).load(len(lanes)) < 0, or_)
        with when(~near_a_border):
            corners = [self._corners[first + i].to("int64") * pixels.stride for i in lanes]
            taps = (pixels.first + step.to("int64") * pixels.stride for step in self._steps)
            yield (_channels([tap + corner for corner in corners], width, width + width % 2) for tap in taps)
        with when(near_a_border):
            yield (
                _channels([pixels.at(x[first + i], 0) for i in lanes], width, width) for x in self._addresses
            )

    def gather(self, chunk: Chunk, out: Strided) -> None:
        chunks = self.chunks
        weights = [on_stack(chunks.capacity, "float32") for _ in self._steps]
        for first, stencil in self._place(chunk, out):
            for table, vector in zip(weights, stencil.weights(chunks.weights(first)), strict=True):
                table[first] = vector
        for first in chunks.vectors(chunk):
            for taps in self._read(first):
                own = [(table + first).load(chunks.lanes) for table in weights]
                self._staged[first * self.width] = interleave(
                    [dot([*x], own) for x in zip(*taps, strict=True)]
                )
        move_rows(
            out.first, self._staged, (out.stride, self.width), chunk.rows, [*range(self.width)], "float32"
        )

    def project(self, chunk: Chunk, gradient: Strided, table: Taps, result: Strided) -> None:
        """Gives the table each tap's pixel . its sample's row of the gradient."""
        chunks, width = self.chunks, self.width
        for _ in self._place(chunk, gradient, result):
            pass
        move_rows(
            self._staged, gradient.first, (width, gradient.stride), chunk.rows, [*range(width)], "float32"
        )
        for first in chunks.vectors(chunk):
            rows = (self._staged + first * width).load(chunks.lanes * width)
            for taps in self._read(first):
                for tap, channels in enumerate(taps):
                    table.put_dots(first, tap, dot(channels, [rows[i::width] for i in range(width)]))
