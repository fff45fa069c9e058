"""`patch`, and the handle that it returns."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class Patch:
    """What one call of `patch` replaced. False if that was nothing; as a context manager, undoes on exit."""

    def __init__(self, undo_by_name: Mapping[str, Callable[[], None]]) -> None:
        self._undo_by_name = dict(undo_by_name)

    @property
    def replaced(self) -> tuple[str, ...]:
        """The layers that now sample on rtkernels, named as in `model.named_modules()`."""
        return tuple(self._undo_by_name)

    def undo(self) -> None:
        """Give the layers their own code back. Copies made of the patched model stay patched."""
        while self._undo_by_name:
            _, undo = self._undo_by_name.popitem()
            undo()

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


def patch(model: torch.nn.Module) -> Patch:
    """Move the deformable attention of a transformers model onto rtkernels, in place.

    Other models, of the same class too, are untouched, and so is the state dict. Warns if there is
    nothing to replace.
    """
    import torch

    from rtkernels.compat import _transformers

    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module (for a pipeline, its .model), got {type(model).__name__}"
        )
    undo_by_name = {
        name: undo for name, layer in model.named_modules() if (undo := _transformers.patch_layer(layer))
    }
    if not undo_by_name:
        if any(map(_transformers.is_patched, model.modules())):
            reason = "it already runs on rtkernels"
        else:
            reason = (
                "it has no deformable attention from transformers "
                "(for mmcv, detectron2 and research code, call rtkernels.compat.install())"
            )
        warnings.warn(f"rtkernels found nothing to replace in {type(model).__name__}: {reason}", stacklevel=2)
    return Patch(undo_by_name)
