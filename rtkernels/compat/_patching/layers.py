"""Replaces the sampling code of one layer, and leaves other layers of its class alone.

A layer finds that code in one of three places. If it is the layer's `forward`, or a global function that
`forward` calls, the layer gets a subclass of its class. If it is in an attribute, the attribute is replaced.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from torch import Tensor, nn
from torch.jit import ScriptModule

from rtkernels.compat._patching import wrappers
from rtkernels.compat._patching.files import files_patched
from rtkernels.compat._patching.sampling import Sampling, is_replacement, package_of, replacement

_CORE_ATTRIBUTE = "ms_deformable_attn_core"
# transformers_modules holds the code that `trust_remote_code` loads.
_PACKAGES = ("transformers", "transformers_modules", "ultralytics", "rfdetr")


def restore_patched(original: Any) -> object:
    """For pickles: an empty patched object of the class `original`, or what replaces that function."""
    if isinstance(original, type):
        return object.__new__(_patched_class(original) or original)
    return _Core(ours) if (ours := replacement(original)) else original


restore_patched.__module__ = "rtkernels.compat"


class _Core:
    """A replacement in a layer's attribute. The bare function has the original's name, so cannot pickle."""

    def __init__(self, sample: Sampling) -> None:
        self.sample = sample

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.sample(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore_patched, (getattr(sys.modules[self.sample.__module__], self.sample.__name__),)


def _globals_read(function: object) -> dict[str, object]:
    if not isinstance(function, FunctionType):
        return {}
    scope = function.__globals__
    return {name: scope[name] for name in function.__code__.co_names if name in scope}


def _patched_forward(forward: Any) -> Callable[..., Any] | None:
    """A `forward` that samples on rtkernels, or None if this one does not sample."""
    if ours := replacement(forward):
        return ours
    swaps = {name: ours for name, read in _globals_read(forward).items() if (ours := replacement(read))}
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


def _keeping_patched(method: Callable[..., Any]) -> Callable[..., Any]:
    """A wrapper's method that builds networks: they run on rtkernels, and the one that it keeps is patched.

    The package's file is patched meanwhile, not the new layers, so that checkpoints hold nothing of ours.
    """

    @functools.wraps(method)
    def call(wrapper: object, *args: Any, **kwargs: Any) -> Any:
        kinds = {type(layer) for layer in wrappers.named_layers(wrapper).values() if is_patched(layer)}
        files = {base.__module__ for kind in kinds for base in kind.__mro__ if package_of(base) in _PACKAGES}
        try:
            with files_patched(sys.modules[name] for name in files):
                return method(wrapper, *args, **kwargs)
        finally:
            for layer in wrappers.named_layers(wrapper).values():
                patch_layer(layer)

    return call


@functools.cache
def _patched_class(original: type) -> type | None:
    """A subclass with the same name that runs on rtkernels, or None if `original` has nothing to replace."""
    if any("_unpatched_class" in vars(base) for base in original.__mro__):
        return None

    def reduce(thing: Any, protocol: int) -> tuple[Any, ...]:
        state = thing.__getstate__() if hasattr(original, "__getstate__") else vars(thing)
        return restore_patched, (original,), state

    members = {"_unpatched_class": original, "__reduce_ex__": reduce, "__module__": "rtkernels.compat"}
    if wrappers.is_wrapper(original):
        members |= {name: _keeping_patched(x) for name, x in wrappers.building_methods(original).items()}
        return type(original.__name__, (original,), members | wrappers.tracing_methods(original))
    if forward := _patched_forward(vars(original).get("forward")):
        # A method that is bound on an instance is pickled by its name, which in 0.1.0 was `_forward`.
        names = ("forward", "_forward") if is_replacement(forward) else ("forward",)
        return type(original.__name__, (original,), members | dict.fromkeys(names, forward))
    for base in original.__bases__:
        # Placed after the user's subclass, so that its `super().forward` arrives at ours.
        if patched_base := _patched_class(base):
            return type(original.__name__, (original, patched_base), members)
    return None


def _change_class(layer: nn.Module, patched: Any) -> Callable[[], None]:
    original = type(layer)
    # accelerate's hooks and the Hub's kernels keep a bound `forward` on the instance, hiding the class's.
    bound = {
        name: held
        for name in ("forward", "_old_forward")
        if isinstance(held := vars(layer).get(name), MethodType)
        and (held.__func__ is original.forward or is_replacement(patched.forward))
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
    original: type = type(layer)
    if is_patched(layer) or wrappers.is_wrapper(original):
        return None
    core = vars(layer).get(_CORE_ATTRIBUTE)
    if ours := replacement(core):
        setattr(layer, _CORE_ATTRIBUTE, _Core(ours))
        return functools.partial(setattr, layer, _CORE_ATTRIBUTE, core)
    patched = _patched_class(original)
    return _change_class(layer, patched) if patched else None


def patch_wrapper(wrapper: object) -> None:
    """Makes a wrapper whose layers are patched keep them so when it builds or traces a network."""
    kind: type = type(wrapper)
    if wrappers.is_wrapper(kind) and any(map(is_patched, wrappers.named_layers(wrapper).values())):
        wrapper.__class__ = _patched_class(kind) or kind


def restore_class(thing: object) -> None:
    """Gives a patched wrapper, or a layer that a wrapper has copied or built, its own class back."""
    thing.__class__ = vars(type(thing)).get("_unpatched_class", type(thing))


def is_patched(thing: object) -> bool:
    """By `patch`, or because its whole file is."""
    if hasattr(type(thing), "_unpatched_class"):
        return True
    if not isinstance(thing, nn.Module) or isinstance(thing, ScriptModule):
        return False
    forward, core = type(thing).forward, vars(thing).get(_CORE_ATTRIBUTE)
    used = (forward, core, *_globals_read(forward).values())
    return isinstance(core, _Core) or any(map(is_replacement, used))


def is_unserved(layer: nn.Module) -> bool:
    """Whether this is deformable attention from one of the packages, and runs its own sampling code."""
    return (
        wrappers.OFFSETS in layer._modules
        and any(package_of(kind) in _PACKAGES for kind in type(layer).__mro__)
        and not any(map(is_patched, layer.modules()))
    )
