"""What to check and time on: standard workloads, a user's arguments, or calls captured from a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rtkernels._measure.workloads import WORKLOADS, Call, rotated_boxes
from rtkernels.lab._operators import FAMILY_OF, Family
from rtkernels.runtime import emulator
from rtkernels.runtime.launch import Kernel

_WORKLOADS: dict[str, Callable[[], Call]] = {
    **WORKLOADS,
    "iou": lambda: Call("box_iou_rotated", (rotated_boxes(2048), rotated_boxes(2048, seed=1))),
    "nms": lambda: Call("nms_rotated", (rotated_boxes(2048), rotated_boxes(2048, seed=1)[:, 0] / 1024, 0.1)),
}
_DIFFERENTIABLE = {
    "ms_deform_attn": (0, 2, 3),
    "ms_deform_attn_fused": (0, 2, 3, 4),
    "roi_align_rotated": (0,),
    "multi_level_roi_align_rotated": (0,),
}


def as_tensor(argument: Any) -> Any:
    """A copy of a torch, NumPy or CuPy array, or of each in a list. Anything else is given back."""
    if isinstance(argument, list):
        return [as_tensor(item) for item in argument]
    if isinstance(argument, np.ndarray):
        return torch.from_numpy(argument.copy("K"))
    if isinstance(argument, Tensor):
        return argument.detach().clone()
    return torch.from_dlpack(argument).clone() if hasattr(argument, "__dlpack__") else argument


def make_call(function: str, args: Sequence[Any], kwargs: dict[str, Any] | None = None) -> Call:
    """`function` is empty for a user's own, all of whose floating-point arrays may have gradients."""
    args, kwargs = tuple(map(as_tensor, args)), kwargs or {}
    differentiable = _DIFFERENTIABLE.get(function, ())
    if kwargs.get("box_grad") or (function == "box_iou_rotated" and args[3:4] == (True,)):
        differentiable = (0, 1)
    elif not function:
        differentiable = tuple(
            i for i, x in enumerate(args) if isinstance(x, Tensor) and x.is_floating_point()
        )
    return Call(function, args, kwargs, differentiable)


def _public_call(operator: str, args: Sequence[Any]) -> Call:
    """From a registered operator's arguments, without the route."""
    if operator.startswith("ms_deform_attn"):
        value, shapes, sizes, *rest = args
        sizes = sizes if shapes is None else shapes.flatten().tolist()
        levels = tuple(zip(sizes[::2], sizes[1::2], strict=True))
        if operator == "ms_deform_attn_fused":
            return make_call(operator, (value, levels, *rest))
        locations, weights, points, method = rest
        kwargs = {"points_per_level": points} if points else {}
        kwargs |= {} if method == "bilinear" else {"method": method}
        return make_call(operator, (value, levels, locations, weights), kwargs)
    if operator == "roi_align_rotated":
        features, rois, height, width, scales, *settings, finest_scale, box_grad = args
        kwargs = {"box_grad": True} if box_grad else {}
        if len(features) == 1:
            return make_call(operator, (features[0], rois, (height, width), scales[0], *settings), kwargs)
        args = list(features), rois, (height, width), scales, *settings
        return make_call(f"multi_level_{operator}", args, kwargs | {"finest_scale": finest_scale})
    return make_call(operator, args)


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        self.calls: list[Call] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if getattr(function, "namespace", None) == "rtkernels":
            operator = function.name().removeprefix("rtkernels::")
            if operator in FAMILY_OF:
                self.calls.append(_public_call(operator, args[:-1]))
        return result


@contextmanager
def capture() -> Iterator[list[Call]]:
    """`with lab.capture() as calls: model(x)` keeps a copy of each operator call on torch tensors.

    A call has `.function`, `.args` and `.kwargs`. `check`, `bench`, `tune` and `show_points` take them.
    """
    with _Recorder() as recorder:
        yield recorder.calls


def workloads_for(inputs: Any, families: Sequence[Family], function: str) -> dict[str, list[Call]]:
    """By label, the calls that are timed together. A tuple holds the arguments of `function`."""
    workloads: dict[str, list[Call]] = {}
    items = inputs if isinstance(inputs, list) else [inputs]
    for item in items:
        if isinstance(item, str):
            if item not in _WORKLOADS:
                raise ValueError(f"there is no workload {item!r}; expected one of {', '.join(_WORKLOADS)}")
            workloads[item] = [call := _WORKLOADS[item]()]
            if FAMILY_OF[call.function] not in families:
                raise ValueError(f"the workload {item!r} calls {call.function}, which is not being compared")
        elif isinstance(item, tuple):
            workloads[f"inputs {len(workloads) + 1}" if len(items) > 1 else "inputs"] = [
                make_call(function, item)
            ]
        elif not isinstance(item, Call):
            raise TypeError(
                f"inputs holds a {type(item).__name__}; expected a workload's name, a tuple of arguments, "
                "or captured calls"
            )
        elif (family := FAMILY_OF.get(item.function)) in families or not (family or families):
            workloads.setdefault(f"captured {family.name}" if family else "inputs", []).append(item)
    if not workloads:
        raise ValueError(f"inputs holds no call of {function or 'this function'}")
    return workloads


def runner(call: Call, function: Callable[..., Any] | None, backward: bool) -> Callable[[], Any]:
    """Makes the call; with `backward`, gives the output and then the gradients."""
    if not backward or not call.differentiable:
        return partial(call.run, function)
    call = call.map(lambda x: x.detach().requires_grad_(), call.differentiable)
    incoming: list[Tensor] = []

    @torch.enable_grad()
    def step() -> list[Tensor]:
        output = call.run(function)
        outputs = list(output) if isinstance(output, (list, tuple)) else [output]
        ends = [x for x in outputs if x.requires_grad]
        if not incoming:
            random = torch.Generator().manual_seed(2)
            incoming.extend(torch.empty_like(x).copy_(torch.randn(x.shape, generator=random)) for x in ends)
        return [*outputs, *torch.autograd.grad(ends, call.leaves(), incoming, materialize_grads=True)]

    return step


def launched_kernels(call: Call, function: Callable[..., Any] | None, backward: bool) -> list[Kernel]:
    """What a call would run in the emulator, without running it there."""
    with emulator.dry_run() as launches:
        runner(call, function, backward)()
    return list(dict.fromkeys(kernel for kernel, _ in launches))


def fewer_rows(call: Call) -> Iterator[Call]:
    """Each half of a call's queries or boxes."""
    family = FAMILY_OF.get(call.function)
    if family is None or family.name not in ("attention", "roi_align"):
        return
    axis, positions = (1, tuple(range(2, len(call.args)))) if family.name == "attention" else (0, (1,))
    if call.args[positions[0]].shape[axis] > 1:
        for half in (0, 1):
            yield call.map(lambda x, half=half: x.chunk(2, axis)[half], positions)  # type: ignore[misc]
