"""`bench` and `tune`: verify each contender, then time those that are right and run on real hardware."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

import rtkernels
from rtkernels.lab._candidate import Candidate
from rtkernels.lab._check import examine
from rtkernels.lab._counts import count
from rtkernels.lab._display import progress
from rtkernels.lab._inputs import Given, built_in_name, launched_kernels, workloads_for
from rtkernels.lab._resources import Resources, has_nvrtc
from rtkernels.lab._results import Results, Row
from rtkernels.lab._variant import Variant
from rtkernels.runtime import route
from rtkernels.runtime.cuda.launch import CompileError, CudaKernel
from rtkernels.runtime.emulator import Counts
from rtkernels.tune.timing import Contest, hold
from rtkernels.verify.calls import Call
from rtkernels.verify.cases import Case
from rtkernels.verify.records import record_of


def _miniatures(calls: Sequence[Call]) -> list[Case]:
    """Small cases that run the same compiled kernels as these calls, which are all of one operator."""
    if not calls[0].function:
        return [Given(given=call) for call in calls]
    return record_of(calls[0].function).miniatures(calls)


class _Race:
    """The contenders on one workload. The first is the baseline."""

    def __init__(self, label: str, calls: list[Call], device: str, backward: bool) -> None:
        self.label, self.device, self.backward = label, device, backward
        self.calls, self.cases = [call.on(device) for call in calls], _miniatures(calls)
        self.rows: list[Row] = []
        self.remarks: list[str] = []
        self.sound: dict[str, Candidate] = {}

    def _emulated(self, candidate: Candidate) -> list[CudaKernel]:
        """Found by trying, since any function may hide a kernel."""
        launches = (launched_kernels(call, candidate.function(call), self.backward) for call in self.calls)
        return [kernel for kernels in launches for kernel in kernels] if self.device == "cpu" else []

    def _describe_kernels(self, row: Row, candidate: Candidate, kernels: list[CudaKernel]) -> None:
        def runner(call: Call) -> Callable[[], Any]:
            return candidate.narrowed(call).runner(self.backward, candidate.function(call))

        with rtkernels.backend("emulator"):  # the fast mode counts nothing
            row.emulated, counted = True, count(self.label, self.calls, runner)
        self.remarks += counted.remarks
        if counted.by_kernel:
            row.sectors, row.atomics, row.bank_conflicts = Counts.total(counted.by_kernel.values())
        if has_nvrtc():
            with suppress(CompileError):  # NVRTC may lack a header too
                reports = Resources(kernels, None, {}).values()
                row.registers = max(report.registers for report in reports)
                row.spill_bytes = max(report.spill_bytes for report in reports)

    def enter(self, name: str, candidate: Candidate | Exception, is_baseline: bool = False) -> None:
        self.rows.append(row := Row(self.label, name))
        if isinstance(candidate, Exception):
            row.problem = f"{type(candidate).__name__}: {candidate}"
            return
        if not is_baseline:
            cases = [case for case in self.cases if candidate.ours or case.topic != "empty inputs"]
            report = examine(candidate, cases, gradients=candidate.ours or self.backward)
            row.checked = report.checked
            if failure := report.failure:
                row.problem = f"{failure.kind}: {failure.message}"
                return
        if kernels := self._emulated(candidate):
            self._describe_kernels(row, candidate, kernels)
        else:
            self.sound[name] = candidate

    def _runner(self, candidate: Candidate) -> Callable[[], list[Any]]:
        runs = [call.runner(self.backward, candidate.function(call)) for call in self.calls]
        return lambda: [run() for run in runs]

    def finish(self, seconds: float) -> None:
        baseline, *others = self.rows
        if any(row.emulated for row in others) and not any(row.name in self.sound for row in others):
            # Beside CUDA kernels that cannot be timed, the baseline's time on the CPU would mislead.
            if candidate := self.sound.get(baseline.name):
                with rtkernels.backend("emulator"):
                    if kernels := self._emulated(candidate):
                        self._describe_kernels(baseline, candidate, kernels)
                    else:
                        self.rows.remove(baseline)
            return
        runs = {name: self._runner(candidate) for name, candidate in self.sound.items()}
        # Another filter is meant to differ from the built-in one, and has met its own reference.
        unlike = [name for name, c in self.sound.items() if c.scope and c.scope._filter and not c.reference]
        # Rounding puts a few samples on the other side of a pixel's centre, where the slope differs.
        halves = any(x.element_size() == 2 for call in self.calls for x in call.tensors())
        tolerance = 2e-2 if self.backward or halves else 1e-4
        rows = {row.name: row for row in self.rows}
        for timing in hold(Contest(runs, tolerance, tuple(unlike)), self.device, seconds) if runs else ():
            row = rows[timing.name]
            # A variant takes longer to launch than a small kernel runs, which would hide what the edit did.
            row.milliseconds = timing.gpu_milliseconds or timing.milliseconds
            row.speed_up = timing.ratio and 1 / (timing.gpu_ratio or timing.ratio)
            row.problem, row.peak_megabytes = timing.problem, timing.peak_megabytes


def _named(contenders: Sequence[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for contender in contenders:
        alone = not isinstance(contender, Mapping)
        for name, item in [(Candidate(contender).name, contender)] if alone else contender.items():
            numbered = (f"{name} ({n})" if n > 1 else str(name) for n in itertools.count(1))
            named[next(n for n in numbered if n not in (*named, "built-in", "reference"))] = item
    return named


def _device(device: Any) -> str:
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and not torch.cuda.is_available()):
        raise ValueError(f"device is {str(device)!r}; expected 'cpu', or a CUDA device that torch can see")
    return str(device) if device.type == "cuda" else "cpu"


def _compare(
    named: dict[str, Any], inputs: Any, reference: Any, backward: bool, device: Any, seconds: float
) -> Results:
    """A contender that could not be built is given as its exception."""
    device = _device(device)
    built = {name: item for name, item in named.items() if not isinstance(item, Exception)}
    if not built:
        raise next(iter(named.values()), TypeError("there is nothing to time"))
    each = [Candidate(item, reference) for item in built.values()]
    known = [candidate for candidate in each if candidate.operator]
    operator, records = "", []
    if known:  # the plain functions among them are taken to have the same signature
        operator = known[0].operator
        records = [record for record in known[0].records if all(record in other.records for other in known)]
        if not records:
            raise ValueError("the contenders are variants of different operators")
        inputs = next(iter(records[0].workloads)) if inputs is None else inputs
    elif reference is None or inputs is None:
        raise TypeError("a function that is not a built-in operator needs `reference` and `inputs`")
    candidates = named | {name: Candidate(item, reference, operator) for name, item in built.items()}
    workloads = workloads_for(inputs, records, operator)
    races: list[_Race] = []
    with route.choose("auto", ""), progress(None, "", len(workloads) * (len(named) + 1)) as bar:
        for label, calls in workloads.items():
            race = _Race(label, [each[0].narrowed(call) for call in calls], device, backward)
            if reference is None or built_in_name(reference):
                race.enter("built-in", Candidate(getattr(rtkernels, calls[0].function)), is_baseline=True)
            else:
                race.enter("reference", Candidate(reference, like=operator), is_baseline=True)
            for name, candidate in candidates.items():
                bar.set_description(f"{label}: {name}", refresh=False)
                race.enter(name, candidate)
                bar.update()
            bar.set_description(f"{label}: timing", refresh=False)
            race.finish(seconds)
            bar.update()
            races.append(race)
    rows, remarks = [row for race in races for row in race.rows], [x for race in races for x in race.remarks]
    return Results(rows, built, device, backward, [call for race in races for call in race.calls], remarks)


def bench(
    *contenders: Any,
    inputs: Any = None,
    reference: Callable[..., Any] | None = None,
    backward: bool = False,
    device: Any = None,
    seconds: float = 1.0,
) -> Results:
    """Times variants beside the built-in operator. One that computes a wrong result is rejected.

    CUDA source on a machine with no GPU is checked in the emulator and compiled, but not timed.

    Args:
        contenders: variants, samplers or functions with the operator's signature; or a dict of them by name.
        inputs: a standard workload's name, a tuple of arguments, captured calls, or a list of any of these.
        reference: the baseline and the judge, in place of the built-in operator.
        backward: time the forward and backward passes together.
        device: the default is the GPU, if there is one.
        seconds: the least time spent on timing each workload.
    """
    return _compare(_named(contenders), inputs, reference, backward, device, seconds)


def _built(variant: Any, chosen: dict[str, Any]) -> Any:
    macros = {key: value for key, value in chosen.items() if key.isupper()}
    launch = {key: value for key, value in chosen.items() if key not in macros}
    try:
        if isinstance(variant, Variant):
            return variant._changed(macros=macros, launch=launch)
        return variant(**chosen)
    except Exception as error:  # a combination that is not valid is a result too
        return error


def tune(
    variant: Variant | Callable[..., Any],
    space: Mapping[str, Iterable[Any]],
    *,
    inputs: Any = None,
    reference: Callable[..., Any] | None = None,
    backward: bool = False,
    device: Any = None,
    seconds: float = 1.0,
) -> Results:
    """`bench` over every combination of the values in `space`. The result's `best` is the fastest.

    Its `save()` makes later calls like these, on this GPU and in any process, use the best launch parameters.

    Args:
        variant: a `Variant`, whose launch parameters and macros `space` names; or a function that takes
            those names as keywords and builds a contender.
    """
    choices = {name: list(values) for name, values in space.items()}
    if not choices or not all(choices.values()):
        raise ValueError(f"space is {choices}; expected names, each with at least one value")
    if built_in_name(variant):
        variant = Variant(variant)
    named: dict[str, Any] = {}
    with progress(list(itertools.product(*choices.values())), "compiling") as combinations:
        for values in combinations:
            chosen = dict(zip(choices, values, strict=True))
            named[", ".join(f"{key}={value}" for key, value in chosen.items())] = _built(variant, chosen)
    return _compare(named, inputs, reference, backward, device, seconds)
