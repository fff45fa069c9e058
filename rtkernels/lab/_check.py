"""`check`: is a variant, a sampler or a function right?"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from rtkernels._measure.verify import Failure, Verifier
from rtkernels._measure.verify_backends import status
from rtkernels._measure.verify_cases import Attention, Case, RoIAlign
from rtkernels.lab._cpu_functions import bounds_checked
from rtkernels.lab._display import Table, Tabular, progress
from rtkernels.lab._function import Function, generic_positions
from rtkernels.lab._inputs import workloads_for
from rtkernels.lab._subject import Generated, Given, Subject
from rtkernels.lab._variant import Variant
from rtkernels.runtime import route

_status = cache(status)
_ODD_SIZES = (3, 31, 32, 33, 255, 256, 257, 1025)
# Many samples on few pixels, for long enough that the host's threads collide.
_CONTENTION: dict[str, Case] = {
    "attention": Attention(topic="contention", queries=8000, heads=1),
    "roi_align": RoIAlign(topic="contention", boxes=300, height=7, width=7),
}


class _Stage(NamedTuple):
    label: str
    backend: str
    subject: Subject
    races_only: bool = False  # the same code passed on one thread


@dataclass(repr=False)
class Report(Tabular):
    """True if every case passed. Else `failure` has the `kind`, `message` and `inputs` of the smallest."""

    name: str
    failure: Failure | None = None
    _outcomes: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by stage, then topic
    _remarks: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.failure is None

    def _table(self) -> Table:
        def cell(outcomes: list[str]) -> str:
            if "failed" in outcomes:
                return "FAILS"
            passed = outcomes.count("passed")
            return f"{passed} of {len(outcomes)} pass" if passed else "not run" if outcomes else ""

        topics = dict.fromkeys(topic for stage in self._outcomes.values() for topic in stage)
        rows = [
            [topic, *(cell(stage.get(topic, [])) for stage in self._outcomes.values())] for topic in topics
        ]
        footnote = "\n".join([*([str(self.failure)] if self.failure else []), *self._remarks])
        return Table(f"{self.name} {'passes' if self else 'FAILS'}", ["", *self._outcomes], rows, footnote)


def _stages(subject: Subject, remarks: list[str]) -> list[_Stage]:
    """The checked ways of running come first, so that a faulty kernel never reaches a GPU."""
    given, stages = subject.given, []
    is_variant = isinstance(given, Variant)
    has_cuda = given._changes_cuda or not given._cpu_passes if is_variant else subject.ours
    if is_variant and given._cpu_passes:
        checked = given._changed(
            forward=bounds_checked(given._forward), backward=bounds_checked(given._backward)
        )
        stages.append(_Stage("cpu, bounds checked", "cpu", Subject(checked, subject.reference)))
        stages.append(_Stage("cpu", "cpu", subject, bool(_is_parallel(given))))
    elif not isinstance(given, Function) and not (is_variant and given._changes_cuda):
        stages.append(_Stage("cpu", "cpu", subject))
    if has_cuda or isinstance(given, Function):
        emulator = _status("emulator")
        stages += [_Stage(name, name, subject) for name in ("emulator", "cuda") if _status(name).works]
        if not stages:
            raise RuntimeError(f"there is no GPU to run {subject.name} on, and {emulator.remark}")
        if not emulator.works:
            remarks.append(f"Overruns and races were not looked for: {emulator.remark}")
    return stages


def _is_parallel(variant: Variant) -> bool:
    functions = variant._forward, variant._backward
    return any(getattr(function, "targetoptions", {}).get("parallel") for function in functions)


def _run_case(stage: _Stage, case: Case, tolerance: float | None) -> Failure | None:
    call = case.call()
    verifier = Verifier(stage.backend, stage.subject.function(call), stage.subject.oracle(call), tolerance)
    failure = verifier.run(case)
    if failure and stage.races_only:
        return replace(failure, kind="race", message=f"{failure.message}, though it is right on one thread")
    return failure and verifier.shrink(failure)


def examine(
    subject: Subject, cases: Sequence[Case], tolerance: float | None = None, gradients: bool = True
) -> Report:
    """Stops at the first failure."""
    report = Report(subject.name)
    stages, plan = _stages(subject, report._remarks), []
    crowded = [_CONTENTION[family.name] for family in subject.families if family.name in _CONTENTION]
    for stage in stages:
        on_host = stage.backend == "cpu" and any(other.races_only for other in stages)
        for case in [*cases, *(crowded if on_host else [])]:
            suited = subject.suited(case, gradients)
            if suited and (not case.order or stage.backend == "emulator" or not subject.ours):
                outcomes = report._outcomes.setdefault(stage.label, {}).setdefault(case.topic, [])
                plan.append((stage, suited, outcomes, len(outcomes)))
                outcomes.append("not run")
    if not plan:
        raise ValueError(f"none of the cases suits both {subject.name} and its reference")
    with route.choose("auto", ""), progress(plan, f"checking {subject.name}") as steps:
        for stage, case, outcomes, slot in steps:
            try:
                report.failure = _run_case(stage, case, tolerance)
            except Exception as error:
                if case.topic != "empty inputs":
                    raise
                remark = f"The reference does not take empty inputs ({type(error).__name__})."
                report._remarks += [remark] * (remark not in report._remarks)
                continue
            outcomes[slot] = "failed" if report.failure else "passed"
            if report.failure:
                break
    return report


def _generated(subject: Subject, make: Callable[[int], Any]) -> list[Case]:
    first = Generated(make=make, size=1, function=subject.operator)
    cases: list[Case] = [first, replace(first, topic="empty inputs", size=0)]
    cases += [replace(first, topic="odd sizes", size=size) for size in _ODD_SIZES]
    cases.append(replace(first, topic="misaligned input", size=64, misaligned=True))
    cases.append(replace(first, topic="thread order", size=300, order=7))
    generic = (0,) if subject.operator else generic_positions(subject.given)
    for dtype in (torch.float16, torch.bfloat16) if generic else ():
        # A user's kernel may round more than once.
        tolerance = 4 * torch.finfo(dtype).eps
        cases.append(
            replace(first, topic="other dtypes", size=33, dtype=dtype, generic=generic, tolerance=tolerance)
        )
    return cases


def check(
    variant: Any,
    reference: Callable[..., Any] | None = None,
    inputs: Any = None,
    *,
    tolerance: float | None = None,
) -> Report:
    """Compares results and gradients with the reference on many small cases, and watches memory.

    Args:
        variant: a `Variant`, a `Sampler` or one of its methods, or any function, such as a kernel's.
        reference: a function of the same arguments in plain PyTorch; it is given float64. The default
            is the operator's own.
        inputs: in place of the standard cases: a function from a size to a tuple of arguments, such
            a tuple, or captured calls. A function that is not a built-in operator needs them.
        tolerance: the error allowed, as a share of the largest result.

    Returns:
        A report, which is true if all is well. A faulty kernel is a failure in it, not an exception.
    """
    subject = Subject(variant, reference)
    if not subject.families and (reference is None or inputs is None):
        raise TypeError(f"{subject.name} is not a built-in operator, so check needs `reference` and `inputs`")
    cases: list[Case]
    if inputs is None:
        cases = [case for family in subject.families for case in family.cases]
    elif callable(inputs):
        cases = _generated(subject, inputs)
    else:
        workloads = workloads_for(inputs, subject.families, subject.operator)
        cases = [Given(topic=label, given=call) for label, calls in workloads.items() for call in calls]
    return examine(subject, cases, tolerance)
