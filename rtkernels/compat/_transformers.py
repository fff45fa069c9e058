"""Deformable attention in transformers, ultralytics and rfdetr, replaced for one layer or for a whole file.

Each family carries its own copy of the sampling code, in one of three places: the `forward` of a small
module, a global function, or a function kept in an attribute. A copy is recognised by its name and
parameters, so a new family that copies one needs no entry here, and one that changes it is left alone.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from rtkernels._api import ms_deform_attn

_Shapes = Tensor | Sequence[tuple[int, int]]
_METHODS = {"default": "bilinear", "discrete": "discrete"}
_CORE_ATTRIBUTE = "ms_deformable_attn_core"


def _forward(
    self: nn.Module,
    value: Tensor,
    value_spatial_shapes: Tensor,
    value_spatial_shapes_list: _Shapes,
    level_start_index: Tensor,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    im2col_step: int,
) -> Tensor:
    return ms_deform_attn(value, value_spatial_shapes_list, sampling_locations, attention_weights)


# A method that is bound on an instance is pickled by this name, and looked up on the layer's class.
_forward.__name__ = "forward"


def attend(
    value: Tensor, value_spatial_shapes: _Shapes, sampling_locations: Tensor, attention_weights: Tensor
) -> Tensor:
    """The four-argument form, which mmcv and GroundingDINO also have."""
    return ms_deform_attn(value, value_spatial_shapes, sampling_locations, attention_weights)


# Pickled models name this function and `_new_patched_layer`: both must keep their names and this file.
def _attend_v2(
    value: Tensor,
    value_spatial_shapes: _Shapes,
    sampling_locations: Tensor,
    attention_weights: Tensor,
    num_points_list: Sequence[int],
    method: str = "default",
) -> Tensor:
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


_REPLACEMENTS: dict[tuple[str, str], Callable[..., Tensor]] = {
    ("transformers", "MultiScaleDeformableAttention.forward"): _forward,
    ("transformers", "multi_scale_deformable_attention"): attend,
    ("transformers", "multi_scale_deformable_attention_v2"): _attend_v2,
    ("ultralytics", "multi_scale_deformable_attn_pytorch"): _attend_ultralytics,
    ("rfdetr", "ms_deform_attn_core_pytorch"): _attend_rfdetr,
}


def _replacement(function: object) -> Callable[..., Tensor] | None:
    """Ours for `function`, if that is one of the copies."""
    if not isinstance(function, FunctionType):
        return None
    ours = _REPLACEMENTS.get((str(function.__module__).partition(".")[0], function.__qualname__))
    if ours is None:
        return None
    known, theirs = list(inspect.signature(ours).parameters), list(inspect.signature(function).parameters)
    # Early releases of rfdetr lack the last parameter.
    return ours if theirs == known or (ours is _attend_rfdetr and theirs == known[:-1]) else None


def _globals_read(function: object) -> dict[str, object]:
    if not isinstance(function, FunctionType):
        return {}
    scope = function.__globals__
    return {name: scope[name] for name in function.__code__.co_names if name in scope}


def _patched_forward(forward: Any) -> Callable[..., Any] | None:
    """A `forward` that samples on rtkernels, or None if this one does not sample."""
    if ours := _replacement(forward):
        return ours
    swaps = {name: ours for name, read in _globals_read(forward).items() if (ours := _replacement(read))}
    if not swaps:
        return None
    # The same code over its own copy of the globals, since the file's globals serve every model.
    scope = forward.__globals__ | swaps
    # torch.compile would follow the name back to the file, and read the globals from there.
    del scope["__name__"]
    copy = FunctionType(
        forward.__code__.replace(), scope, forward.__name__, forward.__defaults__, forward.__closure__
    )
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


@functools.cache
def _patched_class(original: type) -> type | None:
    """A subclass with the same name that samples on rtkernels, or None if `original` does not sample."""
    if any("_unpatched_class" in vars(base) for base in original.__mro__):
        return None

    def reduce(layer: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _new_patched_layer, (original,), layer.__getstate__()

    members = {"_unpatched_class": original, "__reduce_ex__": reduce, "__module__": __name__}
    if forward := _patched_forward(vars(original).get("forward")):
        names = ("forward", "_forward") if forward is _forward else ("forward",)  # 0.1.0 pickled the second
        return type(original.__name__, (original,), members | dict.fromkeys(names, forward))
    for base in original.__bases__:
        # Placed after the user's subclass, so that its `super().forward` arrives at ours.
        if patched_base := _patched_class(base):
            return type(original.__name__, (original, patched_base), members)
    return None


def _new_patched_layer(original: type) -> object:
    return object.__new__(_patched_class(original) or original)


def _change_class(layer: nn.Module, patched: Any) -> Callable[[], None]:
    original = type(layer)
    # accelerate's hooks and the Hub's kernels keep a bound `forward` on the instance, hiding the class's.
    bound = {
        name: held
        for name in ("forward", "_old_forward")
        if isinstance(held := vars(layer).get(name), MethodType)
        and (held.__func__ is original.forward or patched.forward is _forward)
    }
    layer.__class__ = patched
    vars(layer).update(dict.fromkeys(bound, MethodType(patched.forward, layer)))

    def undo() -> None:
        layer.__class__ = original
        for name in ("forward", "_old_forward"):  # a hook may have come or gone since
            if getattr(vars(layer).get(name), "__func__", None) is patched.forward:
                own = bound.get(name) or next(iter(bound.values()), MethodType(original.forward, layer))
                setattr(layer, name, own)

    return undo


def patch_layer(layer: nn.Module) -> Callable[[], None] | None:
    """Move one layer onto rtkernels. Returns what undoes that, or None if there was nothing to move."""
    core = vars(layer).get(_CORE_ATTRIBUTE)
    if ours := _replacement(core):
        setattr(layer, _CORE_ATTRIBUTE, ours)
        return functools.partial(setattr, layer, _CORE_ATTRIBUTE, core)
    original: type = type(layer)
    patched = _patched_class(original)
    return _change_class(layer, patched) if patched else None


def unpatch_copy(layer: nn.Module) -> None:
    """Gives a copy of a patched layer its own class back."""
    layer.__class__ = vars(type(layer)).get("_unpatched_class", type(layer))


def is_patched(layer: nn.Module) -> bool:
    forward = vars(type(layer)).get("forward") if isinstance(layer, ScriptModule) else type(layer).forward
    used = (forward, vars(layer).get(_CORE_ATTRIBUTE), *_globals_read(forward).values())
    return hasattr(layer, "_unpatched_class") or any(
        function is ours for function in used for ours in _REPLACEMENTS.values()
    )


def patch_modeling_file(module: ModuleType) -> None:
    """Move every model of one family onto rtkernels, for the rest of the process."""
    for name, member in list(vars(module).items()):
        if ours := _replacement(member):
            setattr(module, name, ours)
        elif isinstance(member, type) and (ours := _replacement(vars(member).get("forward"))):
            member.forward = ours  # type: ignore[attr-defined]
