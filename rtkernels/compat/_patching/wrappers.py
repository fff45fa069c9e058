"""The wrappers of ultralytics and rfdetr, such as `RTDETR`: where they keep networks, and make new ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from rtkernels.compat._patching.sampling import package_of
from rtkernels.onnx import export_as

# Every deformable attention layer has a submodule of this name, however it samples.
OFFSETS = "sampling_offsets"

_PACKAGES = ("ultralytics", "rfdetr")
_WRAPPERS = ("ultralytics.engine.model.Model", "rfdetr.detr.RFDETR")
# Both predict with a copy of the network that is no submodule: through `predictor`, or as `inference_model`.
_HOLDERS = ("model", "predictor", "backend", "inference_model", "_native_model")
# These build a new network, which no patch of the wrapper's own layers reaches.
_BUILDING_METHODS = ("train", "evaluate")
# These trace the network in order to run it in this process, which is no export.
_TRACING_METHODS = ("inference", "optimize_for_inference")


def is_from_wrapping_package(thing: object) -> bool:
    return any(package_of(kind) in _PACKAGES for kind in type(thing).__mro__)


def is_wrapper(kind: type) -> bool:
    return any(f"{base.__module__}.{base.__qualname__}" in _WRAPPERS for base in kind.__mro__)


def building_methods(wrapper: type) -> dict[str, Callable[..., Any]]:
    return {name: getattr(wrapper, name) for name in _BUILDING_METHODS if hasattr(wrapper, name)}


def tracing_methods(wrapper: type) -> dict[str, Callable[..., Any]]:
    """Versions whose traces hold our operator."""
    names = [name for name in _TRACING_METHODS if hasattr(wrapper, name)]
    return {name: export_as("standard")(getattr(wrapper, name)) for name in names}


def named_parts(model: object, prefix: str = "", seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """The model's layers and whatever holds them, each once, named by the attributes that lead to it."""
    seen = set() if seen is None else seen
    parts = model.named_modules(prefix=prefix) if isinstance(model, nn.Module) else [(prefix, model)]
    for name, part in parts:
        if id(part) in seen:
            continue
        seen.add(id(part))
        yield name, part
        if is_from_wrapping_package(part):
            for attribute in _HOLDERS:
                yield from named_parts(vars(part).get(attribute), f"{name}.{attribute}".lstrip("."), seen)


def named_layers(model: object) -> dict[str, nn.Module]:
    return {name: part for name, part in named_parts(model) if isinstance(part, nn.Module)}
