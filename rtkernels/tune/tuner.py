"""Finds the fastest launch parameters for each operator run behind a workload, and saves them.

A candidate that launches what another already did is dropped unseen, so nothing here knows which parameter
belongs to which kernel. The others are compiled, verified on small cases, compared with the defaults on the
whole workload, and only then timed.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import partial
from typing import Any

import torch

from rtkernels.ops import tuning_file
from rtkernels.ops.declaration import operator_names
from rtkernels.ops.tuning import choices, defaults, is_switch
from rtkernels.runtime import emulator, route
from rtkernels.runtime.cuda import gpu
from rtkernels.runtime.cuda.launch import CudaKernel
from rtkernels.runtime.host import default_threads
from rtkernels.tune.sites import Launch, Site, key_for, sites_of
from rtkernels.tune.timing import Contest, hold
from rtkernels.verify.calls import Call
from rtkernels.verify.cases import Case
from rtkernels.verify.record import Record
from rtkernels.verify.torch_modes import deterministic_mode
from rtkernels.verify.verifier import Verifier

_NOISE = 1.03  # a smaller gain is not believed
_CLOSE_BEHIND = 0.8  # a kernel with this share of the best one's speed may yet win with other parameters
_DEFAULTS = "defaults"


def described(launch: Launch) -> str:
    parts = [name if value is True else f"{name}={value}" for name, value in sorted(launch.items())]
    return ", ".join(parts) or _DEFAULTS


def parameters_of(record: Record) -> list[str]:
    return [name for name in defaults() if name.startswith(record.kernels.launch_prefixes)]


def candidate_kernels(record: Record) -> list[Launch]:
    """Each switch alone, then all of them."""
    switches = [*filter(is_switch, parameters_of(record))]
    return [*({name: True} for name in switches), dict.fromkeys(switches, True)] if switches else []


@dataclass
class Standing:
    """What is known of one key of the tuning file."""

    workload: str
    milliseconds: float = math.nan  # with the defaults
    speed_ups: dict[str, float] = field(default_factory=dict)  # by description, as last measured
    launches: dict[str, Launch] = field(default_factory=dict)  # those that were found right
    rejected: dict[str, str] = field(default_factory=dict)  # and why
    winner: Launch = field(default_factory=dict)
    speed_up: float = 1.0


class Stage(Enum):
    """In the order of their likely gain."""

    KERNELS = "kernels"
    PARAMETERS = "parameters"
    DETERMINISTIC = "parameters in deterministic mode"


class OutOfTime(Exception):
    pass


def _narrowed(wanted: Sequence[Any], call: Call) -> Call:
    return replace(call, differentiable=tuple(key for key in call.differentiable if key in wanted))


class _Search:
    """One visit to one site."""

    def __init__(
        self, tuner: Tuner, site: Site, standing: Standing, cases: Sequence[Case], call: Call
    ) -> None:
        self.tuner, self.site, self.standing = tuner, site, standing
        # Gradients that the site has no part in would only cost compilations.
        adapt = partial(_narrowed, call.differentiable if site.in_backward else ())
        self.cases = [
            replace(case, deterministic=site.deterministic, adapt=case.adapt or adapt) for case in cases
        ]
        self.verifier = Verifier(tuner.backend, answers={})
        coarsest = max(torch.finfo(x.dtype).eps for x in site.tensors if x.is_floating_point())
        self.tolerance = max(1e-3, 2 * coarsest)

    def _reject(self, name: str, why: str) -> None:
        if name == _DEFAULTS:
            raise RuntimeError(f"the default kernels fail: {why}")
        self.standing.rejected[name] = why
        self.standing.launches.pop(name, None)
        self.standing.speed_ups.pop(name, None)
        self.tuner.on_rejection(self.site, name, why)

    def _distinct(self, launches: Iterable[Launch]) -> dict[str, tuple[Launch, list[CudaKernel]]]:
        found, seen = {}, set()
        for launch in ({}, *launches):
            if (name := described(launch)) in self.standing.rejected:
                continue
            try:
                plan = self.site.plan(launch)
            except ValueError:  # the operator refuses this value
                continue
            if plan.identity not in seen:
                seen.add(plan.identity)
                found[name] = launch, plan.kernels
        return found

    def _verify(self, name: str, launch: Launch) -> None:
        with route.choose(variant=key_for(launch)):
            failure = next(filter(None, map(self.verifier.run, self.cases)), None)
        if failure:
            self._reject(name, f"{failure.kind}: {failure.message}")
        else:
            self.standing.launches[name] = launch

    def race(self, launches: Iterable[Launch]) -> dict[str, float]:
        """The speed-up over the defaults, of those that are distinct and right."""
        standing, distinct = self.standing, self._distinct(launches)
        if len(distinct) < 2:
            return {_DEFAULTS: 1.0}
        new = [name for name in distinct if name not in standing.launches]
        self.tuner.compile([kernel for name in new for kernel in distinct[name][1]])
        for name in new:
            self.tuner.expect_time()
            self._verify(name, distinct[name][0])
        runs = {
            name: partial(self.site.run, standing.launches[name])
            for name in distinct
            if name in standing.launches
        }
        found = {}
        with deterministic_mode(self.site.deterministic):
            timings = hold(Contest(runs, self.tolerance), self.tuner.device, 0)
        for timing in timings:
            if timing.ratio is None:
                self._reject(timing.name, timing.problem)
            else:
                found[timing.name] = 1 / (timing.gpu_ratio or timing.ratio)
        standing.milliseconds = timings[0].gpu_milliseconds or timings[0].milliseconds or math.nan
        standing.speed_ups |= found
        return found

    def improved(self, start: Launch, names: Sequence[str]) -> list[Launch]:
        """Changes one parameter at a time. Gives the best such change, and all that helped, together."""
        changes = {
            name: [
                {**start, name: value}
                for value in choices(name)
                if value != start.get(name, defaults()[name])
            ]
            for name in names
        }
        found = self.race([start, *(launch for each in changes.values() for launch in each)])

        def speed(launch: Launch) -> float:
            return found.get(described(launch), 0)

        best = {name: max(each, key=speed) for name, each in changes.items() if each}
        helped = {name: launch for name, launch in best.items() if speed(launch) > _NOISE * speed(start)}
        together = {**start, **{name: launch[name] for name, launch in helped.items()}}
        return [max(helped.values(), key=speed, default=start), together]

    def settle(self, finalists: Sequence[Launch]) -> None:
        """They are timed afresh, since the best of many timings is partly luck."""
        found = self.race([self.standing.winner, *finalists])
        name = max(found, key=found.__getitem__)
        wins = found[name] > _NOISE
        self.standing.winner = self.standing.launches[name] if wins else {}
        self.standing.speed_up = found[name] if wins else 1.0


@dataclass
class Tuner:
    """`backend` is "cuda", or "emulator" for tests, which then supply the times."""

    backend: str
    device: str
    deadline: float  # as `time.monotonic` counts
    on_rejection: Callable[[Site, str, str], None]
    standings: dict[tuning_file.Key, Standing] = field(default_factory=dict)

    def expect_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime

    def compile(self, kernels: Iterable[CudaKernel]) -> None:
        """On all cores. An error shows again when the kernel is verified."""

        def load(kernel: CudaKernel) -> None:
            if time.monotonic() <= self.deadline:
                with suppress(RuntimeError):
                    torch.cuda.set_device(self.device)  # a new thread would otherwise open GPU 0
                    gpu.load(kernel, self.device)

        if self.backend == "cuda":
            with ThreadPoolExecutor(default_threads()) as pool:
                list(pool.map(load, {kernel.text: kernel for kernel in kernels}.values()))

    def prepare(self, workloads: Iterable[tuple[Record, Call]]) -> None:
        """Compiles their default and candidate kernels all at once. The emulator launches the same text."""
        with emulator.dry_run() as launches, suppress(RuntimeError):  # it shows again in the workload's turn
            for record, call in workloads:
                small = record.miniatures([call])[0].call()
                for launch, mode in itertools.product([{}, *candidate_kernels(record)], (False, True)):
                    with deterministic_mode(mode), route.choose("emulator", key_for(launch)):
                        small.runner(True)()
        self.compile(kernel for kernel, _ in launches)

    def _saved(self, site: Site) -> Launch:
        entries, _ = tuning_file.read(site.card, operator_names())
        return next((x.launch for x in entries if (x.operator, x.specialisation) == site.key), {})

    def _visit(self, search: _Search, record: Record, stage: Stage) -> None:
        standing = search.standing
        if stage is Stage.KERNELS:
            search.settle(candidate_kernels(record))
            return
        speeds = {_DEFAULTS: 1.0} | standing.speed_ups
        close = [name for name in speeds if speeds[name] >= _CLOSE_BEHIND * max(speeds.values())]
        starts = [standing.launches.get(name, {}) for name in sorted(close, key=lambda name: -speeds[name])]
        numbers = [name for name in parameters_of(record) if not is_switch(name)]
        search.settle([launch for start in starts for launch in search.improved(start, numbers)])

    def tune(self, workload: str, record: Record, call: Call, stage: Stage) -> None:
        """Each site is saved as it is done. A key that another workload has taken is left to that one."""
        self.expect_time()
        cases, call = record.miniatures([call]), call.on(self.device)
        usual = sites_of(call, True, False)
        # Most runs are the same in deterministic mode, and share the usual one's result.
        by_plan = {(site.operator, site.plan({}).identity): site for site in usual}
        twins: dict[Site, Site] = {}
        others = []
        for site in sites_of(call, True, True):
            if same := by_plan.get((site.operator, site.plan({}).identity)):
                twins[same] = site
            else:
                others.append(site)
        sites = {Stage.KERNELS: usual + others, Stage.PARAMETERS: usual, Stage.DETERMINISTIC: others}
        for site in sites[stage]:
            standing = self.standings.setdefault(site.key, Standing(workload, winner=self._saved(site)))
            if standing.workload != workload:
                continue
            self._visit(_Search(self, site, standing, cases, call), record, stage)
            winner, served = standing.winner, [site]
            if (twin := twins.get(site)) and twin.plan(winner).identity == site.plan(winner).identity:
                served.append(twin)
            tuning_file.save(
                site.card, [x.entry(winner, standing.speed_up) for x in served], operator_names()
            )
