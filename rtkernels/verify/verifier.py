"""Runs an operator on a case, compares it with the reference in float64, and shrinks a case that fails."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

import rtkernels
from rtkernels.runtime import emulator
from rtkernels.runtime.errors import Unsupported
from rtkernels.torch import memory, private, replay
from rtkernels.verify.calls import Call, Key, incoming_gradient, is_inexact, listed
from rtkernels.verify.cases import Case
from rtkernels.verify.differences import Differences
from rtkernels.verify.records import record_of
from rtkernels.verify.torch_modes import deterministic_mode, full_precision_products

Problem = tuple[str, str]  # a failure's kind and message
NOT_EMULATED = "not emulated"  # the kind that says nothing against the kernel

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
_REPEATS = ("", " (in a repeated call, as it was recorded)", " (in a repeated call, as it was replayed)")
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
        return _placed(self.case.call(), self.case, self.backend)

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}\nsmallest failing case: {self.case}"


@contextmanager
def _conditions(case: Case, backend: str, always_checked: bool) -> Iterator[None]:
    allocate, empty_on_cpu = memory.allocate, private.empty_on_cpu

    def poisoned(*arguments: Any) -> Any:
        """Every bit set: a NaN that no arithmetic makes, so it shows what is unwritten."""
        tensor: Any = allocate(*arguments)
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    memory.allocate, private.empty_on_cpu = poisoned, None  # type: ignore[assignment]
    try:
        with (
            deterministic_mode(case.deterministic),
            full_precision_products(),
            rtkernels.backend("emulator" if backend == "emulator" else "auto"),
            emulator.settings(
                architecture=case.architecture, order=case.order, always_checked=always_checked
            ),
        ):
            yield
    finally:
        memory.allocate, private.empty_on_cpu = allocate, empty_on_cpu


def misaligned(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.numel() + 1).as_strided(tensor.shape, tensor.stride(), 1).copy_(tensor)


def _placed(call: Call, case: Case, backend: str) -> Call:
    """A copy of the call, as the backend gets it."""
    call = call.map(Tensor.clone, ints=True).on("cuda" if backend == "cuda" else "cpu")
    return call.map(misaligned, (0,)) if case.misaligned else call


def results(call: Call, function: Callable[..., Any] | None = None) -> list[Tensor]:
    """The outputs, then the gradients of the differentiable arguments, on the CPU."""
    return [_real(torch.as_tensor(x).detach().cpu()) for x in listed(call.runner(True, function)())]


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _widest(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float64)) if is_inexact(tensor) else tensor


def oracle(call: Call, reference: Callable[..., Any] | None = None) -> list[Tensor]:
    with rtkernels.backend("reference"):
        return results(call.on("cpu").map(_widest, ints=True), reference)


def _argument_names(call: Call, function: Any) -> dict[Key, str]:
    """By position. `Function.apply`, a module and a function in C do not tell theirs."""
    names: dict[Key, str] = {
        key: key if isinstance(key, str) else f"argument {key}" for key in call.arguments
    }
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(rtkernels, call.function, function)).parameters.values()
        names |= dict(enumerate(p.name for p in takewhile(lambda p: p.kind < p.VAR_POSITIONAL, parameters)))
    return names


def _names(call: Call, function: Callable[..., Any] | None, count: int) -> list[str]:
    names = _argument_names(call, function)
    gradients = []
    for key, argument in call.arguments.items():
        if key in call.differentiable:
            levels = [f"[{i}]" for i in range(len(argument))] if isinstance(argument, list) else [""]
            gradients += [f"the gradient of {names[key]}{i}" for i in levels]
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


def _explain(name: str, found: Tensor, expected: Tensor, wrong: Tensor) -> Problem:
    unwritten = wrong & (found.view(_BITS[found.element_size()]) == -1)
    chosen = unwritten if unwritten.any() else wrong
    index = tuple(chosen.nonzero()[0].tolist())
    extent = f"{int(chosen.sum())} of its {found.numel()} elements"
    if unwritten.any():
        return "unwritten output", f"{name} is never written at {list(index)} ({extent})"
    hint = "; all are 0: never written?" if wrong.sum() > 1 and not found[wrong].any() else ""
    numbers = f"is {found[index].item():.6g} at {list(index)}; expected {expected[index].item():.6g}"
    kind = "wrong gradient" if "gradient" in name else "wrong value"
    return kind, f"{name} {numbers} ({extent} differ{hint})"


def _changed_input(call: Call, original: Call) -> Problem | None:
    for key in call.arguments:
        for now, before in zip(call.tensors([key]), original.tensors([key]), strict=True):
            if not torch.allclose(now.cpu(), before.cpu(), 0, 0, equal_nan=True):
                return "changed input", f"argument {key} was written to"
    return None


@dataclass
class Verifier:
    """`backend` is "cpu", "emulator" or "cuda". The functions default to the case's built-in operator."""

    backend: str
    function: Callable[..., Any] | None = None
    reference: Callable[..., Any] | None = None  # is given float64, under backend("reference")
    tolerance: float | None = None
    repeats: bool = False  # also makes the second call, which is recorded, and the third, which is replayed
    answers: dict[Case, list[Tensor]] | None = None  # keeps the reference's, for cases that come again
    always_checked: bool = False  # CUDA source that the function launches on the CPU runs in the emulator

    def _expected(self, case: Case, call: Call) -> list[Tensor]:
        if self.answers is None:
            return oracle(call, self.reference)
        if case not in self.answers:
            self.answers[case] = oracle(call, self.reference)
        return self.answers[case]

    def run(self, case: Case) -> Failure | None:
        """An error in the reference is raised; one in the function is a failure."""
        original = case.call()
        expected = self._expected(case, original)
        if self.repeats:
            replay.forget()
        remarks = _REPEATS if self.repeats else _REPEATS[:1]
        for remark, call in [(remark, _placed(original, case, self.backend)) for remark in remarks]:
            try:
                with _conditions(case, self.backend, self.always_checked):
                    found = results(call, self.function)
            except emulator.KernelFault as fault:
                kind = next((kind for words, kind in _FAULTS.items() if words in str(fault)), "crash")
                return Failure(kind, f"{fault}{remark}", self.backend, case)
            except Unsupported as error:
                return Failure(NOT_EMULATED, str(error), self.backend, case)
            except Exception as error:
                kind = "overrun" if isinstance(error, IndexError) else "error"
                return Failure(kind, f"{type(error).__name__}: {error}{remark}", self.backend, case)
            if problem := _changed_input(call, original) or self._difference(case, original, found, expected):
                return Failure(problem[0], problem[1] + remark, self.backend, case)
            call.map(lambda x: x.fill_(math.nan))  # or a replay that kept this call's addresses would pass
        return None

    def _difference(
        self, case: Case, call: Call, found: list[Tensor], expected: list[Tensor]
    ) -> Problem | None:
        if len(found) != len(expected):
            return "wrong value", "the number of outputs differs from the reference's"
        precise = all(x.dtype == torch.float64 for x in found if x.is_floating_point())
        usual = _FLOAT64_TOLERANCE if precise else _FLOAT32_TOLERANCE
        kinked = record_of(call.function).kinked if call.function else None
        names = _names(call, self.function, len(found))
        for index, (name, ours, theirs) in enumerate(zip(names, found, expected, strict=True)):
            if ours.shape != theirs.shape:
                return "wrong value", f"{name} has shape {list(ours.shape)}; expected {list(theirs.shape)}"
            slack = (self.tolerance or case.tolerance_on(self.backend) or usual) * max(
                _largest(theirs), _largest(expected[0])
            )
            wrong = _wrong(ours, theirs, slack)
            if index > 1 and kinked and not precise and wrong.any():  # either side's slope will do
                moved = [
                    call.map(Tensor.double).map(partial(torch.add, by), (kinked,)) for by in (-3e-7, 3e-7)
                ]
                low, high = torch.stack([oracle(x, self.reference)[index] for x in moved]).aminmax(dim=0)
                wrong &= ~((ours >= low - slack) & (ours <= high + slack))
            if wrong.any():
                return _explain(name, ours, theirs, wrong)
        return None

    def shrink(self, failure: Failure) -> Failure:
        """The smallest case found that fails in the same way."""
        trials = 0 if failure.kind in ("endless loop", NOT_EMULATED) else _MOST_SHRINKING_TRIALS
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


class SelfVerifier(Verifier):
    """For a function with no reference. Its values are taken on trust, and its gradients must fit them."""

    def _expected(self, case: Case, call: Call) -> list[Tensor]:
        return []

    def _difference(
        self, case: Case, call: Call, found: list[Tensor], expected: list[Tensor]
    ) -> Problem | None:
        if self.answers is not None:
            self.answers[case] = found
        names = _names(call, self.function, len(found))
        for name, ours in zip(names, found, strict=True):
            if ours.is_floating_point() and (ours.view(_BITS[ours.element_size()]) == -1).any():
                return _explain(name, ours, ours, ours.isnan())
        leaves = call.tensors(call.differentiable)
        pairs = zip(names[::-1], leaves[::-1], found[::-1], strict=False) if leaves else ()
        for name, leaf, gradient in reversed([*pairs]):
            differences = self._differences(call, leaf) if leaf.numel() else None
            if differences and (wrong := differences.mismatch(gradient, self.tolerance)):
                numbers = f"is {wrong.found:.6g} at {list(wrong.position)}"
                return "wrong gradient", f"{name} {numbers}; finite differences give {wrong.expected:.4g}"
        return None

    def _differences(self, call: Call, leaf: Tensor) -> Differences | None:
        """Weighs the outputs as `Call.runner` did. Faults were looked for already, so this runs unchecked."""
        device = "cuda" if self.backend == "cuda" else "cpu"
        with torch.enable_grad():
            tracked = listed(call.on(device).tracked().run(self.function))
        ends = {at: x.detach().cpu() for at, x in enumerate(tracked) if getattr(x, "requires_grad", False)}
        if not sum(x.numel() for x in ends.values()):
            return None

        def flat(tensors: Iterable[Tensor]) -> Tensor:
            return torch.cat([_real(x.detach().cpu()).flatten().double() for x in tensors])

        def outputs(moved: Tensor) -> Tensor:
            moved = torch.view_as_complex(moved) if leaf.is_complex() else moved
            changed = call.map(lambda x: moved if x is leaf else x, ints=True)
            given = listed(changed.on(device).run(self.function))
            return flat(given[at] for at in ends)

        weights = flat(incoming_gradient(x, seed) for seed, x in enumerate(ends.values(), 1))
        # A kernel on doubles may well compute in floats.
        dtypes = torch.float32, leaf.dtype, *(x.dtype for x in ends.values())
        epsilon = max(torch.finfo(dtype).eps for dtype in dtypes)
        return Differences(outputs, _real(leaf.cpu()), weights, epsilon)
