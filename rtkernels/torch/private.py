"""Every private name of torch's that we use, each with what happens in a release that lacks it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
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
current_gpu = _find("_C._cuda_getDevice") or torch.cuda.current_device
empty_on_cpu = _find("_C._dynamo.guards._empty_strided_cpu")
empty_on_current_gpu = _find("_C._dynamo.guards._empty_strided_cuda")
# Compares types, dispatch keys, dtypes, devices, sizes and strides in one C++ call. None if missing.
TensorGuards = _find("_C._dynamo.guards.TensorGuards")
# Keeps the GPU busy for some cycles, so that a timing's launches queue up and leave no gaps.
keep_gpu_busy = _find("cuda._sleep") or (lambda cycles: None)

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


def checkpoints_around(stop_at: Any) -> Iterator[tuple[Any, str, bool]]:
    """The checkpoints on the call stack, from the innermost up to a frame that runs the code `stop_at`.

    Each is an object (None if we cannot find it), its attribute that recomputes, and whether it is doing so.
    """
    frame: Any = sys._getframe(1)
    found = False  # since the last call of `checkpoint` that we passed
    while frame and frame.f_code is not stop_at:
        name, variables = frame.f_code.co_name, frame.f_code.co_varnames
        if name in ("forward", "backward") and variables[:1] == ("ctx",):
            # The reentrant kind, which fairscale and DeepSpeed have copied.
            if hasattr(context := frame.f_locals.get("ctx"), "run_function"):
                found = True
                yield context, "run_function", name == "backward"
        elif frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            if name == "unpack_hook":
                yield None, "recompute_fn", True
            elif steps := frame.f_locals.get("gen"):
                found = True
                yield steps.gi_frame.f_locals.get("new_frame"), "recompute_fn", False
            if name == "checkpoint":
                if not found:
                    yield None, "recompute_fn", False
                found = False
        frame = frame.f_back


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
