import numpy as np
import pytest
import torch
from lab_helpers import ATTENTION
from PIL import Image

import rtkernels
from rtkernels import lab
from rtkernels.testing.operators.attention import Attention


@pytest.mark.parametrize(("aligned", "clockwise"), [(True, False), (False, True)])
def test_a_boxs_dots_are_where_the_operator_samples(aligned, clockwise):
    y, x = torch.meshgrid(torch.arange(40.0), torch.arange(60.0), indexing="ij")
    ramps, rois = torch.stack([x, y, x])[None] / 64, torch.tensor([[0, 60, 40, 30, 12, 0.6]])
    arguments = rois, (2, 3), 0.5, 1, aligned, clockwise
    overview, crop = lab.show_boxes(ramps, *arguments).axes
    with rtkernels.backend("reference"):
        expected = rtkernels.roi_align_rotated(ramps, *arguments)[0].permute(1, 2, 0).numpy()
    np.testing.assert_allclose(
        overview.collections[0].get_offsets(), 64 * expected[..., :2].reshape(-1, 2), 1e-5
    )
    np.testing.assert_allclose(crop.images[0].get_array(), expected, 1e-5)


def test_points_are_drawn_level_by_level_with_areas_for_weights():
    arguments = ATTENTION.call().args
    figure = lab.show_points(lab.photo(longest_side=64), arguments, query=4)
    for level, axes in enumerate(figure.axes):
        assert axes.images[0].get_array().shape[:2] == ATTENTION.levels[level]
        for head, dots in enumerate(axes.collections):
            np.testing.assert_allclose(dots.get_offsets(), arguments[2][0, 4, head, level])
            assert dots.get_sizes().argmax() == arguments[3][0, 4, head, level].argmax()
    assert len(figure.axes) == 2
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_fused_calls_points_are_drawn_where_they_lie():
    call = Attention(form="fused points").call()
    dots = lab.show_points(Image.new("RGB", (9, 7)), call, query=[0, 2]).axes[1].collections[1]
    expected = call.args[2][0, 2, 1] + call.args[3][0, 2, :, 1] / torch.tensor([4, 2])
    np.testing.assert_allclose(dots.get_offsets(), expected.reshape(-1, 2), atol=1e-6)


def test_odd_input_is_drawn_or_refused_clearly():
    assert len(lab.show_boxes(np.zeros((5, 6), np.uint8), np.zeros((0, 6)), 2).axes) == 1
    with pytest.raises(IndexError, match="9 queries"):
        lab.show_points(np.zeros((5, 6)), ATTENTION.call(), query=9)
    with pytest.raises(ValueError, match="rois has shape"):
        lab.show_boxes(np.zeros((5, 6)), np.zeros((1, 5)), 2)
