"""Starts the kernels that host code launches: on a GPU, or on the CPU by way of `runtime.ptx`."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Callable
from typing import Any

import torch

from rtkernels.cpp_extension import gpu, names, wire
from rtkernels.cpp_extension.held import EXPOSED
from rtkernels.cpp_extension.memory import words_at
from rtkernels.runtime import emulator, ptx

_MOST_THREADS, _MOST_THREADS_IN_Z, _MOST_BLOCKS_IN_X, _MOST_BLOCKS_IN_Y_OR_Z = 1024, 64, 2**31 - 1, 65535


class Launcher:
    def __init__(self, program: ptx.Program, link: wire.Wire) -> None:
        self.count, self.on_gpus = 0, gpu.Modules(program)
        self._program, self._shared, self._held, self._memory = program, link.shared, link.held, link.memory
        self._kernels: dict[int, tuple[str, str]] = {}  # by pointer: the symbol, and what messages call it
        self._starts: dict[tuple[int, int, int], Callable[..., None]] = {}
        self._warned: set[str] = set()

    def _kernel(self, pointer: int) -> tuple[str, str]:
        if pointer not in self._kernels:
            symbol = self._program.function_at(pointer)
            self._kernels[pointer] = symbol, names.spoken(symbol)
        return self._kernels[pointer]

    def launch(self, gpu_index: int) -> None:
        """The one that C++ has just completed, as `Launch` in rtkernels/library/shared.h."""
        start = wire.LAUNCHES + self._shared[wire.OPEN_LAUNCHES] * wire.LAUNCH_WORDS
        pointer, *shape = self._shared[start : start + wire.LAUNCH_HEAD_WORDS]
        across, down, deep, x, y, z, _ = shape
        self.count += 1
        if not (across and down and deep and x and y and z):  # sources launch like this on empty tensors
            return
        too_many = (
            across > _MOST_BLOCKS_IN_X or down > _MOST_BLOCKS_IN_Y_OR_Z or deep > _MOST_BLOCKS_IN_Y_OR_Z
        )
        if too_many or x * y * z > _MOST_THREADS or z > _MOST_THREADS_IN_Z:
            raise RuntimeError(
                f"{self._kernel(pointer)[1]}: invalid configuration argument: no GPU takes a grid of "
                f"{shape[:3]} with blocks of {shape[3:6]}"
            )
        parameters = ctypes.addressof(self._shared) + 8 * (start + wire.LAUNCH_HEAD_WORDS)
        if gpu_index < 0:
            return self._on_cpu(*self._kernel(pointer), shape, parameters)
        if strangers := [
            each for each in self._held.records.values() if each.gpu != gpu_index and each.region
        ]:
            self._expect_none_of(strangers, pointer, parameters, gpu_index)
        if (key := (pointer, gpu_index, parameters)) not in self._starts:
            self._starts[key] = self.on_gpus.starter(*self._kernel(pointer), gpu_index, parameters)
        self._starts[key](*shape)

    def _expect_none_of(self, records: list[Any], pointer: int, parameters: int, gpu_index: int) -> None:
        """An address of the CPU or of another GPU would leave this GPU unusable for the whole process."""
        symbol, name = self._kernel(pointer)
        words = [
            words_at(parameters + at, 1)[0] for at, size in self._program.parameters(symbol) if size == 8
        ]
        for each in records:
            if (
                any(each.region.begin <= word < each.region.end for word in words)
                and not each.item.is_pinned()
            ):
                where = each.item.device
                raise RuntimeError(f"{name} runs on cuda:{gpu_index}, and {each.region.name} is on {where}")

    def _on_cpu(self, symbol: str, name: str, shape: list[int], parameters: int) -> None:
        regions = [each.region for each in self._held.records.values() if each.region and each.words[EXPOSED]]
        regions += [each.region for each in self._memory.for_kernels.values()]
        launch = symbol, shape[:3], shape[3:6], shape[6], parameters, regions
        if emulator.is_wanted():
            with emulator.checks_for(name) as checks:
                self._program.launch(*launch, checks=checks, label=name)
            return
        place = self._program.launch(*launch, threads=torch.get_num_threads(), forgive_reads=True, label=name)
        if place is not None and place not in self._warned:
            self._warned.add(place)
            message = f"{name}{place} reads outside its tensors. It gets zeros; a GPU gives what lies there."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
