"""One call's traffic with the caller's framework: its arrays in, a host to work on, results out."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rtkernels.arrays.binding import host_on
from rtkernels.arrays.recording import cannot_record, is_recording
from rtkernels.ops import checks
from rtkernels.ops.declaration import Operator
from rtkernels.runtime import route
from rtkernels.runtime.arrays import CPU, Array, Shape, dlpack_device, from_dlpack
from rtkernels.runtime.cuda import gpu
from rtkernels.runtime.host import CupyHost, Host, NumpyHost

# Their arrays never change, but their DLPack export has no flag to say so.
_IMMUTABLE = ("jax", "jaxlib", "tensorflow")
GRADIENTS = "grad_value", "grad_sampling_loc", "grad_attn_weight"  # attention's destinations


def is_tensor(array: Any) -> bool:
    return "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor)


def _package(array: Any) -> str:
    return type(array).__module__.partition(".")[0]


def destination(name: str, array: Array, shape: Shape, device: str) -> Array:
    """Refuses an array that a result of this shape cannot be written to."""
    checks.expect_floats(name, array, device)
    if len(shape) == 2 and array.shape == (shape[0] * shape[1],):
        array = array.view(shape, (shape[1] * array.strides[0], array.strides[0]))
    checks.expect_shape(name, array, "the result's", shape)
    if array.size and any(
        size > 1 and not step for size, step in zip(array.shape, array.strides, strict=True)
    ):
        raise ValueError(f"{name} is a broadcast view; expected memory of its own for every element")
    return array


class Exchange:
    """Gives each of a call's arrays by name, and runs an operator on them.

    The first array decides the device, and the kind of array that `compute` returns.
    """

    def __init__(self, arrays: Mapping[str, Any]) -> None:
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

    def __getitem__(self, name: str) -> Any:
        return self._views[name]

    describe = __getitem__

    def first_columns(self, name: str, count: int) -> Array:
        return self[name].view((self[name].shape[0], count), self[name].strides)

    def as_wide_as(self, name: str, other: str) -> Array:
        checks.expect_floats(name, self[name], self.host.device)
        checks.expect_floats(other, self[other], self.host.device)
        wider = self[other].itemsize > self[name].itemsize
        return self.host.dense(self[name], self[other].dtype) if wider else self[name]

    def levels(self, shapes: str, starts: str) -> tuple[Array, dict[str, Any]]:
        """Attention's `spatial_shapes`, and the options that make it refuse levels that are not in a row."""
        return self[shapes], {"starts": self[starts]}

    def compute(self, operator: Operator, arguments: Any, **options: Any) -> Any:
        return self._give(*self._run(operator, arguments, **options))

    def write(self, names: Sequence[str], operator: Operator, arguments: Any, **options: Any) -> None:
        """Puts the results into the arrays of these names. A matrix may go into a flat array."""
        shapes = [result.shape for result in operator.listed(operator.infer(arguments))]
        self._run(operator, arguments, out=[*map(self._destination, names, shapes)], **options)

    def write_gradients(self, *call: Any, of: Sequence[Any], **options: Any) -> None:
        """`write` for a backward operator. `of` is the forward operator and its arguments."""
        self.write(*call, **options)

    def _run(self, operator: Operator, arguments: Any, **options: Any) -> Sequence[Array]:
        try:
            return operator.run(self.host, arguments, **options)
        finally:
            # DLPack makes our stream wait for the caller's, but has no way to make theirs wait for ours.
            if isinstance(self.host, CupyHost) and set(map(_package, self._given.values())) != {"cupy"}:
                gpu.wait_for(self.host.device, self.host.stream)

    def _destination(self, name: str, shape: Shape) -> Array:
        array, given = self._views[name], self._given[name]
        if array.read_only or (_package(given) in _IMMUTABLE and not getattr(given, "writeable", False)):
            raise ValueError(f"{name} is read-only; expected an array that can be written in place")
        return destination(name, array, shape, self.host.device)

    def _give(self, result: Array) -> Any:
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
