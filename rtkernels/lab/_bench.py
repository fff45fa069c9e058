"""`bench` and `tune`: verify each contender, then time those that are right and run on real hardware."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

import rtkernels
from rtkernels._measure import verify_cases
from rtkernels._measure.timing import Contest, hold
from rtkernels._measure.verify_cases import Case
from rtkernels._measure.workloads import Call
from rtkernels.lab._check import examine
from rtkernels.lab._display import progress
from rtkernels.lab._function import differentiable_positions
from rtkernels.lab._inputs import launched_kernels, runner, workloads_for
from rtkernels.lab._operators import FAMILY_OF, built_in_name
from rtkernels.lab._resources import Resources, has_nvrtc
from rtkernels.lab._results import Results, Row
from rtkernels.lab._subject import Given, Subject
from rtkernels.lab._variant import Variant
from rtkernels.runtime import route
from rtkernels.runtime.launch import Kernel


def _miniatures(calls: Sequence[Call]) -> list[Case]:
    """Small cases that run the same compiled kernels as these calls."""
    cases: list[Case] = []
    for call in calls:
        cases += verify_cases.like(call) if call.function else [Given(given=call)]
    return list({id(case) if isinstance(case, Given) else case: case for case in cases}.values())


def _all_of(runs: Sequence[Callable[[], Any]]) -> list[Any]:
    return [run() for run in runs]


class _Race:
    """The contenders on one workload. The first is the baseline."""

    def __init__(self, label: str, calls: list[Call], device: str, backward: bool) -> None:
        self.label, self.device, self.backward = label, device, backward
        self.calls, self.cases = [call.on(device) for call in calls], _miniatures(calls)
        self.rows: list[Row] = []
        self.sound: dict[str, Subject] = {}

    def _emulated(self, subject: Subject) -> list[Kernel]:
        """Found by trying, since any function may hide a kernel."""
        launches = (launched_kernels(call, subject.function(call), self.backward) for call in self.calls)
        return [kernel for kernels in launches for kernel in kernels] if self.device == "cpu" else []

    def _describe_kernels(self, row: Row, kernels: list[Kernel]) -> None:
        row.emulated = True
        if has_nvrtc():
            reports = Resources(kernels, None, {}).values()
            row.registers = max(report.registers for report in reports)
            row.spill_bytes = max(report.spill_bytes for report in reports)

    def enter(self, name: str, subject: Subject | Exception, is_baseline: bool = False) -> None:
        self.rows.append(row := Row(self.label, name))
        if isinstance(subject, Exception):
            row.problem = f"{type(subject).__name__}: {subject}"
            return
        if not is_baseline:
            cases = [case for case in self.cases if subject.ours or case.topic != "empty inputs"]
            if failure := examine(subject, cases, gradients=subject.ours or self.backward).failure:
                row.problem = f"{failure.kind}: {failure.message}"
                return
        if kernels := self._emulated(subject):
            self._describe_kernels(row, kernels)
        else:
            self.sound[name] = subject

    def finish(self, seconds: float) -> None:
        baseline, *others = self.rows
        if any(row.emulated for row in others) and not any(row.name in self.sound for row in others):
            # Beside CUDA kernels that cannot be timed, the baseline's time on the CPU would mislead.
            if subject := self.sound.get(baseline.name):
                with rtkernels.backend("emulator"):
                    kernels = self._emulated(subject)
                if kernels:
                    self._describe_kernels(baseline, kernels)
                else:
                    self.rows.remove(baseline)
            return
        runs = {
            name: partial(
                _all_of, [runner(call, subject.function(call), self.backward) for call in self.calls]
            )
            for name, subject in self.sound.items()
        }
        # Another filter is meant to differ from the built-in one, and has met its own reference.
        unlike = [name for name, s in self.sound.items() if s.scope and s.scope._filter and not s.reference]
        # Rounding puts a few samples on the other side of a pixel's centre, where the slope differs.
        halves = any(x.element_size() == 2 for call in self.calls for x in call.args if torch.is_tensor(x))
        tolerance = 2e-2 if self.backward or halves else 1e-4
        rows = {row.name: row for row in self.rows}
        for timing in hold(Contest(runs, tolerance, tuple(unlike)), self.device, seconds) if runs else ():
            row = rows[timing.name]
            # A variant takes longer to launch than a small kernel runs, which would hide what the edit did.
            row.milliseconds, ratio = (
                timing.gpu_milliseconds or timing.milliseconds,
                timing.gpu_ratio or timing.ratio,
            )
            row.speed_up, row.problem, row.peak_megabytes = (
                ratio and 1 / ratio,
                timing.problem,
                timing.peak_megabytes,
            )


def _named(contenders: Sequence[Any]) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for contender in contenders:
        items = (
            contender.items() if isinstance(contender, Mapping) else [(Subject(contender).name, contender)]
        )
        for name, item in items:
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
    known = [subject for subject in (Subject(item, reference) for item in built.values()) if subject.operator]
    operator = known[0].operator if known else ""
    if not built:
        raise next(iter(named.values()), TypeError("there is nothing to time"))
    if not known and (reference is None or inputs is None):
        raise TypeError("a function that is not a built-in operator needs `reference` and `inputs`")
    families = [family for family in FAMILY_OF.values() if known and all(family in s.families for s in known)]
    if known and not families:
        raise ValueError("the contenders are variants of different operators")
    subjects = {
        name: Subject(built[name], reference, operator) if name in built else named[name] for name in named
    }
    workloads = workloads_for(families[0].workload if inputs is None else inputs, families, operator)
    rows: list[Row] = []
    with route.choose("auto", ""), progress(None, "", len(workloads) * (len(named) + 1)) as bar:
        for label, calls in workloads.items():
            first = next(iter(built.values()))
            calls = [
                Call(c.function, c.args, c.kwargs, differentiable_positions(first, c.differentiable))
                for c in calls
            ]
            race = _Race(label, calls, device, backward)
            if reference is None or built_in_name(reference):
                race.enter("built-in", Subject(getattr(rtkernels, calls[0].function)), is_baseline=True)
            else:
                race.enter("reference", Subject(reference, like=operator), is_baseline=True)
            for name, subject in subjects.items():
                bar.set_description(f"{label}: {name}", refresh=False)
                race.enter(name, subject)
                bar.update()
            bar.set_description(f"{label}: timing", refresh=False)
            race.finish(seconds)
            bar.update()
            rows += race.rows
    return Results(rows, built, device, backward)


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
        return (
            variant._changed(macros=macros, launch=launch)
            if isinstance(variant, Variant)
            else variant(**chosen)
        )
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
    combinations = [
        dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())
    ]
    with progress(combinations, "compiling") as steps:
        for chosen in steps:
            named[", ".join(f"{key}={value}" for key, value in chosen.items())] = _built(variant, chosen)
    return _compare(named, inputs, reference, backward, device, seconds)
