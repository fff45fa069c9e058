"""What is particular to `vmap` and `torch.func`. tests/conformance runs every operator through them."""

import pytest
import torch
from oracle import LEVELS, assert_close, attend, attention_inputs, pool, roi_inputs

import rtkernels
from rtkernels.torch import replay


def stacked(make, count=3):
    return [torch.stack(x) for x in zip(*[make() for _ in range(count)], strict=True)]


def test_per_sample_gradients_take_one_call_for_each_pass(monkeypatch):
    def loss(*inputs):
        return attend(*inputs).sin().sum()

    inputs, calls, run = stacked(attention_inputs), [], replay.run
    with rtkernels.backend("reference"):
        expected = [torch.func.grad(loss, (0, 1, 2))(*item) for item in zip(*inputs, strict=True)]
    monkeypatch.setattr(replay, "run", lambda *x: calls.append(x[0].name) or run(*x))
    found = torch.vmap(torch.func.grad(loss, (0, 1, 2)))(*inputs)
    assert_close(found, [torch.stack(x) for x in zip(*expected, strict=True)])
    assert calls == ["ms_deform_attn", "ms_deform_attn_backward"]


def test_an_axis_of_no_items():
    assert torch.vmap(pool)(*[x[:0] for x in stacked(roi_inputs)]).shape == (0, 6, 8, 3, 2)


def test_nms_refuses_vmap():
    with pytest.raises(NotImplementedError, match="length depends on the data"):
        torch.vmap(lambda x: rtkernels.nms_rotated(x, x[:, 0], 0.5)[1])(torch.rand(2, 4, 5))


def test_the_registered_operators_can_be_mapped_too():
    operators, (value, *samples), (features, rois) = torch.ops.rtkernels, attention_inputs(), roi_inputs()
    sizes, scales = [side for level in LEVELS for side in level], torch.tensor([1.0, -2.0])
    found = [
        torch.vmap(
            lambda s: operators.ms_deform_attn(value * s, None, sizes, *samples, [], "bilinear", "auto")
        ),
        torch.vmap(
            lambda s: operators.roi_align_rotated(
                [features * s], rois, 3, 2, [1.0], 0, True, False, 56, False, "auto"
            )
        ),
    ]
    expected = [torch.stack([x, -2 * x]) for x in (attend(value, *samples), pool(features, rois))]
    assert_close([function(scales) for function in found], expected)


@pytest.mark.parametrize("mapped", [False, True], ids=["grad", "vmap"])
def test_transforms_under_compile(mapped):
    value, *samples = attention_inputs()
    function = (torch.vmap if mapped else torch.func.grad)(lambda x: attend(x, *samples).sin().sum())
    given = torch.stack([value, -value]) if mapped else value
    assert_close([torch.compile(function, fullgraph=mapped, backend="aot_eager")(given)], [function(given)])
