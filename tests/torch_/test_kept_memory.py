"""Large CPU results reuse memory, and stay ordinary tensors."""

import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rtkernels
from rtkernels.torch import kept_memory, memory, private

pytestmark = pytest.mark.skipif(private.may_be_in_backward(), reason="this torch has no count of users")
COUNT = kept_memory.LEAST_BYTES // 4


@pytest.fixture(autouse=True)
def nothing_kept():
    kept_memory.release()


def filled(number, count=COUNT):
    return memory.allocate((count,), (1,), torch.float32, None).fill_(number)


def test_a_freed_result_is_used_again():
    filled(7)
    assert (memory.allocate((2, COUNT // 2), (1, 2), torch.float32, None) == 7).all()
    assert len(kept_memory._blocks) == 1


HOLDERS = {
    "itself": (lambda x: x, lambda x: x),
    "view": (lambda x: x[5:], lambda x: x),
    "detached": (torch.Tensor.detach, lambda x: x),
    "numpy": (torch.Tensor.numpy, torch.from_numpy),
    "dlpack": (np.from_dlpack, torch.tensor),
    "storage": (torch.Tensor.untyped_storage, lambda x: torch.empty(0).set_(x)),
    "autograd": (
        lambda x: x * torch.ones(COUNT, requires_grad=True),
        lambda x: x.grad_fn._saved_self,
    ),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_whatever_holds_a_result_keeps_its_values(holder):
    hold, read = HOLDERS[holder]
    held = hold(filled(1))
    filled(2)
    assert (read(held) == 1).all()


CHANGES = {
    "grown": lambda x: x.resize_(3 * COUNT).fill_(5),
    "emptied": lambda x: x.untyped_storage().resize_(0),
    "shared": torch.Tensor.share_memory_,
    "numpy": torch.Tensor.numpy,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_storage_is_let_go(change):
    CHANGES[change](filled(1))
    old = weakref.ref(kept_memory._blocks[0])
    result = filled(2)
    assert old() is None and not result.is_shared() and result.untyped_storage().nbytes() == 4 * COUNT
    assert (result.resize_(2 * COUNT)[:COUNT] == 2).all()


def test_a_saved_result_has_no_bytes_of_an_earlier_one():
    filled(1, 2 * COUNT)
    torch.save(filled(2), file := io.BytesIO())
    assert file.tell() < 4 * COUNT + 4096


@pytest.mark.parametrize("blocks", [0, 3])
def test_what_is_kept_is_bounded(monkeypatch, blocks):
    monkeypatch.setattr(kept_memory, "_MOST_BYTES", limit := blocks * 5 * COUNT)
    results = [filled(step, COUNT + step % 5) for step in range(12)]
    assert [x[0].item() for x in results] == list(range(12))
    assert len(kept_memory._blocks) == blocks and sum(x.size for x in kept_memory._blocks) <= limit


def test_threads_never_share_a_block():
    def stays(number):
        return all(bool((filled(number) == number).all()) for _ in range(20))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(stays, range(4)))


def test_autograd_still_adds_to_our_gradient_in_place():
    features, addresses = torch.ones(1, 8, 512, 512, requires_grad=True), []
    other = (features * 2).sum()
    crops = rtkernels.roi_align_rotated(features, torch.tensor([[0.0, 9, 9, 4, 4, 0]]), 2)
    crops.grad_fn.register_hook(
        lambda found, _: addresses.extend(x.data_ptr() for x in found if x is not None)
    )
    assert torch.autograd.grad(other + crops.sum(), features)[0].data_ptr() in addresses


def test_a_result_of_inference_mode_leaves_no_mark():
    with torch.inference_mode():
        filled(1)
    assert not filled(2).requires_grad_().is_inference()
