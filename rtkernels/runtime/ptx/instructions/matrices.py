"""Tensor cores, for half and bfloat16: `mma`, `wmma` and `ldmatrix`.

A warp holds a matrix as tiles of 8 × 8. Each lane has two neighbours of each tile: in row `lane / 4`, from
column `2 * (lane % 4)`. Tiles are numbered down the rows first. B is held transposed, and its tiles go along
k first. That is `mma`'s layout by the manual; `wmma`'s is unspecified, so it gets the same.
"""

from __future__ import annotations

import re

from rtkernels.runtime.ptx import access
from rtkernels.runtime.ptx.instructions import floats, rounding, together
from rtkernels.runtime.ptx.instructions.rounding import HALVES
from rtkernels.runtime.ptx.instructions.step import Step, Table, listed
from rtkernels.runtime.ptx.lanes import WARP
from rtkernels.runtime.ptx.llvm import Code, Value, type_of

_SHAPES = ("m16n8k8", "m16n8k16", "m16n16k16", "m32n8k16", "m8n32k16")


def _tiles(step: Step) -> tuple[int, ...]:
    """How many there are along m, n and k."""
    if not (shape := step.has(*_SHAPES)) or not {*step.kinds} <= {*HALVES, "f32"}:
        raise step.lacks("tensor cores for other shapes and types than half's and bfloat16's")
    return tuple(int(size) // 8 for size in re.findall(r"\d+", shape))


def _define_product(step: Step, name: str, tiles: tuple[int, ...], kind: str, words_of_a: int) -> None:
    """`f(words, sums, lane)` adds A times B to the sums. Kernels unroll many, so it stays out of line."""
    code, width = (
        Code(step.code.listing, name, "i32", ["ptr noalias", "ptr noalias", "i32"]),
        step.thread.width,
    )
    code.attributes += " noinline"
    (rows, columns, depth), (words, sums, lane) = tiles, code.parameters

    def pair(word: Value, group: Value | list[int], along: Value) -> list[Value]:
        """The two numbers that lane `4 * group + along` has in this word."""
        if isinstance(group, Value):
            bits = words.at(word * (4 * WARP) + (group.resize(64) * 4 + along) * 4).load("i32")
        else:
            bits = words.at(word * (4 * WARP) + along * 4).load("i32", WARP - 3).shuffle(4 * n for n in group)
        return [rounding.widened(half, kind) for half in floats.unpacked(bits, "x2")]

    row = [n // 4 for n in range(WARP)] if width else lane >> 2
    column = [[n % 4 * 2 + side for n in range(WARP)] if width else (lane & 3) * 2 + side for side in (0, 1)]
    for tile in code.each_lane(code.constant(2 ** (rows * columns) - 1, "i32")):
        for turn in code.each_lane(code.constant(2 ** (4 * depth) - 1, "i32")):
            a = pair((turn >> 2) * rows + (tile & rows - 1), row, turn & 3)
            for side in (0, 1):
                b = pair(tile.apply("udiv", rows) * depth + (turn >> 2) + words_of_a, column[side], turn & 3)
                total = sums.at((tile * 2 + side) * (4 * (width or 1)))
                total.store(
                    a[1].intrinsic("fma", b[1], a[0].intrinsic("fma", b[0], total.load("float", width)))
                )
    code.finish(0)


def _multiply(step: Step) -> None:
    tiles, thread, (a, _, c) = _tiles(step), step.thread, step.sources
    step.unheeded -= {"row", "col"}
    kind = step.kinds[1] if len(step.kinds) == 4 else "f16"
    name = f"product.{tiles}.{kind}.{len(a)}.{thread.width}"
    if name not in step.code.listing.functions:
        _define_product(step, name, tiles, kind, len(a))
    addends = step.read_all(c, "f32" if step.kind == "f32" else "b32")
    if step.kind == "f16":
        addends = [rounding.widened(half, "f16") for word in addends for half in floats.unpacked(word, "x2")]
    size, sums = 4 * (thread.width or 1), step.code.scratch("sums", f"[8 x {type_of('float', thread.width)}]")
    for n, addend in enumerate(addends):
        sums.at(n * size).store(addend.spread(thread.width))
    step.code.call(name, [together.received(step), sums, thread.lane_number().lane(0)])
    results = [sums.at(n * size).load("float", thread.width) for n in range(len(addends))]
    if step.kinds[0] == "f16":
        halves = [rounding.narrowed(result, "f16") for result in results]
        results = [floats.packed(halves[n : n + 2]) for n in range(0, len(halves), 2)]
    step.write_all(results)


def _load_or_store(step: Step) -> None:
    (m, n, k), thread, stores = _tiles(step), together.in_kernel(step), step.has("load", "store") == "store"
    matrix, by_rows, shared = step.has(*"abcd"), step.has("row", "col") == "row", step.space() == "shared"
    rows, columns = {"a": (m, k), "b": (k, n)}.get(matrix, (m, n))
    registers = listed(step.sources[1] if stores else step.instruction.operands[0])
    given = step.sources[1 + stores :]
    stride = thread.read(given[0] if given else 8 * (columns if by_rows else rows), "u32").resize(64)
    base, lane, item = thread.read(step.sources[0], "b64"), thread.lane_number().resize(64), step.bits // 8
    addresses = []
    for index in range(2 * rows * columns):
        tile, within = index // 2, (lane >> 2, (lane & 3) * 2 + index % 2)[:: -1 if matrix == "b" else 1]
        row, column = within[0] + tile % rows * 8, within[1] + tile // rows * 8
        element = row * stride + column if by_rows else column * stride + row
        addresses.append(access.computed(base + element * item, shared))
    if stores:
        words = step.read_all(registers, "b32")
        items = words if item == 4 else [half for word in words for half in floats.unpacked(word, "x2")]
        for address, value in zip(addresses, items, strict=True):
            access.store(thread, address, [value])
        return
    items = [access.load(thread, address, f"i{step.bits}")[0] for address in addresses]
    words = items if item == 4 else [floats.packed(items[at : at + 2]) for at in range(0, len(items), 2)]
    step.write_all(
        [words[at % len(words)] for at in range(len(registers))]
    )  # a half's factors come twice over


def _load_matrices(step: Step) -> None:
    """Lanes `8 * n` to `8 * n + 7` hold the addresses of tile n's rows."""
    if not step.has("m8n8") or step.kind != "b16":
        raise step.lacks()
    thread, words, shared = step.thread, together.received(step), step.space() == "shared"
    lane = thread.lane_number()

    def element(row: Value, column: Value, kind: str) -> Value:
        low, high = (together.pick(thread.context, words.at(4 * WARP * n), row).resize(64) for n in (0, 1))
        return access.load(thread, access.computed((low | high << 32) + column.resize(64) * 2, shared), kind)[
            0
        ]

    results = []
    for first in range(0, 8 * int(step.has("x1", "x2", "x4")[1]), 8):
        if step.has("trans"):
            results.append(
                floats.packed([element((lane & 3) * 2 + first + n, lane >> 2, "i16") for n in (0, 1)])
            )
        else:
            results.append(element((lane >> 2) + first, (lane & 3) * 2, "i32"))
    step.write_all(results)


TABLE: Table = {
    "mma": _multiply,
    "wmma": lambda step: _multiply(step) if step.has("mma") else _load_or_store(step),
    "ldmatrix": _load_matrices,
}
