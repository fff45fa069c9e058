"""Hulls, rectangles and points inside, against shapely."""

import math

import numpy as np
import pytest
import shapely
import torch
from polygon_cases import assert_near, hulls, lattice_rows, outlines, random_rows, ratios

from rtkernels import _api


def nearly_in_line(count, points=4):
    """A lattice, turned and moved, so that rounding decides which side of a line a point is on."""
    turned = torch.view_as_complex(lattice_rows(count, points).unflatten(1, (-1, 2))) * (0.7 + 0.3j) + 0.1
    return torch.view_as_real(turned).flatten(1)


def run(function, device, *rows):
    return function(*(x.to(device) for x in rows)).cpu()


def shapelys_giou(sets, targets):
    first, second = hulls(sets), outlines(targets)
    union = shapely.area(first) + shapely.area(second) - shapely.area(shapely.intersection(first, second))
    return (
        ratios(first, second)
        + torch.from_numpy(union / shapely.area(hulls(torch.cat([sets, targets], 1))))
        - 1
    )


@pytest.mark.parametrize("rows", [random_rows, lattice_rows])
def test_iou_and_giou_match_shapely(anywhere, rows):
    sets, targets = rows(50, 9), rows(50)
    assert_near(
        run(_api._convex_iou, anywhere, sets, targets), ratios(hulls(sets)[:, None], outlines(targets))
    )
    assert_near(run(_api._convex_giou, anywhere, sets, targets)[:, -1], shapelys_giou(sets, targets))


def test_rounding_among_points_in_line_loses_no_area(anywhere):
    sets, around = nearly_in_line(2000, 9), torch.tensor([[-5.0, -5, 5, -5, 5, 5, -5, 5]]).double()
    assert_near(
        run(_api._convex_iou, anywhere, sets, around)[:, 0], torch.from_numpy(shapely.area(hulls(sets))) / 100
    )


def test_the_giou_gradient_matches_shapelys_differences(anywhere):
    sets, targets = random_rows(40, 9, spread=25), random_rows(40, spread=25)
    found = run(_api._convex_giou, anywhere, sets, targets)
    assert (ratios(hulls(sets), outlines(targets)) == 0).any()
    for column, step in enumerate(torch.eye(18) * 2.0**-23):
        expected = (shapelys_giou(sets + step, targets) - shapelys_giou(sets - step, targets)) * 2.0**22
        assert_near(found[:, column], expected, 1e-7)


def test_a_collapsed_set_is_drawn_towards_its_target(anywhere):
    """The hull round both grows by half of the square's side for each step to the right."""
    sets, square = torch.tensor([[6.0, 1] * 9]).double(), torch.tensor([[0.0, 0, 2, 0, 2, 2, 0, 2]]).double()
    assert_near(run(_api._convex_giou, anywhere, sets, square), torch.tensor([[-1 / 16, *[0] * 17, -0.5]]))


@pytest.mark.parametrize("rows", [random_rows, lattice_rows])
def test_the_rectangle_is_the_smallest_and_covers_the_set(anywhere, rows):
    sets = rows(80, 9)
    sets[0], sets[1] = 3, torch.arange(9).repeat_interleave(2)
    found = run(_api._min_area_polygons, anywhere, sets)
    areas = [
        torch.from_numpy(shapely.area(x)) for x in (hulls(found), shapely.oriented_envelope(hulls(sets)))
    ]
    assert_near(*areas, 1e-9)
    assert shapely.covers(shapely.buffer(hulls(found), 1e-9), hulls(sets)).all()
    sides = found.unflatten(1, (4, 2)).diff(dim=1)
    assert_near((sides[:, :2] * sides[:, 1:]).sum(-1), torch.zeros(80, 2), 1e-10)
    assert (sides[:, 2] >= -1e-12).all()


def test_far_from_the_origin_nothing_changes(device):
    sets, targets = ((random_rows(30, points) * 64).round() / 64 for points in (9, 4))
    for function in (_api._convex_iou, _api._convex_giou):
        assert torch.equal(
            run(function, device, sets + 1e9, targets + 1e9), run(function, device, sets, targets)
        )
    rectangles = [run(_api._min_area_polygons, device, sets + offset) - offset for offset in (0, 1e9)]
    assert_near(*rectangles, 2e-7)


def test_a_set_that_is_not_finite_gives_nan_or_no_overlap(anywhere):
    sets, targets = random_rows(3, 9, spread=1), random_rows(3, spread=1)
    sets[0, 5], sets[1, 0] = math.nan, math.inf
    for found in (
        run(_api._convex_giou, anywhere, sets, targets),
        run(_api._min_area_polygons, anywhere, sets),
    ):
        assert found[:2].isnan().all() and found[2].isfinite().all()
    assert not run(_api._convex_iou, anywhere, sets, targets)[:2].any()


def test_points_strictly_inside(anywhere):
    for points, polygons in [(random_rows(90, 1), random_rows(70)), (lattice_rows(90, 1), lattice_rows(70))]:
        expected = shapely.contains(outlines(polygons), shapely.points(points.numpy())[:, None])
        assert expected.any()
        assert np.array_equal(run(_api._points_in_polygons, anywhere, points, polygons), expected)
