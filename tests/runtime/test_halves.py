"""Half conversions, bit for bit against torch, by the instruction and by the portable code."""

from typing import NamedTuple

import pytest
import torch

from rtkernels.runtime import copying
from rtkernels.runtime.arrays import from_dlpack
from rtkernels.runtime.cpu import memory, simd
from rtkernels.runtime.cpu.kernel import cpu_kernel
from rtkernels.runtime.host import NumpyHost


class Arguments(NamedTuple):
    to: int
    source: int
    count: int


@cpu_kernel(Arguments)
def convert(to, source, portable):
    def body(task, worker, args):
        for i in simd.loop(0, args.count, 8):
            memory.Pointer(args.to, to)[i] = (memory.Pointer(args.source, source) + i).load(8)

    return body


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
@pytest.mark.parametrize("way", ["kernel", "portable kernel", "auto", "emulator"])
def test_every_value_and_every_tie(monkeypatch, half, way):
    if way == "portable kernel":
        monkeypatch.setattr(memory, "_converts_float16", lambda: False)
    halves = torch.arange(-(2**15), 2**15).short().view(getattr(torch, half))
    ties = halves.float() / 2 + halves.float().roll(1) / 2
    floats = torch.cat(
        [
            ties,
            ties.nextafter(ties * 2),
            ties.nextafter(ties / 2),
            torch.tensor([65519.0, 65520, 1e30, -1e-30] * 2),
        ]
    )
    for source, dtype in ((halves, torch.float32), (floats, halves.dtype)):
        out = torch.empty_like(source, dtype=dtype)
        arrays = from_dlpack(out), from_dlpack(source)
        if "kernel" in way:
            convert(arrays[0].dtype, arrays[1].dtype, way).run(NumpyHost(), 1, 1, (*arrays, len(out)))
        else:
            copying.copy(NumpyHost(way), *arrays)
        torch.testing.assert_close(out, source.to(dtype), rtol=0, atol=0, equal_nan=True)
