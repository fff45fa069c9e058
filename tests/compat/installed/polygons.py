import shapely
import torch
from mmcv.ops import diff_iou_rotated
from shapely import affinity


def polygon_ious(boxes1, boxes2):
    """Pairwise IoU by shapely, of boxes whose angles are radians, clockwise on the screen."""

    def polygons(boxes):
        return [
            affinity.translate(
                affinity.rotate(shapely.box(-w / 2, -h / 2, w / 2, h / 2), a, use_radians=True), x, y
            )
            for x, y, w, h, a in boxes.tolist()
        ]

    first, second = [[polygon] for polygon in polygons(boxes1)], polygons(boxes2)
    shared = shapely.area(shapely.intersection(first, second))
    return torch.from_numpy(shared / (shapely.area(first) + shapely.area(second) - shared)).to(boxes1.dtype)


def mmcvs_own_iou(first, second):
    """`diff_iou_rotated_2d` from mmcv's polygon code, which `install` bypasses."""
    own = diff_iou_rotated
    corners = own.box2corners(first), own.box2corners(second)
    vertices, mask = own.build_vertices(*corners, *own.box_in_box(*corners), *own.box_intersection(*corners))
    shared, _ = own.calculate_area(own.sort_indices(vertices, mask), vertices)
    return shared / (first[..., 2:4].prod(-1) + second[..., 2:4].prod(-1) - shared)


def random_boxes(count, seed, dtype=torch.float32):
    unit = torch.rand(count, 5, generator=torch.Generator().manual_seed(seed), dtype=dtype)
    return unit * torch.tensor([20, 20, 20, 20, 6]) + torch.tensor([0, 0, 4, 4, -3])


def crowded_boxes(count):
    """Upright, in twelve crowds, with scores."""
    centres = 200 * torch.rand(12, 2).repeat(count // 12, 1) + 6 * torch.randn(count, 2)
    sizes = 20 + 10 * torch.rand(count, 2)
    return torch.cat([centres - sizes, centres + sizes], dim=1).double(), torch.rand(count).double()
