"""Checks that need `install()`, which lasts as long as its process.

test_compat_installed.py runs them in a process of their own. By hand:

    rtkernels run -m pytest tests/compat/installed/check_*.py
"""

import sys

import pytest
import torch


@pytest.fixture
def take_cuda_branches(monkeypatch):
    """Call it to make the branches that choose a compiled operator, and only those, see CUDA tensors."""
    choosers = ("multi_scale_deform_attn", "losses.focal_loss", "GroundingDINO.ms_deform_attn")

    def asked_by_chooser(*_):
        return sys._getframe(1).f_globals.get("__name__", "").endswith(choosers)

    def take():
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(asked_by_chooser), raising=False)
        monkeypatch.setattr(torch.cuda, "is_available", asked_by_chooser)
        monkeypatch.setattr("mmcv.ops.multi_scale_deform_attn.IS_CUDA_AVAILABLE", True)

    return take
