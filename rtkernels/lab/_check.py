"""`check`: is a variant, a sampler or a function right?"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

import torch

from rtkernels.lab._candidate import Candidate
from rtkernels.lab._coverage import Coverage, Line
from rtkernels.lab._display import Table, Tabular, progress
from rtkernels.lab._function import Function
from rtkernels.lab._inputs import Generated, Given, workloads_for
from rtkernels.lab._variant import Variant
from rtkernels.runtime import route
from rtkernels.verify.backends import status
from rtkernels.verify.cases import Case
from rtkernels.verify.verifier import NOT_EMULATED, Failure, SelfVerifier, Verifier

_status = cache(status)
_ODD_SIZES = (3, 31, 32, 33, 255, 256, 257, 1025)
_MOST_LINES_SHOWN = 10


class _Stage(NamedTuple):
    label: str
    backend: str
    candidate: Candidate
    races_only: bool = False  # the same code passed on one thread


@dataclass(repr=False)
class Report(Tabular):
    """True only if the user's code ran and passed.

    If a case failed, `failure` has the `kind`, `message` and `inputs` of the smallest. `checked` is false if
    none failed, but some of the code never ran: no case reaches it, or it needs a GPU and there is none.
    `lines_not_run` has the `file`, `number` and `text` of the user's CUDA lines that no case reached.
    """

    name: str
    failure: Failure | None = None
    checked: bool = True
    lines_not_run: list[Line] = field(default_factory=list)
    _outcomes: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by stage, then topic
    _remarks: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.failure is None and self.checked

    def _table(self) -> Table:
        def cell(outcomes: list[str]) -> str:
            if "failed" in outcomes:
                return "FAILS"
            if "not checked" in outcomes:
                return "not checked"
            passed = outcomes.count("passed")
            return f"{passed} of {len(outcomes)} pass" if passed else "not run" if outcomes else ""

        topics = dict.fromkeys(topic for stage in self._outcomes.values() for topic in stage)
        rows = [
            [topic, *(cell(stage.get(topic, [])) for stage in self._outcomes.values())] for topic in topics
        ]
        footnote = "\n".join([*([str(self.failure)] if self.failure else []), *self._remarks])
        verdict = "FAILS" if self.failure else "passes" if self.checked else "is not checked"
        return Table(f"{self.name} {verdict}", ["", *self._outcomes], rows, footnote)


def _bounds_checked(function: Any) -> Any:
    """A Numba function again, on one thread and raising IndexError where it would overrun."""
    import numba

    if not isinstance(function, numba.core.dispatcher.Dispatcher):
        return function
    options = {key: value for key, value in function.targetoptions.items() if key != "nopython"}
    return numba.njit(**options | {"parallel": False, "boundscheck": True})(function.py_func)


def _stages(candidate: Candidate, remarks: list[str], coverage: Coverage) -> list[_Stage]:
    """The checked ways of running come first, so that a faulty kernel never reaches a GPU."""
    given, stages = candidate.given, []
    is_variant = isinstance(given, Variant)
    has_cuda = given._changes_cuda or not given._cpu_passes if is_variant else candidate.ours
    is_cuda_only = isinstance(given, Function) or candidate.is_host_function
    if is_variant:
        coverage.expect(given._changes)
    if is_variant and given._cpu_passes:
        checked = given._changed(
            forward=coverage.expect_call("forward", _bounds_checked(given._forward)),
            backward=coverage.expect_call("backward", _bounds_checked(given._backward)),
        )
        parallel = any(
            getattr(f, "targetoptions", {}).get("parallel") for f in (given._forward, given._backward)
        )
        stages.append(_Stage("cpu, bounds checked", "cpu", Candidate(checked, candidate.reference)))
        stages.append(_Stage("cpu", "cpu", candidate, parallel))
    elif not is_cuda_only and not (is_variant and given._changes_cuda):
        stages.append(_Stage("cpu", "cpu", candidate))
    if has_cuda or is_cuda_only:
        emulator = _status("emulator")
        stages += [_Stage(name, name, candidate) for name in ("emulator", "cuda") if _status(name).works]
        if not stages:
            raise RuntimeError(f"there is no GPU to run {candidate.name} on, and {emulator.remark}")
        if not emulator.works:
            remarks.append(f"Overruns and races were not looked for: {emulator.remark}")
    return stages


def _run_case(stage: _Stage, case: Case, tolerance: float | None, coverage: Coverage) -> Failure | None:
    call = case.call()
    answers: dict[Case, list[torch.Tensor]] = {}
    function, oracle = stage.candidate.function(call), stage.candidate.oracle(call)
    kind = Verifier if stage.candidate.has_reference else SelfVerifier
    verifier = kind(stage.backend, function, oracle, tolerance, answers=answers, always_checked=True)
    failure = verifier.run(case)
    if failure and stage.races_only:
        return replace(failure, kind="race", message=f"{failure.message}, though it is right on one thread")
    if failure:
        return replace(verifier, answers=None).shrink(failure)
    coverage.has_results |= any(x.numel() for x in answers[case][:1])
    return None


def examine(
    candidate: Candidate, cases: Sequence[Case], tolerance: float | None = None, gradients: bool = True
) -> Report:
    """Stops at the first failure."""
    report, coverage = Report(candidate.name), Coverage()
    stages, plan = _stages(candidate, report._remarks, coverage), []
    crowded = [case for record in candidate.records for case in record.kernels.contention]
    for stage in stages:
        on_host = stage.backend == "cpu" and any(other.races_only for other in stages)
        for case in [*cases, *(crowded if on_host else [])]:
            suited = candidate.suited(case, gradients)
            if suited and (not case.order or stage.backend == "emulator" or not candidate.ours):
                outcomes = report._outcomes.setdefault(stage.label, {}).setdefault(case.topic, [])
                plan.append((stage, suited, outcomes, len(outcomes)))
                outcomes.append("not run")
    if not plan:
        raise ValueError(f"none of the cases suits both {candidate.name} and its reference")
    emulated = True
    with (
        route.choose("auto", ""),
        coverage.watching_launches(),
        progress(plan, f"checking {candidate.name}") as steps,
    ):
        for stage, case, outcomes, slot in steps:
            if stage.backend == "emulator" and not emulated:
                outcomes[slot] = "not checked"
                continue
            try:
                report.failure = _run_case(stage, case, tolerance, coverage)
            except Exception as error:
                if case.topic != "empty inputs":
                    raise
                remark = f"The reference does not take empty inputs ({type(error).__name__})."
                report._remarks += [remark] * (remark not in report._remarks)
                continue
            if report.failure and report.failure.kind == NOT_EMULATED:
                report._remarks.append(f"Not checked in the emulator: {report.failure.message}")
                report.failure, emulated, outcomes[slot] = None, False, "not checked"
                report.checked = any(other.backend == "cuda" for other in stages)
                continue
            outcomes[slot] = "failed" if report.failure else "passed"
            if report.failure:
                break
    if report and (missed := coverage.missed()):
        report.checked = False
        report._remarks.append(
            f"No case ran {', '.join(missed)}. Give inputs that need it or, for a kernel that is off by "
            "default, turn on its switch in `launch`."
        )
    elif report and not coverage.has_results:
        report.checked = False
        report._remarks.append("Every result was empty, so nothing was compared.")
    if report.failure is None and emulated and (lines := coverage.lines_not_run()):
        report.lines_not_run = lines
        report._remarks += ["No case ran these lines:", *map(str, lines[:_MOST_LINES_SHOWN])]
        if len(lines) > _MOST_LINES_SHOWN:
            report._remarks.append(f"and {len(lines) - _MOST_LINES_SHOWN} more, in lines_not_run")
    if not candidate.has_reference:
        report._remarks.append("There is no reference, so the values themselves were not checked.")
    return report


def _generated(candidate: Candidate, make: Callable[[int], Any]) -> list[Case]:
    first = Generated(make=make, size=1, function=candidate.operator)
    cases: list[Case] = [first, replace(first, topic="empty inputs", size=0)]
    cases += [replace(first, topic="odd sizes", size=size) for size in _ODD_SIZES]
    cases.append(replace(first, topic="misaligned input", size=64, misaligned=True))
    cases.append(replace(first, topic="thread order", size=300, order=7))
    generic = (0,) if candidate.operator else getattr(candidate.given, "_generic_positions", ())
    for dtype in (torch.float16, torch.bfloat16) if generic else ():
        if isinstance(candidate.given, Function) and not candidate.given._is_written_for(dtype):
            continue
        half = replace(first, topic="other dtypes", size=33, dtype=dtype, generic=generic)
        cases.append(replace(half, tolerance=4 * torch.finfo(dtype).eps))  # it may round more than once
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
            is the operator's own. Without any, values are not checked, and gradients are compared with
            finite differences.
        inputs: in place of the standard cases: a function from a size to a tuple of arguments, such
            a tuple, or captured calls. A function that is not a built-in operator needs them.
        tolerance: the error allowed, as a share of the largest result.

    Returns:
        A report, which is true only if the code ran and passed. A faulty kernel is a failure in it, not an
        exception.
    """
    candidate = Candidate(variant, reference)
    if not candidate.records and inputs is None:
        raise TypeError(f"{candidate.name} is not a built-in operator, so check needs `inputs`")
    cases: list[Case]
    if inputs is None:
        cases = [case for record in candidate.records for case in record.cases]
    elif callable(inputs):
        cases = _generated(candidate, inputs)
    else:
        workloads = workloads_for(inputs, candidate.records, candidate.operator)
        cases = [Given(topic=label, given=call) for label, calls in workloads.items() for call in calls]
    return examine(candidate, cases, tolerance)
