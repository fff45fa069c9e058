"""The one file that calls CuPy, against a stand-in that runs its launches in the emulator.

This shows that the calls are made in order with the right values; it cannot show that a driver takes them.
"""

import contextlib
from types import SimpleNamespace

import cupy
import pytest
import torch
from oracle import LEVELS, attend, attention_inputs

from rtkernels.ops import attention
from rtkernels.runtime import cuda, emulator
from rtkernels.runtime.arrays import from_dlpack
from rtkernels.runtime.host import NumpyHost
from rtkernels.runtime.launch import Kernel


@pytest.fixture
def launches(monkeypatch):
    log, devices, pending = [], [], []
    launch = Kernel.launch

    @contextlib.contextmanager
    def on_device(index):
        devices.append(index)
        yield
        devices.pop()

    def module(code, options):
        log.append(("compile", devices[-1]))

        def function(grid, block, values, stream, shared_mem):
            assert all(type(x) is tuple for x in (grid, block, values)) and all(v.size == 1 for v in values)
            log.append(("launch", devices[-1], stream.ptr))
            kernel, arguments = pending.pop()
            assert code == kernel.text
            emulator.launch(kernel, grid, block, list(values), arguments, shared_mem)

        return SimpleNamespace(get_function=lambda name: function)

    def remembering(kernel, host, blocks, threads, *arguments):
        pending.append((kernel, arguments))
        monkeypatch.setattr(kernel, "compiled", kernel.compiled if log else {})
        launch(kernel, host, blocks, threads, *arguments)

    # The streams are real: wrapping a handle needs no device.
    streams = {"Stream": cupy.cuda.Stream, "ExternalStream": cupy.cuda.ExternalStream}
    stand_in = SimpleNamespace(RawModule=module, cuda=SimpleNamespace(Device=on_device, **streams))
    monkeypatch.setattr(cuda, "load_cupy", lambda: stand_in)
    monkeypatch.setattr(Kernel, "launch", remembering)
    return log


def test_launches_go_to_the_hosts_device_and_stream(launches):
    inputs = attention_inputs()
    for device, stream in (("cuda:1", 0), ("cuda:1", 0x7F00DEAD0000), ("cuda:0", 0)):
        host, (value, *samples) = NumpyHost(), map(from_dlpack, inputs)
        host.backend, host.device, host.stream = "cuda", device, stream
        call = attention.plain(host, value, sum(LEVELS, ()), *samples)
        torch.testing.assert_close(torch.from_numpy(attention.forward(host, call).numpy()), attend(*inputs))
    assert launches == [
        ("compile", 1),
        ("launch", 1, 0),
        ("launch", 1, 0x7F00DEAD0000),
        ("compile", 0),
        ("launch", 0, 0),
    ]
