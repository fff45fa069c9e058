"""The operator runs behind a public call. Each has a key in the tuning file, and can be repeated alone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from rtkernels.ops import tuning_file
from rtkernels.ops.declaration import Operator, Settings
from rtkernels.runtime import route
from rtkernels.runtime.arrays import Array, Shape
from rtkernels.runtime.cuda.launch import CudaKernel
from rtkernels.runtime.host import Host
from rtkernels.torch import replay
from rtkernels.torch.bridge import TorchHost, tensor_of, view
from rtkernels.verify.calls import Call
from rtkernels.verify.torch_modes import deterministic_mode

Launch = Mapping[str, int]  # overrides of the launch table


@cache
def _registered(items: tuple[tuple[str, int], ...]) -> str:
    return route.register(route.Overrides(tuning=dict(items)))


def key_for(launch: Launch) -> str:
    """Of a variant with exactly these values, whatever tuning is saved."""
    return _registered(tuple(sorted(launch.items())))


class Plan(NamedTuple):
    kernels: list[CudaKernel]
    identity: tuple[Any, ...]  # equal for plans that launch the same code in the same way


class _Planner(TorchHost):
    """Lists the launches, and neither compiles nor runs them."""

    def __init__(self, device: str, route: str) -> None:
        super().__init__(device, route)
        self.kernels: list[CudaKernel] = []
        self.launches: list[Any] = []

    def start_kernel(
        self, kernel: CudaKernel, grid: Shape, block: Shape, shared_bytes: int, elements: list[Any]
    ) -> None:
        numbers = [x.shape if isinstance(x, Array) else repr(x) for x in elements]
        self.kernels.append(kernel)
        self.launches.append((kernel.text, grid, block, shared_bytes, *numbers))

    def multiply(self, out: Array, left: Array, right: Array, accumulate: bool = False) -> None:
        pass


@dataclass(eq=False)
class Site:
    operator: Operator
    settings: Settings
    tensors: list[Tensor]
    backend: str  # as a route names it
    card: str
    specialisation: str
    deterministic: bool
    in_backward: bool

    @property
    def key(self) -> tuning_file.Key:
        return self.operator.name, self.specialisation

    def run(self, launch: Launch) -> list[Tensor]:
        """In the deterministic mode that is in force."""
        return replay.run(self.operator, f"{self.backend}+{key_for(launch)}", self.settings, self.tensors)

    def plan(self, launch: Launch) -> Plan:
        arrays = [*map(view, self.tensors)]
        with deterministic_mode(self.deterministic):
            host = _Planner(arrays[0].device, f"{self.backend}+{key_for(launch)}")
            self.operator.run(host, self.operator.join(self.settings, arrays))
        return Plan(host.kernels, tuple(host.launches))

    def entry(self, launch: Launch, speed_up: float) -> tuning_file.Entry:
        """With only those values of `launch` that make a difference here."""
        needed, plan = dict(launch), self.plan(launch)
        for name in launch:
            without = {other: value for other, value in needed.items() if other != name}
            if self.plan(without).identity == plan.identity:
                needed = without
        files = [kernel.file for kernel in (*self.plan({}).kernels, *plan.kernels)]
        return tuning_file.Entry(self.card, *self.key, tuning_file.digests(files), needed, round(speed_up, 3))


def sites_of(call: Call, backward: bool, deterministic: bool) -> list[Site]:
    """One for each key. The call runs on its GPU, or from the CPU in the emulator."""
    found: dict[tuning_file.Key, Site] = {}
    backend = "auto" if call.tensors()[0].is_cuda else "emulator"

    def observe(host: Host, operator: Operator, arguments: tuple[Any, ...]) -> None:
        settings, arrays = operator.split(arguments)
        tensors = [tensor_of(array).detach() for array in arrays]
        names = tuning_file.card_of(host), operator.specialisation(host, arguments)
        site = Site(operator, settings, tensors, backend, *names, deterministic, in_backward)
        found.setdefault(site.key, site)

    # A registered variant is there for good, so it must not keep the tensors.
    observers = [observe]
    variant = route.Overrides(observer=lambda *told: observers[0](*told))
    try:
        with deterministic_mode(deterministic), route.choose(backend, route.register(variant)):
            for in_backward in (False, True) if backward else (False,):
                call.runner(in_backward)()
    finally:
        observers.clear()
    return list(found.values())
