import numpy as np
import pytest
import sympy
import torch
from lab_helpers import ATTENTION
from PIL import Image

import rtkernels
from rtkernels import lab
from rtkernels.ops.attention.record import Attention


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


def one_query(locations, weights):
    locations = torch.tensor(locations).view(1, 1, 1, 1, -1, 2)
    return torch.zeros(1, 12, 1, 1), [(3, 4)], locations, torch.tensor(weights).view(locations.shape[:5])


def test_a_negative_weight_is_a_triangle_of_its_size():
    figure = lab.show_points(np.zeros((3, 4)), one_query([[0.1, 0.1], [np.nan, 0], [0.5, 0.5]], [1.0, 1, -1]))
    (dots,) = figure.axes[0].collections
    assert [len(path.vertices) == 4 for path in dots.get_paths()] == [False, True]
    assert dots.get_sizes()[0] == dots.get_sizes()[1]
    assert [text.get_text() for text in figure.legends[0].texts] == ["head 0", "negative weight"]


def test_a_point_outside_is_drawn_where_it_reads_or_else_counted():
    def drawn(inputs, **options):
        axes = lab.show_points(np.zeros((3, 4)), inputs, **options).axes[0]
        return axes.collections[0].get_offsets().tolist(), axes.get_xlabel()

    arguments = one_query([[1.25, 0.5], [-0.25, 1.5]], [1.0, 1])
    assert drawn(arguments)[1] == "2 of 2 points lie outside"
    assert drawn(arguments, border=("reflect", "clamp")) == ([[0.75, 0.5], [0.25, 1]], "")
    wrapped = [[0.25, 0.5], [0.75, 1.5]], "1 of 2 points lie outside"
    with lab.Sampler(lambda d: 1 - d, 1, ("wrap", "zeros")), lab.capture() as calls:
        rtkernels.ms_deform_attn(*arguments)
        assert drawn(arguments) == wrapped
    assert drawn(calls[0]) == wrapped


def test_hundreds_of_queries_get_a_colour_bar_in_place_of_a_legend():
    call = Attention(queries=300).call()
    figure = lab.show_points(np.zeros((3, 4)), call.map(torch.abs, (3,)), query=range(300))
    (dots,) = figure.axes[0].collections
    np.testing.assert_allclose(dots.get_offsets(), call.args[2][0, :, :, 0].reshape(-1, 2))
    assert dots.get_array().reshape(300, -1)[:, -1].tolist() == list(range(300))
    assert not figure.legends and figure.axes[-1].get_ylabel() == "query"


def test_show_boxes_says_what_it_leaves_out():
    rois = torch.tensor([[0, 4, 4, 3, 3, 0.0]] * 11 + [[1, 4, 4, 3, 3, 0.0]] * 2)
    note = lab.show_boxes(torch.zeros(2, 1, 8, 8), rois, 2).axes[0].get_xlabel()
    assert note == "crops of the first 8 of 11 boxes; not drawn: 2 in other images"
    assert not lab.show_boxes(torch.zeros(8, 8), rois[:8], 2).axes[0].get_xlabel()


def test_a_filters_picture_has_its_profile_and_footprint():
    profile, footprint = lab.show_filter("linear", at=(0.25, 0.5)).axes[:2]
    distance, weight = profile.lines[-1].get_data()
    np.testing.assert_allclose(weight, (1 - abs(distance)).clip(0), atol=1e-12)
    np.testing.assert_allclose(footprint.images[0].get_array(), [[0.375, 0.125]] * 2)
    with pytest.raises(ValueError, match="filter is 'lanczos'"):
        lab.show_filter("lanczos")


def test_a_samplers_picture_follows_its_parameters_and_normalisation():
    gaussian = lab.Sampler(lambda d, s: sympy.exp(-((d / s) ** 2) / 2), 2, "wrap", normalize=True)
    widths = torch.tensor([0.5, 2.0], requires_grad=True)
    profile, footprint = lab.show_filter(gaussian, [widths], at=(0.25, 0.5)).axes[:2]
    across, down = (np.exp(-2 * (np.arange(-1, 3) - at) ** 2) for at in (0.25, 0.5))
    expected = np.outer(down / down.sum(), across / across.sum())
    np.testing.assert_allclose(footprint.images[0].get_array(), expected, 1e-9)
    narrow, wide = (line.get_ydata().max() for line in profile.lines[-2:])
    assert narrow > 2 * wide
