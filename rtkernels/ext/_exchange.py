"""One call's traffic with the caller's framework: its arrays in, a host to work on, results out."""

from __future__ import annotations

import sys
from typing import Any

from rtkernels.arrays.binding import host_on
from rtkernels.arrays.recording import cannot_record, is_recording
from rtkernels.ext._routing import is_tensor
from rtkernels.ops import checks
from rtkernels.runtime import cuda, route
from rtkernels.runtime.arrays import CPU, Array, Shape, dlpack_device, from_dlpack
from rtkernels.runtime.host import CupyHost, Host, NumpyHost

# Their arrays never change, but their DLPack export has no flag to say so.
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")


def _package(array: Any) -> str:
    return type(array).__module__.partition(".")[0]


class Exchange:
    """`with Exchange(name=array, ...) as call:` gives `call.host`, and each array as `call[name]`.

    The first array decides the device, and the kind of array that `give` returns.
    """

    def __init__(self, **arrays: Any) -> None:
        for name, array in arrays.items():
            if not hasattr(array, "__dlpack__"):
                raise TypeError(f"{name} is a {type(array).__name__}; expected an array that supports DLPack")
        if is_recording() and any(map(is_tensor, arrays.values())):
            raise cannot_record(f"extension function of ({', '.join(arrays)})")
        self._given = arrays
        self._first = next(iter(arrays.values()))
        self._all_tensors = all(map(is_tensor, arrays.values()))
        self.host: Host
        if self._all_tensors:  # so torch is loaded, and its stream, threads and allocator apply
            from rtkernels.torch.bridge import TorchHost, view

            self._views = {name: view(array.detach()) for name, array in arrays.items()}
            self.host = TorchHost(next(iter(self._views.values())).device, route.current.route)
            return
        self.host = host_on(dlpack_device(*self._first.__dlpack_device__()))
        self._views = {name: self._view(array) for name, array in arrays.items()}

    def _view(self, array: Any) -> Array:
        on_gpu = dlpack_device(*array.__dlpack_device__()) != CPU
        stream = self.host.dlpack_stream if on_gpu and isinstance(self.host, CupyHost) else None
        return from_dlpack(array.detach() if is_tensor(array) else array, stream)

    def __enter__(self) -> Exchange:
        return self

    def __exit__(self, *exception: object) -> None:
        # DLPack makes our stream wait for the caller's, but has no way to make theirs wait for ours.
        if isinstance(self.host, CupyHost) and any(
            _package(array) != "cupy" for array in self._given.values()
        ):
            cuda.wait_for(self.host.device, self.host.stream)

    def __getitem__(self, name: str) -> Array:
        return self._views[name]

    def destination(self, name: str, shape: Shape | None = None) -> Array:
        """The array `name`, once it is known to be one that a result of this shape can be written to."""
        array, given = self._views[name], self._given[name]
        if array.read_only or (_package(given) in _IMMUTABLE and not getattr(given, "writeable", False)):
            raise ValueError(f"{name} is read-only; expected an array that can be written in place")
        checks.expect_floats(name, array, self.host.device)
        if shape is not None:
            checks.expect_shape(name, array, "the result's", shape)
        if array.size and any(
            size > 1 and not step for size, step in zip(array.shape, array.strides, strict=True)
        ):
            raise ValueError(f"{name} is a broadcast view; expected memory of its own for every element")
        return array

    def give(self, result: Array) -> Any:
        """`result` as an array of the first input's framework; NumPy or CuPy if that can't take one."""
        if self._all_tensors:
            from rtkernels.torch.bridge import tensor_of

            return tensor_of(result)
        assert isinstance(self.host, NumpyHost | CupyHost)
        native, first = self.host.native(result), self._first
        namespace = first.__array_namespace__() if hasattr(first, "__array_namespace__") else None
        namespace = namespace or sys.modules.get(_package(first))
        # NumPy does not export bfloat16.
        take = "asarray" if result.dtype == "bfloat16" and result.device == CPU else "from_dlpack"
        if isinstance(first, type(native)) or not hasattr(namespace, take):
            return native
        return getattr(namespace, take)(native)
