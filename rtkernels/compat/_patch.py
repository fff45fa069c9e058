"""`patch`, and the handle that it returns."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any


class Patch:
    """What one call of `patch` replaced. False if that was nothing; as a context manager, undoes on exit."""

    def __init__(self, undo_by_name: Mapping[str, Callable[[], None]]) -> None:
        self._undo_by_name = dict(undo_by_name)
        self._skipped: tuple[str, ...] = ()
        self._last_steps: list[Callable[[], None]] = []

    @property
    def replaced(self) -> tuple[str, ...]:
        """The layers that now sample on rtkernels, named by their path from the model."""
        return tuple(self._undo_by_name)

    @property
    def skipped(self) -> tuple[str, ...]:
        """The deformable attention layers that rtkernels could not serve, and which keep their own code."""
        return self._skipped

    def undo(self) -> None:
        """Give the layers their own code back. Copies that you made of the patched model stay patched."""
        while self._undo_by_name:
            _, undo = self._undo_by_name.popitem()
            undo()
        while self._last_steps:
            self._last_steps.pop()()

    def __bool__(self) -> bool:
        return bool(self._undo_by_name)

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        if not self:
            return "Patch(nothing replaced)"
        return f"Patch(replaced {len(self.replaced)}: {', '.join(self.replaced)})"


def patch(model: Any) -> Patch:
    """Move a model's deformable attention onto rtkernels, in place.

    `model` is a module from transformers, ultralytics or rfdetr, or one of the last two's wrappers, such as
    `RTDETR` or `RFDETRNano`. Other models, of the same class too, are untouched, and so is the state dict.
    Warns if there is nothing to replace, or if there is deformable attention that rtkernels cannot serve.
    """
    import torch

    from rtkernels.compat._patching import layers, wrappers

    kind = type(model).__name__
    if not isinstance(model, torch.nn.Module) and not wrappers.is_from_wrapping_package(model):
        raise TypeError(
            "model must be a torch.nn.Module (for a pipeline, its .model) or from ultralytics or rfdetr, "
            f"got {kind}"
        )
    parts = [part for _, part in wrappers.named_parts(model)]
    named = wrappers.named_layers(model)
    earlier = weakref.WeakSet(filter(layers.is_patched, parts))
    handle = Patch({name: undo for name, layer in named.items() if (undo := layers.patch_layer(layer))})
    handle._skipped = tuple(name for name, layer in named.items() if layers.is_unserved(layer))

    def undo_wrappers() -> None:
        """A wrapper may since have copied its network to predict with, or have trained a new one."""
        for _, part in wrappers.named_parts(model):
            if wrappers.is_from_wrapping_package(part) and layers.is_patched(part) and part not in earlier:
                layers.restore_class(part)

    if handle:
        for part in parts:
            layers.patch_wrapper(part)
        handle._last_steps.append(undo_wrappers)
    traced = next((name for name, layer in named.items() if isinstance(layer, torch.jit.ScriptModule)), "")
    if handle.skipped:
        warnings.warn(
            f"rtkernels cannot serve these layers of {kind}, which keep their own code: "
            f"{', '.join(name or kind for name in handle.skipped)}. "
            "This version of their package samples in a way that rtkernels does not know",
            stacklevel=2,
        )
    elif traced.endswith("inference_model") and not earlier:
        warnings.warn(
            f"rtkernels cannot change {kind}'s {traced}, which is traced: patch first", stacklevel=2
        )
    elif not handle:
        reason = (
            "it already runs on rtkernels"
            if earlier
            else "it has no deformable attention from transformers, ultralytics or rfdetr "
            "(for mmcv, detectron2 and research code, call rtkernels.compat.install())"
        )
        warnings.warn(f"rtkernels found nothing to replace in {kind}: {reason}", stacklevel=2)
    return handle
