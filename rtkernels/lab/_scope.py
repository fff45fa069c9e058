"""What variants and samplers share: a `with` block that sends the operators' calls their way."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import rtkernels
from rtkernels import _api
from rtkernels.lab import _identity
from rtkernels.lab._counts import count
from rtkernels.lab._inputs import launched_kernels, workloads_for
from rtkernels.lab._resources import Resources
from rtkernels.runtime import emulator, route
from rtkernels.runtime.cuda.launch import CudaKernel
from rtkernels.verify.calls import Call
from rtkernels.verify.record import Record

_Self = TypeVar("_Self", bound="Scope")


class Scope:
    """Blocks nest. The inner one wins where both change the same thing.

    `arguments` are the keywords that make the same one again. They are its identity in an exported program,
    so they must hold everything that bears on its results.
    """

    _operator = ""  # the public function that calling it runs, if it can be called
    _kind = ""  # what a key calls the class
    _classes: ClassVar[dict[str, type[Scope]]] = {}

    def __init_subclass__(cls) -> None:
        Scope._classes.setdefault(cls._kind, cls)

    def __init__(
        self,
        name: str,
        records: list[Record],
        passes: Mapping[str, Callable[..., Any]],
        filter: Any = None,
        edited: Mapping[str, str] | None = None,
        *,
        arguments: Mapping[str, Any],
    ) -> None:
        _api._prepare_for_blocks()
        self.name = name
        self._records, self._filter, self._edited = records, filter, edited or {}
        operators = tuple(function for record in records for function in record.functions)
        self._layer = route.Overrides(functions=passes, filter=filter, operators=operators)
        self._key = route.register(self._layer, _identity.key_for(self._kind, arguments))

    @classmethod
    def _rebuilt(cls, **arguments: Any) -> Scope:
        """From a stored key. This runs inside an operator, where there is no autograd."""
        return cls(**arguments)

    def _other_keys(self) -> list[str]:
        return [key for key in route.current.route.split("+")[1:] if key != self._key]

    def _block(self) -> route.choose:
        return route.choose(variant="+".join([*self._other_keys(), self._key]))

    def __enter__(self: _Self) -> _Self:
        self._block().__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        route.leave()

    def __deepcopy__(self, memo: Any) -> Scope:
        return self  # it never changes, and models that hold one get copied

    def _bound(self, function: str) -> Callable[..., Any]:
        """A public function, run inside this scope."""

        @functools.wraps(getattr(rtkernels, function))
        def bound(*args: Any, **kwargs: Any) -> Any:
            with self._block():
                return getattr(rtkernels, function)(*args, **kwargs)

        return bound

    def _takes(self, call: Call) -> bool:
        """Whether a standard case is one that it can run."""
        return True

    def _kernels(self, workloads: Mapping[str, list[Call]] | None = None) -> list[CudaKernel]:
        """The CUDA kernels, forward and backward, that these workloads need, or else typical ones."""
        if not workloads:
            calls = [case.call() for record in self._records for case in record.kernels.typical]
        else:
            calls = [call.on("cpu") for workload in workloads.values() for call in workload]
        with route.choose("emulator", self._key):
            return [x for call in calls for x in launched_kernels(call, self._bound(call.function), True)]

    def resources(self, architecture: int | str | None = None, inputs: Any = None) -> Resources:
        """Each kernel's registers, shared memory, spills and PTX. Needs NVRTC, but no GPU.

        Args:
            architecture: such as 80 or "sm_120". The default is this GPU's, or else 90.
            inputs: as for `bench`; kernels are compiled for their dtypes and sizes. The default is
                float32 with the usual sizes. Given inputs, the emulator also counts each kernel's sectors,
                atomics and bank conflicts.
        """
        function = next(iter(self._records[0].functions))
        workloads = {} if inputs is None else workloads_for(inputs, self._records, function)
        found = Resources(self._kernels(workloads), architecture, self._edited)

        def runner(call: Call) -> Callable[[], Any]:
            return call.on("cpu").runner(True, self._bound(call.function))

        with route.choose("emulator", self._key), emulator.settings(architecture=found.architecture):
            for label, calls in workloads.items():
                found._add(count(label, calls, runner))
        return found


def _rebuild(key: str) -> route.Overrides:
    try:
        kind, arguments = _identity.read(key)
        return Scope._classes[kind]._rebuilt(**arguments)._layer
    except (ValueError, TypeError, LookupError, zlib.error) as error:
        raise ValueError(f"the Sampler or Variant in this program cannot be rebuilt: {error!r}") from error


route.rebuilders.append(_rebuild)
