"""Making, moving and loading tensors."""

from __future__ import annotations

from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from rtkernels.compat._callers import called_by_program
from rtkernels.compat._cpu_mode.wrapping import Function, change_arguments, names_gpu, on_cpu, wrap

_WITHOUT_SCHEMA = {"tensor", "as_tensor", "asarray", "from_dlpack", "new", "new_tensor"}
_TYPES = "Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Char", "Byte", "Bool"
_placed = WeakIdKeyDictionary()  # the tensors that the program has put on its GPU by name


def _may_share(source: Tensor, result: Tensor) -> bool:
    """A parameter must stay the object that its optimizer holds, and cannot be changed in place anyway."""
    return result is not source or source.requires_grad or is_lazy(source)


def _uploaded(source: Tensor, result: Tensor) -> Tensor:
    """A real move copies, and programs count on it: `from_numpy(a).cuda().add_(1)` leaves `a` alone."""
    if not _may_share(source, result) and source not in _placed:
        result = source.clone()
    _placed[result] = True
    return result


def _downloaded(source: Tensor, result: Tensor) -> Tensor:
    return result if _may_share(source, result) else source.clone()


def _factory(original: Function) -> Function:
    def make(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        if not names_gpu(kwargs.get("device")):
            return original(*args, **kwargs)
        result = original(*args, **kwargs | {"device": "cpu"})
        if original.__name__ in ("as_tensor", "asarray") and not (args and isinstance(args[0], Tensor)):
            return _uploaded(result, result)  # it may share an array's memory
        return _uploaded(args[0] if args else None, result)  # type: ignore[arg-type]

    return make


def _to(original: Function) -> Function:
    def to(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        device = args[0] if args else kwargs.get("device")
        if names_gpu(device):
            args, kwargs = (("cpu", *args[1:]), kwargs) if args else (args, kwargs | {"device": "cpu"})
            return _uploaded(self, original(self, *args, **kwargs))
        result = original(self, *args, **kwargs)
        # Not `torch.device("cpu")`, which is also what `other.device` gives.
        leaves = isinstance(device, str) and device == "cpu" and called_by_program()
        return _downloaded(self, result) if leaves else result

    return to


def _cuda(
    self: Tensor, device: Any = None, non_blocking: bool = False, memory_format: Any = torch.preserve_format
) -> Tensor:
    return self.to("cuda", memory_format=memory_format)


def _cpu(original: Function) -> Function:
    def cpu(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = original(self, *args, **kwargs)
        return _downloaded(self, result) if called_by_program() else result

    return cpu


def _cpu_type(kind: Any) -> Any:
    return kind.replace("torch.cuda.", "torch.") if isinstance(kind, str) else kind


def _type(original: Function) -> Function:
    return lambda self, dtype=None, *args, **kwargs: original(self, _cpu_type(dtype), *args, **kwargs)


def _generator_class(real: Any) -> type:
    class AnyGenerator(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

    def new(cls: type, device: Any = "cpu") -> Any:
        return real(on_cpu(device)) if cls is torch.Generator else real.__new__(cls, on_cpu(device))

    return AnyGenerator("Generator", (real,), {"__new__": new, "__module__": "torch"})


def _factory_names() -> set[str]:
    return _WITHOUT_SCHEMA | {
        schema.name.removeprefix("aten::")
        for schema in torch._C._jit_get_all_schemas()
        if schema.name.startswith("aten::")
        and not schema.name.startswith("aten::_")
        and any(each.name == "device" and each.kwarg_only for each in schema.arguments)
    } - {"to", "Generator"}


def redirect() -> None:
    # `with torch.device(...)` keeps a table of the factories, in which it must find the originals.
    torch.utils._device._device_constructors()
    change_arguments(torch.utils._device.DeviceContext, "__init__", device=on_cpu)
    for name in _factory_names():
        for owner in (torch, torch.fft, Tensor):
            if owner is not Tensor or name.startswith("new"):
                wrap(owner, name, _factory)
    wrap(Tensor, "to", _to)
    wrap(Tensor, "cuda", lambda original: _cuda)
    wrap(Tensor, "cpu", _cpu)
    wrap(Tensor, "type", _type)
    wrap(Tensor, "pin_memory", lambda original: lambda self, device=None: self.clone())
    wrap(Tensor, "record_stream", lambda original: lambda self, stream: None)
    # A lazy layer's parameters allow only the methods on this list, which holds the originals.
    vars(torch.nn.parameter)["UninitializedTensorMixin"]._allowed_methods += [Tensor.to, Tensor.cpu]
    for kind in _TYPES:
        setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
    change_arguments(torch, "set_default_tensor_type", t=_cpu_type)
    vars(torch)["Generator"] = _generator_class(torch.Generator)

    for storage in (torch.UntypedStorage, torch.TypedStorage):
        wrap(storage, "cuda", lambda original: lambda self, *args, **kwargs: self)
    # This serves both `map_location="cuda"` and a file that was saved from a GPU. torch's own entry is 20.
    torch.serialization.register_package(
        19, lambda storage: None, lambda storage, location: storage if names_gpu(location) else None
    )
    change_arguments(torch.jit, "load", map_location=lambda device: on_cpu(device or "cpu"))
