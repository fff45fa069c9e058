"""What variants and samplers share: a `with` block that sends the operators' calls their way."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import rtkernels
from rtkernels.lab._inputs import launched_kernels, workloads_for
from rtkernels.lab._resources import Resources
from rtkernels.runtime import route
from rtkernels.runtime.launch import Kernel
from rtkernels.testing.record import Record

_Self = TypeVar("_Self", bound="Scope")


class _Open(threading.local):
    def __init__(self) -> None:
        self.blocks: list[route.choose] = []


_open = _Open()


class Scope:
    """Blocks nest. The inner one wins where both change the same thing."""

    _operator = ""  # the public function that calling it runs, if it can be called

    def __init__(
        self,
        name: str,
        records: list[Record],
        passes: Mapping[str, Callable[..., Any]],
        filter: Any = None,
        edited: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self._records, self._passes, self._filter, self._edited = records, passes, filter, edited or {}
        self._keys: dict[str, str] = {}  # the enclosing block's -> ours within it
        self._key_within("")  # now, since torch.compile could not trace the registration

    def _key_within(self, outer: str) -> str:
        if outer not in self._keys:
            _, around = route.resolve(f"auto+{outer}")
            passes = {**around.functions, **self._passes}
            self._keys[outer] = route.register(
                replace(around, functions=passes, filter=self._filter or around.filter)
            )
        return self._keys[outer]

    def _block(self) -> route.choose:
        return route.choose(variant=self._key_within(route.current.route.partition("+")[2]))

    def __enter__(self: _Self) -> _Self:
        _open.blocks.append(self._block())
        _open.blocks[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        _open.blocks.pop().__exit__(*exception)

    def __deepcopy__(self, memo: Any) -> Scope:
        return self  # it never changes, and models that hold one get copied

    def _bound(self, function: str) -> Callable[..., Any]:
        """A public function, run inside this scope."""

        @functools.wraps(getattr(rtkernels, function))
        def bound(*args: Any, **kwargs: Any) -> Any:
            with self._block():
                return getattr(rtkernels, function)(*args, **kwargs)

        return bound

    def _kernels(self, inputs: Any = None) -> list[Kernel]:
        """The CUDA kernels, forward and backward, that these inputs need."""
        if inputs is None:
            calls = [case.call() for record in self._records for case in record.kernels.typical]
        else:
            workloads = workloads_for(inputs, self._records, next(iter(self._records[0].functions)))
            calls = [call.on("cpu") for workload in workloads.values() for call in workload]
        with route.choose("emulator", self._key_within("")):
            return [kernel for call in calls for kernel in launched_kernels(call, None, True)]

    def resources(self, architecture: int | str | None = None, inputs: Any = None) -> Resources:
        """Each kernel's registers, shared memory, spills and PTX. Needs NVRTC, but no GPU.

        Args:
            architecture: such as 80 or "sm_120". The default is this GPU's, or else 90.
            inputs: as for `bench`; kernels are compiled for their dtypes and sizes. The default is
                float32 with the usual sizes.
        """
        return Resources(self._kernels(inputs), architecture, self._edited)
