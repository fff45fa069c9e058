"""Runs an operator on a case, compares it with the reference in float64, and shrinks a case that fails."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import rtkernels
from rtkernels._measure.verify_cases import Case
from rtkernels._measure.workloads import Call
from rtkernels.runtime import emulator
from rtkernels.torch import memory

# What sums may be off by, relative to the largest result. Rounding to the result's dtype comes on top.
_FLOAT32_TOLERANCE, _FLOAT64_TOLERANCE = 1e-4, 1e-9
_MOST_SHRINKING_TRIALS = 60
_FAULTS = {
    "out-of-bounds": "overrun",
    "misaligned": "misaligned access",
    "race on": "race",
    "missing barrier": "race",
    "deadlock": "deadlock",
    "endless loop": "endless loop",
}
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass
class Failure:
    kind: str
    message: str
    backend: str
    case: Case = field(repr=False)

    @property
    def inputs(self) -> Call:
        """The failing arguments, as `.args` and `.kwargs`."""
        return _placed(self.case.call(), self.case, "cuda" if self.backend == "cuda" else "cpu")

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}\nsmallest failing case: {self.case}"


@contextmanager
def _poisoned_memory() -> Iterator[None]:
    """New arrays start with every bit set: a NaN that no arithmetic makes, so it shows what is unwritten."""
    allocate = memory.allocate

    def poisoned(*arguments: Any) -> Any:
        tensor: Any = allocate(*arguments)
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    memory.allocate = poisoned  # type: ignore[assignment]
    try:
        yield
    finally:
        memory.allocate = allocate


@contextmanager
def _conditions(case: Case, backend: str) -> Iterator[None]:
    # The public setter imports Inductor, which takes seconds.
    outer = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    torch._C._set_deterministic_algorithms(case.deterministic, warn_only=outer[1])
    try:
        with (
            rtkernels.backend("emulator" if backend == "emulator" else "auto"),
            emulator.settings(architecture=case.architecture, order=case.order),
            _poisoned_memory(),
        ):
            yield
    finally:
        torch._C._set_deterministic_algorithms(outer[0], warn_only=outer[1])


def _shifted(tensor: Tensor) -> Tensor:
    memory = tensor.new_empty(tensor.numel() + 1)
    return memory.as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def _placed(call: Call, case: Case, device: str) -> Call:
    call = call.on(device)
    return call.map(_shifted, (0,)) if case.misaligned else call


def _results(call: Call, function: Callable[..., Any] | None) -> list[Tensor]:
    """The outputs, then the gradients of the differentiable arguments."""
    call = call.map(lambda x: x.detach().requires_grad_(), call.differentiable)
    with torch.enable_grad():
        output = call.run(function)
    outputs = [torch.as_tensor(x) for x in (output if isinstance(output, (list, tuple)) else [output])]
    leaves, ends = call.leaves(), [x for x in outputs if x.requires_grad]
    gradients: Iterable[Tensor] = map(torch.zeros_like, leaves)
    if leaves and ends:
        random = torch.Generator().manual_seed(1)
        # Multiples of 1/16 are the same number in every dtype.
        incoming = [(torch.randint(-15, 17, x.shape, generator=random) - 0.5).to(x) / 8 for x in ends]
        gradients = torch.autograd.grad(ends, leaves, incoming, materialize_grads=True)
    return [x.detach().cpu() for x in (*outputs, *gradients)]


def _expected(call: Call, reference: Callable[..., Any] | None) -> list[Tensor]:
    with rtkernels.backend("reference"):
        return _results(call.on("cpu").map(Tensor.double), reference)


def _names(call: Call, function: Callable[..., Any] | None, count: int) -> list[str]:
    arguments = list(inspect.signature(getattr(rtkernels, call.function, function)).parameters)  # type: ignore[arg-type]
    gradients = []
    for position in call.differentiable:
        name, argument = arguments[position], call.args[position]
        levels = [f"[{i}]" for i in range(len(argument))] if isinstance(argument, list) else [""]
        gradients += [f"the gradient of {name}{level}" for level in levels]
    outputs = count - len(gradients)
    return [*(["the output"] if outputs == 1 else [f"output {i}" for i in range(outputs)]), *gradients]


def _largest(tensor: Tensor) -> float:
    return tensor.double().nan_to_num(0, 0, 0).abs().max().item() if tensor.numel() else 0.0


def _wrong(found: Tensor, expected: Tensor, slack: float) -> Tensor:
    if not found.is_floating_point():
        return found != expected
    limits = torch.finfo(found.dtype)
    slack += limits.eps * limits.smallest_normal
    return ~torch.isclose(found.double(), expected.double(), limits.eps, slack, equal_nan=True)


def _within_a_kink(call: Call, reference: Any, index: int, found: Tensor, slack: float) -> Tensor:
    """Slopes jump at a pixel's centre, and float32's rounding may put a sample on either side of it."""
    before, after = (
        _expected(call.map(Tensor.double).map(lambda x, by=by: x + by, (2,)), reference)[index]  # type: ignore[misc]
        for by in (-3e-7, 3e-7)
    )
    return (found >= before.minimum(after) - slack) & (found <= before.maximum(after) + slack)


def _explain(name: str, found: Tensor, expected: Tensor, wrong: Tensor) -> tuple[str, str]:
    unwritten = wrong & (found.view(_BITS[found.element_size()]) == -1)
    chosen = unwritten if unwritten.any() else wrong
    index = tuple(chosen.nonzero()[0].tolist())
    extent = f"{int(chosen.sum())} of its {found.numel()} elements"
    if unwritten.any():
        return "unwritten output", f"{name} is never written at {list(index)} ({extent})"
    hint = "; all are 0: never written?" if wrong.sum() > 1 and not found[wrong].any() else ""
    numbers = f"is {found[index].item():.6g} at {list(index)}; expected {expected[index].item():.6g}"
    return (
        "wrong gradient" if "gradient" in name else "wrong value",
        f"{name} {numbers} ({extent} differ{hint})",
    )


@dataclass
class Verifier:
    """`backend` is "cpu", "emulator" or "cuda". The functions default to the case's built-in operator."""

    backend: str
    function: Callable[..., Any] | None = None
    reference: Callable[..., Any] | None = None  # is given float64, under backend("reference")
    tolerance: float | None = None

    def run(self, case: Case) -> Failure | None:
        """An error in the reference is raised; one in the function is a failure."""
        original = case.call()
        expected = _expected(original, self.reference)
        call = _placed(original.map(Tensor.clone), case, "cuda" if self.backend == "cuda" else "cpu")
        try:
            with _conditions(case, self.backend):
                found = _results(call, self.function)
        except emulator.KernelFault as fault:
            kind = next((kind for words, kind in _FAULTS.items() if words in str(fault)), "crash")
            return Failure(kind, str(fault), self.backend, case)
        except Exception as error:
            kind = "overrun" if isinstance(error, IndexError) else "error"
            return Failure(kind, f"{type(error).__name__}: {error}", self.backend, case)
        problem = self._changed_input(call, original) or self._difference(case, found, expected)
        return Failure(*problem, self.backend, case) if problem else None

    @staticmethod
    def _changed_input(call: Call, original: Call) -> tuple[str, str] | None:
        for position, (now, before) in enumerate(zip(call.args, original.args, strict=True)):
            for a, b in zip(*(x if isinstance(x, list) else [x] for x in (now, before)), strict=True):
                if isinstance(a, Tensor) and not torch.allclose(a.cpu(), b.cpu(), 0, 0, equal_nan=True):
                    return "changed input", f"argument {position} was written to"
        return None

    def _difference(self, case: Case, found: list[Tensor], expected: list[Tensor]) -> tuple[str, str] | None:
        if len(found) != len(expected):
            return "wrong value", "the number of outputs differs from the reference's"
        precise = all(x.dtype == torch.float64 for x in found if x.is_floating_point())
        call = case.call()
        tolerance = (
            self.tolerance or case.tolerance or (_FLOAT64_TOLERANCE if precise else _FLOAT32_TOLERANCE)
        )
        names = _names(call, self.function, len(found))
        for index, (name, ours, theirs) in enumerate(zip(names, found, expected, strict=True)):
            if ours.shape != theirs.shape:
                return "wrong value", f"{name} has shape {list(ours.shape)}; expected {list(theirs.shape)}"
            slack = tolerance * max(_largest(theirs), _largest(expected[0]))
            wrong = _wrong(ours, theirs, slack)
            if index > 1 and call.function.startswith("ms_deform_attn") and not precise and wrong.any():
                wrong &= ~_within_a_kink(call, self.reference, index, ours, slack)
            if wrong.any():
                return _explain(name, ours, theirs, wrong)
        return None

    def shrink(self, failure: Failure) -> Failure:
        """The smallest case found that fails in the same way."""
        trials = 0 if failure.kind == "endless loop" else _MOST_SHRINKING_TRIALS
        candidates = failure.case.smaller()
        for _ in range(trials):
            if (case := next(candidates, None)) is None:
                break
            again = self.run(case)
            if again and again.kind == failure.kind:
                failure, candidates = again, case.smaller()
        return failure

    def first_failure(self, cases: Iterable[Case]) -> Failure | None:
        failure = next(filter(None, map(self.run, cases)), None)
        return failure and self.shrink(failure)
