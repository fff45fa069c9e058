"""Finds a model's layers, also in the networks that ultralytics' and rfdetr's wrappers keep to themselves."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

_PACKAGES = ("ultralytics", "rfdetr")
# Both predict with a copy of the network that is no submodule: through `predictor`, or as `inference_model`.
_HOLDERS = ("model", "predictor", "backend", "inference_model")


def is_wrapper(thing: object) -> bool:
    return any(kind.__module__.partition(".")[0] in _PACKAGES for kind in type(thing).__mro__)


def named_layers(
    model: object, prefix: str = "", seen: set[int] | None = None
) -> Iterator[tuple[str, nn.Module]]:
    """Each once, named by the attributes that lead to it."""
    seen = set() if seen is None else seen
    for name, part in (
        model.named_modules(prefix=prefix) if isinstance(model, nn.Module) else [(prefix, model)]
    ):
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, nn.Module):
            yield name, part
        if is_wrapper(part):
            for attribute in _HOLDERS:
                yield from named_layers(vars(part).get(attribute), f"{name}.{attribute}".lstrip("."), seen)
