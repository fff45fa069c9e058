"""The sampling functions of other packages that we know, and what replaces each.

Every model family carries its own copy of the code. A copy is recognised by its package, its name and the
parameters that we read, so a new family or a new optional parameter needs no entry here.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

from torch import Tensor

from rtkernels._api import ms_deform_attn
from rtkernels.arrays.recording import is_recording
from rtkernels.arrays.untraced import run_while_tracing
from rtkernels.onnx._form import current_form
from rtkernels.runtime import route

Sampling = Callable[..., Tensor]
_Shapes = Tensor | Sequence[tuple[int, int]]
_METHODS = {"default": "bilinear", "discrete": "discrete"}


def attend(
    value: Tensor, value_spatial_shapes: _Shapes, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    """The four-argument form, which mmcv and GroundingDINO also have."""
    return ms_deform_attn(value, value_spatial_shapes, sampling_locations, attention_weights)


def _attend_as_module(
    value: Tensor,
    value_spatial_shapes_list: _Shapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    self: object = None,
    value_spatial_shapes: object = None,
    level_start_index: object = None,
    im2col_step: object = None,
) -> Tensor:
    """The parameters with a default are those that we know to have no effect."""
    return ms_deform_attn(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def _attend_v2(
    value: Tensor,
    value_spatial_shapes: _Shapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
) -> Tensor:
    if method == "discrete":
        # The original gives them no gradient. A gradient of zero would make an optimiser decay the offsets.
        sampling_locations = sampling_locations.detach()
    return ms_deform_attn(
        value,
        value_spatial_shapes,
        sampling_locations,
        attention_weights,
        points_per_level=num_points_list,
        method=_METHODS.get(method, method),
    )


def _attend_ultralytics(
    value: Tensor, value_spatial_shapes: _Shapes, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    """Levels and points may share an axis, in the locations, the weights or both."""
    if sampling_locations.dim() == 5:
        sampling_locations = sampling_locations.unflatten(3, (len(value_spatial_shapes), -1))
    weights = attention_weights.reshape_as(sampling_locations[..., 0])
    return ms_deform_attn(value, value_spatial_shapes, sampling_locations, weights)


def _attend_rfdetr(
    value: Tensor,
    value_spatial_shapes: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    value_spatial_shapes_hw: _Shapes | None = None,
) -> Tensor:
    """`value` is [B, H, D, S]."""
    shapes = value_spatial_shapes if value_spatial_shapes_hw is None else value_spatial_shapes_hw
    return _attend_ultralytics(value.permute(0, 3, 1, 2), shapes, sampling_locations, attention_weights)


_OURS: dict[tuple[str, str], Sampling] = {
    ("transformers", "MultiScaleDeformableAttention.forward"): _attend_as_module,
    ("transformers", "multi_scale_deformable_attention"): attend,
    ("transformers", "multi_scale_deformable_attention_v2"): _attend_v2,
    ("ultralytics", "multi_scale_deformable_attn_pytorch"): _attend_ultralytics,
    ("rfdetr", "ms_deform_attn_core_pytorch"): _attend_rfdetr,
}


def package_of(thing: Any) -> str:
    """Of a class or a function."""
    return str(thing.__module__).partition(".")[0]


@run_while_tracing
def _records_original() -> bool:
    """A trace or an export gets the package's own code, since every converter was tested with that.

    It gets our operator when the user has chosen a form, a backend, a sampler or a variant.
    """
    return is_recording() and current_form.get(None) is None and route.current.route == route.DEFAULT


def _is_default(given: object, default: object) -> bool:
    return given is default or (isinstance(given, (int, float, str)) and given == default)


def is_replacement(function: object) -> bool:
    return isinstance(function, FunctionType) and "_runs_on_rtkernels" in vars(function)


def replacement(function: Any) -> Sampling | None:
    """What takes the place of `function`, or None if that is no sampling function that we can serve."""
    if is_replacement(function):
        return function
    ours = isinstance(function, FunctionType) and _OURS.get((package_of(function), function.__qualname__))
    return _replacement(function, ours) if ours else None


@functools.cache
def _replacement(original: FunctionType, ours: Sampling) -> Sampling | None:
    theirs, known = (inspect.signature(function).parameters for function in (original, ours))
    positional = tuple(name for name, p in theirs.items() if p.kind <= p.POSITIONAL_OR_KEYWORD)
    defaults = {name: p.default for name, p in theirs.items() if p.default is not p.empty}
    named = {name for name, p in theirs.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    needed = {name for name, p in known.items() if p.default is p.empty}
    if not (named - defaults.keys() <= known.keys() and needed <= named):
        return None
    understood = tuple(known)
    label = f"{package_of(original)}'s {original.__qualname__}"

    @functools.wraps(original)
    def sample(*args: Any, **kwargs: Any) -> Tensor:
        if _records_original():
            return original(*args, **kwargs)
        given = {**defaults, **dict(zip(positional, args, strict=False)), **kwargs}
        # A parameter that we do not know is harmless for as long as it has its default.
        unknown = [
            name
            for name, argument in given.items()
            if name not in understood and not (name in defaults and _is_default(argument, defaults[name]))
        ]
        if unknown or len(args) > len(positional):
            warnings.warn(
                f"rtkernels cannot serve {label} with this value of {', '.join(unknown) or '*args'}, "
                "so the layer runs its own code",
                stacklevel=2,
            )
            return original(*args, **kwargs)
        return ours(**{name: argument for name, argument in given.items() if name in understood})

    vars(sample)["_runs_on_rtkernels"] = True
    return sample
