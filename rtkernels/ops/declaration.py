"""What an operator is, in terms that belong to no framework. Each binding makes its own operator of one."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from operator import itemgetter
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from rtkernels.ops import registry, tuning_file
from rtkernels.ops.arguments import Args, Schema, Settings
from rtkernels.ops.checks import Description, expect_floats, expect_shape, signature
from rtkernels.runtime.arrays import CPU, FLOATS, Array
from rtkernels.runtime.host import Host
from rtkernels.runtime.route import BUILT_IN, Overrides


class Caller(Protocol):
    """Runs an operator on one framework's arrays."""

    def __call__(self, operator: Operator[Args], arguments: Args, /) -> Any: ...


class Backward(NamedTuple):
    """What a binding lends to `Operator.gradients`."""

    call: Caller  # on the backend of the forward pass
    describe: Callable[[Any], Description]
    needs: Collection[str]  # the arguments whose gradient is wanted
    # fit(gradient, array) sums over what the array was broadcast to, and casts to its dtype.
    fit: Callable[[Any, Any], Any]
    route: str
    results: Mapping[int, Any] = MappingProxyType({})  # by place, those in `Operator.reads_results`
    # Every gradient in `needs` will be used, and none is likely to be differentiated. It is only a hint.
    final: bool = False

    def expect_built_in(self) -> None:
        """For a backward operator's gradients, which follow from what the built-in kernels compute."""
        if "+" in self.route:
            raise NotImplementedError(
                "under a Sampler or Variant the kernels have no second derivative, and no forward-mode one; "
                'in torch, a Sampler has both under rtkernels.backend("reference")'
            )


@dataclass(eq=False)
class Operator(Schema[Args]):
    """The functions here take the operator's record of `arguments`, which `ops/arguments.py` explains.

    Attributes:
        returns: in the notation of torch's schemas.
        infer: checks arguments whose arrays are `Description`s, and describes the result or results.
        fill: `fill(host, arguments, out)` writes the one result. An empty result is not filled.
        compute: or `compute(host, arguments)` allocates the results too, and returns them.
        takes_destinations: with `out`, `compute` also gets `destinations`: for each result an aligned array
            that it may write and return, or None.
        gradients: `gradients(backward, grad_output, arguments)` gives them by name, from other operators.
            Without it (or, in torch, a function in derivatives.py), differentiating is an error.
            If those operators have gradients too, this one has forward mode as well.
        differentiable: the arrays that have a gradient. Others count as constants.
        gradient_if: for some of those, the setting that must be true.
        unread: `unread(needs)` names arrays that `gradients` only describes, so they need not be kept.
        reads_results: the places of the results that `gradients` reads. Only torch keeps them.
        transposable: autograd can follow `gradients`, so its transpose is the forward-mode derivative.
        replays: `replays(host, arguments)` promises that this call touches memory only through `host`,
            and decides nothing by what it holds. See `Host.perform`.
        planned_from: small arrays that are the exception: on the CPU, their contents may decide things.
        batched: arrays whose first axis, like the results', is one of independent items. For `vmap`.
        known_as: what the public function calls an array, for messages.
        tuned_by: in a few words, what besides dtype decides the best launch parameters. Tunings are saved
            under these words, so they leave out sizes that change from step to step.
    """

    infer: Callable[[Args], Any]
    returns: str = "Tensor"
    fill: Callable[[Host, Args, Array], None] | None = None
    compute: Callable[[Host, Args], Any] | None = None
    takes_destinations: bool = False
    gradients: Callable[[Backward, Any, Args], Mapping[str, Any]] | None = None
    differentiable: tuple[str, ...] = ()
    gradient_if: Mapping[str, str] = field(default_factory=dict)
    unread: Callable[[Collection[str]], Collection[str]] | None = None
    reads_results: tuple[int, ...] = ()
    transposable: bool = True
    replays: Callable[[Host, Args], bool] | None = None
    planned_from: tuple[str, ...] = ()
    batched: tuple[str, ...] = ()
    known_as: Mapping[str, str] = field(default_factory=dict)
    tuned_by: Callable[[Args], str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.planned_places = [self.names.index(name) for name in self.planned_from]
        # The settings that decide which arrays there are, and which of them have a gradient.
        switches = map(self.names.index, self.gradient_if.values())
        self.outline = itemgetter(*[at for at, _ in self.array_places], *switches)
        self.single = self.returns == "Tensor"
        # A model repeats a few signatures, and checking one takes as long as a small call's kernel.
        self._infer_once = lru_cache(1024)(
            lambda settings, *arrays: self.expected(settings, [Description(*x) for x in arrays])
        )

    def array_labels(self, settings: Settings) -> list[str]:
        names = self.array_names(settings)
        return [*map(self.known_as.get, names, names)]

    def with_gradient(self, settings: Settings) -> list[str]:
        switches = self.gradient_if
        return [
            n for n in self.differentiable if n not in switches or settings[self.names.index(switches[n])]
        ]

    def differentiate(
        self, backward: Backward, grad_outputs: Sequence[Any], settings: Settings, arrays: Sequence[Any]
    ) -> list[Any]:
        """A gradient, or None, for each of `split`'s arrays."""
        if self.gradients is None:
            raise NotImplementedError(
                f"{self.name} has no gradient, so the kernels have no second derivative here, and no "
                'forward-mode one; in torch, run the forward pass under rtkernels.backend("reference")'
            )
        incoming = grad_outputs[0] if self.single else grad_outputs
        found = self.gradients(backward, incoming, self.join(settings, arrays))
        flat: list[Any] = []
        for at, kind in self.array_places:
            gradient = found.get(self.names[at])
            flat += gradient if kind == "Tensor[]" and gradient is not None else [gradient] * settings[at]
        return flat

    def listed(self, results: Any) -> Sequence[Any]:
        return [results] if self.single else results

    def expected(self, settings: Settings, arrays: Sequence[Description]) -> Sequence[Description]:
        """Checks a call, and describes its results."""
        return self.listed(self.infer(self.join(settings, arrays)))

    def specialisation(self, host: Host, arguments: Args) -> str:
        """The calls that share a saved tuning with this one."""
        dtypes = [array.dtype for array in self.split(arguments)[1] if array.dtype in FLOATS]
        words = ["float64"] if "float64" in dtypes else dtypes[:1]
        words += [self.tuned_by(arguments)] if self.tuned_by else []
        return ", ".join(words + ["deterministic"] * host.deterministic)

    def _variant(self, host: Host, arguments: Args) -> Overrides:
        """The saved tuning, unless the lab has a variant in force."""
        if host.variant.observer:
            host.variant.observer(host, self, arguments)
        if host.variant is BUILT_IN and (saved := tuning_file.in_use(host, operator_names)):
            return saved.get((self.name, self.specialisation(host, arguments)), BUILT_IN)
        return host.variant

    def run(self, host: Host, arguments: Args, out: Sequence[Array] = (), **options: Any) -> Sequence[Array]:
        """The one way to the kernels. With `out`, the results end up there, in any layout and dtype."""
        settings, arrays = self.split(arguments)
        expected = self._infer_once(settings, *map(signature, arrays))
        for target, result in zip(out, expected, strict=False) if out else ():
            expect_floats("the output", target, host.device)
            expect_shape("the output", target, "the result's", result.shape)
        outer = host.variant
        if host.backend != CPU:
            host.variant = self._variant(host, arguments)
        try:
            if self.compute:
                if out and self.takes_destinations:
                    options["destinations"] = [
                        x if x.address % 16 == 0 and _can_fill(x, wanted, arrays) else None
                        for x, wanted in zip(out, expected, strict=True)
                    ]
                results = self.compute(host, arguments, **options)
                results = [results] if self.single else results
            else:
                shape, dtype, _, strides = signature(expected[0])
                direct = out and _can_fill(out[0], expected[0], arrays)
                results = out if direct else [host.empty(shape, dtype, strides)]
                if self.fill and 0 not in shape:
                    self.fill(host, arguments, results[0], **options)
        finally:
            host.variant = outer
        if not out:
            return results
        for target, result in zip(out, results, strict=False):
            if target is not result:
                host.copy(target, result)
        return out


def _can_fill(target: Array, wanted: Description, inputs: Sequence[Array]) -> bool:
    first, end = target.extent()
    return (
        target.dtype == wanted.dtype
        and (target.strides == wanted.strides if wanted.strides else target.contiguous)
        and not any(first < its_end and its_first < end for its_first, its_end in map(Array.extent, inputs))
    )


def constant(backward: Backward, grad_output: object, arguments: object) -> dict[str, Any]:
    """For `gradients`: autograd takes the result for a constant."""
    return {}


def always(host: Host, arguments: object) -> bool:
    """For `replays`."""
    return True


def in_cuda(host: Host, arguments: object = None) -> bool:
    """For `replays`: on a GPU and in the emulator."""
    return host.backend != CPU


_module = cache(importlib.import_module)


def kernel_pass(host: Host, package: str, name: str) -> Callable[..., Any]:
    """The function `name` of the package's cpu.py or cuda.py, unless the lab replaces it."""
    file = "cpu" if host.backend == CPU else "cuda"
    return host.variant.functions.get(f"{package}.{name}") or getattr(_module(f"{package}.{file}"), name)


def declared_operators(packages: Sequence[str] = ()) -> Iterator[Operator[Any]]:
    """Those that the packages in ops/ declare."""
    for package in packages or registry.packages():
        yield from (x for x in vars(_module(package)).values() if isinstance(x, Operator))


@cache
def implementations(part: str) -> dict[str, Callable[..., Any]]:
    """By operator, the function that has its name in the file `part` of its folder, such as "reference"."""
    return {
        operator.name: getattr(file, operator.name)
        for package in registry.packages()
        for file in registry.parts(part, [package])
        for operator in declared_operators([package])
        if hasattr(file, operator.name)
    }


def operator_named(name: str) -> Operator[Any]:
    return next(operator for operator in declared_operators() if operator.name == name)


@cache
def operator_names() -> frozenset[str]:
    return frozenset(operator.name for operator in declared_operators())
