"""Every private name of torch's that we use, each with what happens in a release that lacks it.

The only others are in `cpp_extension/private.py`, and in `compat/_cpu_mode`, whose job is to patch torch.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from operator import attrgetter, or_
from typing import Any

import torch
from torch import Tensor

from rtkernels.arrays.untraced import untraced


def _find(path: str) -> Any:
    try:
        return attrgetter(path)(torch)
    except AttributeError:
        return None


# Triton and Inductor use these too. The allocators take a third of the time of `torch.empty_strided`, and
# in deterministic mode do not fill memory that a kernel is about to overwrite. None if missing.
current_stream = _find("_C._cuda_getCurrentRawStream") or (
    lambda gpu: torch.cuda.current_stream(gpu).cuda_stream
)
is_deterministic = _find("_C._get_deterministic_algorithms") or torch.are_deterministic_algorithms_enabled
current_gpu = _find("_C._cuda_getDevice") or torch.cuda.current_device
empty_on_cpu = _find("_C._dynamo.guards._empty_strided_cpu")
empty_on_current_gpu = _find("_C._dynamo.guards._empty_strided_cuda")
# Compares types, dispatch keys, dtypes, devices, sizes and strides in one C++ call. None if missing.
TensorGuards = _find("_C._dynamo.guards.TensorGuards")
# Keeps the GPU busy for some cycles, so that a timing's launches queue up and leave no gaps.
keep_gpu_busy = _find("cuda._sleep") or (lambda cycles: None)

# If torch does not tell, a mode is taken to be active.
dispatch_mode_count = _find("_C._len_torch_dispatch_stack") or (lambda: 1)

_storage_use_count, _graph_task = _find("_C._storage_Use_Count"), _find("_C._current_graph_task_id")


def storage_users(storage: torch.UntypedStorage) -> int:
    return _storage_use_count(storage._cdata)


def may_be_in_backward() -> bool:
    """Also true where either name is missing, and then no memory is kept."""
    return not (_storage_use_count and _graph_task) or _graph_task() != -1


_in_functorch = _find("_C._are_functorch_transforms_active")
_is_batched = _find("_C._functorch.is_batchedtensor")
_forward_ad = torch.autograd.forward_ad
_SEES_TRANSFORMS = bool(_in_functorch and _is_batched) and hasattr(_forward_ad, "_current_level")


def transforms_active(tensors: Sequence[Tensor] = ()) -> bool:
    """Whether `torch.func` or forward-mode differentiation may be at work.

    The compiler needs no help with `vmap`, so while it traces, mapped `tensors` do not count.
    """
    if not _SEES_TRANSFORMS:
        return not torch.compiler.is_compiling() and not torch.jit.is_tracing()
    if _in_functorch() and not (torch.compiler.is_compiling() and any(_is_batched(x) for x in tensors)):
        return True
    return _forward_ad._current_level >= 0


def in_func_transform() -> bool:
    """If torch does not tell, the answer is the one that leads to `torch.func`, which works anywhere."""
    return _in_functorch is None or bool(_in_functorch())


def outer_forward_mode() -> Any:
    """For a forward-mode rule: torch turns that mode off there, so an outer `jvp` would see zeros."""
    if not hasattr(_forward_ad, "_set_fwd_grad_enabled"):
        raise NotImplementedError(
            'with this torch, forward-mode derivatives need rtkernels.backend("reference")'
        )
    return _forward_ad._set_fwd_grad_enabled(True)


_tensor_keys, _thread_keys = _find("_C._dispatch_keys"), _find("_C._dispatch_tls_local_include_set")
_profiling, _autocasting = _find("_C._autograd._profiler_enabled"), _find("_C._is_any_autocast_enabled")
_has_kernel = _find("_C._dispatch_has_kernel_for_dispatch_key")
_INERT = "CPU CUDA BackendSelect ADInplaceOrView AutogradCPU AutogradCUDA AutocastCPU AutocastCUDA"
# Any other dispatch key, on a tensor or on the thread, means a mode, tracer, transform or lazy view.
try:
    _inert = [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)) for key in _INERT.split()]
    _OTHER_KEYS = ~functools.reduce(or_, _inert).raw_repr()  # type: ignore[attr-defined]
except AttributeError:
    _OTHER_KEYS = 0
# Without these, every call goes through the dispatcher.
SEES_DISPATCH = all([_OTHER_KEYS, _tensor_keys, _thread_keys, _profiling, _autocasting, _has_kernel])


def thread_needs_dispatcher(name: str) -> bool:
    if _thread_keys().raw_repr() & _OTHER_KEYS or _profiling() or transforms_active():
        return True
    return _autocasting() and any(_has_kernel(f"rtkernels::{name}", f"Autocast{x}") for x in ("CPU", "CUDA"))


def tensor_needs_dispatcher(tensor: Tensor) -> bool:
    return bool(_tensor_keys(tensor).raw_repr() & _OTHER_KEYS)


def holds_or_is_asserted(condition: Any) -> bool:
    """Reached only while compiling or exporting, so with a torch that has these."""
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    if not guard_or_true(condition):
        return False
    torch._check(condition)
    return True


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python layer, which serves only `torch.func`."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


_frames = _find("_C._dynamo.eval_frame")


def hidden_from_dynamo(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """After a graph break, dynamo would trace into the kernel, and free arrays known only by their address.

    `torch.compiler.disable` does this too, but imports dynamo, which takes seconds, and slows every call.
    """
    try:
        skip = _frames._FrameAction.SKIP
        _frames.set_code_exec_strategy(kernel.__code__, _frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return untraced(kernel)
    return kernel


_is_legacy_batched = _find("_C._functorch.is_legacy_batchedtensor")
HAS_LEGACY_VMAP, _MOST_LEGACY_LEVELS = bool(_is_legacy_batched), 64


def in_legacy_batch(tensors: Sequence[Tensor]) -> bool:
    """An autograd `Function` cannot see the history of such tensors, so the dispatcher unwraps them first."""
    return HAS_LEGACY_VMAP and not torch.compiler.is_compiling() and any(map(_is_legacy_batched, tensors))


def peel_legacy_batch(tensors: Sequence[Tensor]) -> tuple[int, list[Tensor | None]]:
    """One level of the older `vmap` behind `is_grads_batched`, and each tensor with that axis first.

    A tensor that is not mapped at that level gives None.
    """

    def peel(tensor: Tensor, level: int) -> Tensor | None:
        # The size is used only where the level is missing.
        none, one = (torch._remove_batch_dim(tensor, level, size, 0) for size in (0, 1))
        return one if len(none) == len(one) else None

    for level in range(1, _MOST_LEGACY_LEVELS):
        peeled = [peel(tensor, level) for tensor in tensors]
        if any(x is not None for x in peeled):
            return level, peeled
    raise RuntimeError("a batched gradient was used outside the call that made it")


def add_legacy_batch(tensor: Tensor, level: int) -> Tensor:
    return torch._add_batch_dim(tensor, 0, level)


def torchscript_export_opset() -> int:
    """The opset that `dynamo=False` is writing. 0 outside an export, or if torch does not tell."""
    state = _find("onnx._internal.torchscript_exporter._globals.GLOBALS") or _find("onnx._globals.GLOBALS")
    return getattr(state, "export_onnx_opset_version", 0) if torch.onnx.is_in_onnx_export() else 0


@functools.cache
def teach_onnx_exporter(translation_for: Callable[[str], Callable[..., Any] | None]) -> None:
    """Makes the default exporter's registry ask us about an operator that it lacks.

    The public ways fall short: `custom_translation_table` is one more argument to every export, and
    `torch.onnx.ops.symbolic` can write neither a Loop nor into a finished ExportedProgram. Nor would a
    registration in advance do, since the registry is made before the model's first call imports us.
    """
    try:
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        look_up = ONNXRegistry.get_decomps
    except (ImportError, AttributeError):
        raise RuntimeError("with this torch, rtkernels needs torch.onnx.export(..., dynamo=False)") from None

    @functools.wraps(look_up)
    def get_decomps(registry: Any, target: Any) -> Any:
        name = target.name() if getattr(target, "namespace", None) == "rtkernels" else ""
        if not look_up(registry, target) and (translate := translation_for(name)):
            registry.register_op(target, translate)
        return look_up(registry, target)

    ONNXRegistry.get_decomps = get_decomps  # type: ignore[method-assign,assignment]
