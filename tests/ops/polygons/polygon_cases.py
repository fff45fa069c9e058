"""Random polygons, and shapely's answers for them."""

import numpy as np
import shapely
import torch


def random_rows(count, points=4, spread=12):
    """As quadrilaterals: convex, concave and crossed, in both windings."""
    return (spread * torch.rand(count, 1, 2) + 16 * torch.rand(count, points, 2)).flatten(1).double()


def lattice_rows(count, points=4):
    """Shared corners and edges, upright edges, points in line and repeated points, all the time."""
    return torch.randint(4, (count, 2 * points)).double()


def hulls(rows):
    return shapely.convex_hull(shapely.multipoints(rows.double().unflatten(1, (-1, 2)).numpy()))


def outlines(rows):
    corners = rows.double().unflatten(1, (4, 2)).numpy()
    sides = shapely.linestrings(np.stack([corners, np.roll(corners, -1, 1)], 2))
    crossed = shapely.crosses(sides[:, :2], sides[:, 2:]).any(1)
    return np.where(crossed, hulls(rows), shapely.buffer(shapely.polygons(corners), 0))


def ratios(first, second, mode="iou"):
    shared = shapely.area(shapely.intersection(first, second))
    whole = shapely.area(first) + (shapely.area(second) - shared) * (mode == "iou")
    return torch.from_numpy(shared / np.where(whole > 0, whole, 1))


def assert_near(found, expected, tolerance=1e-13):
    torch.testing.assert_close(found.cpu().double(), expected.double(), rtol=0, atol=tolerance)
