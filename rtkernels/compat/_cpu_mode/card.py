"""`torch.cuda` as a card whose work is always finished: its queries, streams, events and random state."""

from __future__ import annotations

import collections
import os
import time
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from rtkernels.compat._callers import called_by_program

_MEMORY = 8 << 30  # the figure that an extension's `cudaMemGetInfo` gives
_NO_EFFECT = (
    "init synchronize set_device set_stream empty_cache ipc_collect set_per_process_memory_fraction "
    "reset_peak_memory_stats reset_max_memory_allocated reset_max_memory_cached "
    "reset_accumulated_memory_stats set_sync_debug_mode"
)
_ZERO = (
    "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved "
    "memory_cached max_memory_cached utilization"
)


def _answer(value: Any) -> Any:
    return lambda *args, **kwargs: value


class _Block:
    """In place of `torch.cuda.device(...)` and the like."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.idx = 0

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *error: object) -> None:
        pass


class Event(torch.Event):
    """It reads the clock when recorded, so that `elapsed_time` is the CPU's time."""

    _seconds: float | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return super().__new__(cls, "cpu")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record(self, stream: Any = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: Any) -> float:
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        return 1000 * (end_event._seconds - self._seconds)

    query = _answer(True)
    wait = synchronize = _answer(None)


class Stream(_Block, torch.Stream):
    cuda_stream = priority = 0

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return torch.Stream.__new__(cls, device="cpu")

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record()
        return event

    query = _answer(True)
    wait_event = wait_stream = synchronize = _answer(None)


def _is_available() -> bool:
    return called_by_program()


def _device_count() -> int:
    """One for each rank that torchrun has started here."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if called_by_program() else 0


def _manual_seed(seed: int) -> None:
    if called_by_program():  # `torch.manual_seed` comes here too, and seeds the CPU itself
        torch.default_generator.manual_seed(int(seed))


def _set_rng_state(new_state: Tensor, device: Any = None) -> None:
    if new_state.shape == torch.get_rng_state().shape:  # a real GPU's, from a checkpoint, means nothing here
        torch.set_rng_state(new_state)


def pretend() -> None:
    properties = SimpleNamespace(
        name="CPU", major=8, minor=0, total_memory=_MEMORY, multi_processor_count=1, warp_size=32
    )
    stream = _answer(Stream())
    answers = {
        **{name: _answer(None) for name in _NO_EFFECT.split()},
        **{name: _answer(0) for name in _ZERO.split()},
        **dict.fromkeys(("device", "device_of", "stream", "StreamContext"), _Block),
        "is_available": _is_available,
        "device_count": _device_count,
        "is_bf16_supported": _answer(True),
        "is_current_stream_capturing": _answer(False),
        "get_device_name": _answer(properties.name),
        "get_device_capability": _answer((properties.major, properties.minor)),
        "get_device_properties": _answer(properties),
        "mem_get_info": _answer((_MEMORY, _MEMORY)),
        "memory_stats": lambda device=None: collections.defaultdict(int),
        "memory_summary": _answer("No GPU memory is in use: this program runs on the CPU."),
        "Event": Event,
        "Stream": Stream,
        "current_stream": stream,
        "default_stream": stream,
        "manual_seed": _manual_seed,
        "manual_seed_all": _manual_seed,
        "initial_seed": torch.initial_seed,
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "get_rng_state_all": lambda: [torch.get_rng_state()],
        "set_rng_state": _set_rng_state,
        "set_rng_state_all": lambda new_states: _set_rng_state(next(iter(new_states))),
    }
    vars(torch.cuda).update(answers)
    for module in (torch.cuda.memory, torch.cuda.random):  # the same functions, by their longer names
        vars(module).update({name: answers[name] for name in answers.keys() & set(module.__all__)})
    vars(torch.cuda.nvtx).update({name: _answer(0) for name in ("range_push", "range_pop", "mark")})
