"""For each stand-in that can be recorded, a call that reaches it the way a model does.

A case is `(function, make_inputs)`. `make_inputs(n)` gives other values and sizes for each `n`.
"""

import importlib
import sys

import DCNv3
import torch
from mmcv import _ext, ops

from rtkernels.compat._import_hooks import lazy, made

NaiveCarafe = sys.modules["mmcv.ops.carafe"].CARAFENaiveFunction


def boxes(count):
    return torch.rand(count, 5) * torch.tensor([30, 30, 20, 20, 3]) + torch.tensor([0, 0, 4, 4, 0])


def upright(count):
    corner = torch.rand(count, 2) * 12
    return torch.cat([corner, corner + 4 + torch.rand(count, 2) * 12], 1)


def with_image(rows):
    return torch.cat([torch.randint(2, (len(rows), 1)).float(), rows], 1)


def maps(n):
    return torch.randn(2, 4, n + 3, n + 6)


def scored(make):
    return lambda n: (make(3 * n), torch.rand(3 * n))


def two_sets(n):
    return boxes(n), boxes(n + 2)


def rotated_rois(n):
    return maps(n), with_image(boxes(n))


def attention_inputs(n):
    levels = torch.tensor([[n, 4], [3, 2]]), torch.tensor([0, 4 * n])
    return torch.randn(1, 4 * n + 6, 2, 8), *levels, torch.rand(1, n, 2, 2, 3, 2), torch.rand(1, n, 2, 2, 3)


def attention_through(extension):
    module = importlib.import_module(extension)

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            return module.ms_deform_attn_forward(*tensors, 64)

    return (lambda *tensors: Function.apply(*tensors)), attention_inputs


def attention_backward_through(extension):
    module = importlib.import_module(extension)
    return (
        lambda *tensors: tuple(module.ms_deform_attn_backward(*tensors, 64)),
        lambda n: (*attention_inputs(n), torch.randn(1, n, 16)),
    )


def mmcv_attention_backward(*tensors):
    gradients = [torch.zeros_like(tensors[i]) for i in (0, 3, 4)]
    _ext.ms_deform_attn_backward(*tensors, *gradients, im2col_step=64)
    return tuple(gradients)


def mmcv_roi_backward(features, rois, grad_output):
    gradient = torch.zeros_like(features)
    _ext.roi_align_rotated_backward(grad_output, rois, gradient, 2, 3, 0.5, 2, True, False)
    return gradient


def roi_gradient_inputs(n):
    return *rotated_rois(n), torch.randn(n, 4, 2, 3)


def plain_attention(value, shapes, starts, locations, weights):
    return ops.multi_scale_deform_attn.multi_scale_deformable_attn_pytorch(value, shapes, locations, weights)


def confident_nms(dets, scores):
    return ops.nms_rotated(dets[scores > 0.3], scores[scores > 0.3], 0.2)


def fields(n, channels, more=0):
    return torch.randn(2, channels, n + 3 + more, n + 6 + more)


def pixels(*channels):
    return lambda n: tuple(torch.randn(2, n, n + 1, count) for count in channels)


def flash_inputs(n):
    return *attention_inputs(n)[:3], torch.rand(1, n, 2, 18)


def aggregation_inputs(n):
    value, shapes, starts = attention_inputs(n)[:3]
    return (
        value.flatten(2),
        shapes[None],
        starts[None],
        torch.rand(1, n, 3, 1, 2),
        torch.rand(1, n, 3, 1, 2, 2),
    )


# Their projects are not installed, so they cannot be imported.
UNPACKAGED = {
    name: made(name, lazy(f"_deformable.{file}", fill))
    for name, (file, fill) in {
        "DCNv4.ext": ("internimage", "fill_v4"),
        "detectron2._C": ("convolution", "fill_detectron2"),
        "_ext": ("dcnv2", "fill_extension"),
        "deformable_aggregation_ext": ("sparse4d", "fill_extension"),
    }.items()
}
WINDOW, WEIGHT, BIAS = (3, 3, 1, 1, 1, 1, 1, 1), torch.randn(6, 4, 3, 3) / 6, torch.randn(6)
DEFORMABLE = {
    "deform_conv2d": (lambda *x: ops.deform_conv2d(*x, WEIGHT, 1, 1), lambda n: (maps(n), fields(n, 18))),
    "modulated_deform_conv2d": (
        lambda *x: ops.modulated_deform_conv2d(*x, WEIGHT, BIAS, 1, 1),
        lambda n: (maps(n), fields(n, 18, 2), fields(n, 9, 2)),
    ),
    "_ext.dcn_v2_forward": (
        lambda x, *rest: UNPACKAGED["_ext"].dcn_v2_forward(x, WEIGHT, BIAS, *rest, *WINDOW, 1),
        lambda n: (maps(n), fields(n, 18), fields(n, 9)),
    ),
    "DCNv3.dcnv3_forward": (
        lambda *x: DCNv3.dcnv3_forward(*x, *WINDOW, 2, 4, 1.5, 256, 1),
        pixels(8, 32, 16),
    ),
    "DCNv4.ext.dcnv4_forward": (
        lambda *x: UNPACKAGED["DCNv4.ext"].dcnv4_forward(*x, *WINDOW, 2, 4, 1.0, 256, 0, 8, 64, False),
        pixels(8, 56),
    ),
    "DCNv4.ext.flash_deform_attn_forward": (
        lambda *x: UNPACKAGED["DCNv4.ext"].flash_deform_attn_forward(*x, 64, 3, 8, 64),
        flash_inputs,
    ),
    "deformable_aggregation_ext.deformable_aggregation_forward": (
        UNPACKAGED["deformable_aggregation_ext"].deformable_aggregation_forward,
        aggregation_inputs,
    ),
}


def pairs_of(make):
    return lambda n: (make(n), make(n))


def cars(count):
    return torch.rand(count, 7) * 3 + 1


def quads(count):
    return torch.tensor([0, 0, 9, 0, 9, 9, 0, 9]) + torch.rand(count, 8) * 3 + torch.rand(count, 1) * 12


def point_sets(n):
    return torch.rand(n, 18) * 20, quads(n)


def into(function, shape):
    """A call that writes a destination of `shape(*inputs)`."""

    def call(*inputs):
        function(*inputs, destination := inputs[0].new_zeros(shape(*inputs)))
        return destination

    return call


def convolution_inputs(n):
    """input, offset, mask, weight, bias"""
    return (
        maps(n),
        torch.randn(2, 18, n + 3, n + 6),
        torch.rand(2, 9, n + 3, n + 6),
        torch.randn(4, 4, 3, 3) / 6,
        torch.randn(4),
    )


def convolutions(prefix, module):
    def plain(x, offset, mask, weight, bias):
        module.deform_conv_forward(x, weight, offset, out := torch.empty_like(x), x, x, *WINDOW, 1, 1, 64)
        return out

    def modulated(x, offset, mask, weight, bias):
        out = torch.empty_like(x)
        module.modulated_deform_conv_forward(x, weight, bias, x, offset, mask, out, x, *WINDOW, 1, 1, True)
        return out

    return {
        f"{prefix}.deform_conv_forward": (plain, convolution_inputs),
        f"{prefix}.modulated_deform_conv_forward": (modulated, convolution_inputs),
    }


def carafe_inputs(n):
    return maps(n), torch.rand(2, 9, 2 * n + 6, 2 * n + 12)


detectron2 = torch.ops.detectron2
RESEARCH = ("MultiScaleDeformableAttention", "groundingdino._C")
CASES = {
    **DEFORMABLE,
    "mmcv._ext.box_iou_rotated": (lambda a, b: ops.box_iou_rotated(a, b, clockwise=False), two_sets),
    "mmcv._ext.nms_rotated": (
        lambda dets, scores: _ext.nms_rotated(dets, scores, scores, dets, scores, 0.2, False),
        scored(boxes),
    ),
    "nms_rotated": (confident_nms, scored(boxes)),
    "batched_nms": (
        lambda dets, scores, labels: ops.batched_nms(dets, scores, labels, {"iou_threshold": 0.1}),
        lambda n: (*scored(upright)(n), torch.randint(n // 2, (3 * n,))),
    ),
    "mmcv._ext.nms": (lambda dets, scores: ops.nms(dets, scores, 0.3), scored(upright)),
    "mmcv._ext.roi_align_rotated_forward": (ops.RoIAlignRotated((2, 3), 0.5, 2), rotated_rois),
    "mmcv._ext.roi_align_rotated_backward": (mmcv_roi_backward, roi_gradient_inputs),
    "mmcv._ext.roi_align_forward": (
        ops.RoIAlign((2, 3), 0.25, 2),
        lambda n: (maps(n), with_image(upright(n))),
    ),
    "mmcv._ext.sigmoid_focal_loss_forward": (
        lambda logits, target: ops.sigmoid_focal_loss(logits, target, 2.0, 0.25, None, "none"),
        lambda n: (torch.randn(n, 3), torch.randint(4, (n,))),
    ),
    "mmcv._ext.ms_deform_attn_forward": (
        lambda *tensors: ops.multi_scale_deform_attn.MultiScaleDeformableAttnFunction.apply(*tensors, 64),
        attention_inputs,
    ),
    "mmcv._ext.ms_deform_attn_backward": (
        mmcv_attention_backward,
        attention_backward_through(RESEARCH[0])[1],
    ),
    "multi_scale_deformable_attn_pytorch": (plain_attention, attention_inputs),
    "diff_iou_rotated_2d": (ops.diff_iou_rotated_2d, lambda n: (boxes(n)[None], boxes(n)[None])),
    "diff_iou_rotated_3d": (ops.diff_iou_rotated_3d, pairs_of(lambda n: cars(n)[None])),
    "mmcv._ext.iou3d_boxes_overlap_bev_forward": (ops.boxes_overlap_bev, pairs_of(cars)),
    "mmcv._ext.bbox_overlaps": (ops.bbox_overlaps, pairs_of(upright)),
    "mmcv._ext.softmax_focal_loss_forward": (
        lambda logits, target: ops.softmax_focal_loss(logits, target, 2.0, 0.25, None, "none"),
        lambda n: (torch.randn(n, 3), torch.randint(3, (n,))),
    ),
    "masked_conv2d": (
        lambda x, offset, mask, weight, bias: ops.masked_conv2d(x, offset[:, 0], weight, bias, 1),
        convolution_inputs,
    ),
    "mmcv._ext.carafe_forward": (ops.CARAFE(3, 1, 2), carafe_inputs),
    "mmcv._ext.carafe_naive_forward": (
        lambda *tensors: NaiveCarafe.apply(*tensors, 3, 1, 2),
        carafe_inputs,
    ),
    "mmcv._ext.rotated_feature_align_forward": (
        lambda x, places: ops.rotated_feature_align(x, places, 0.25, 5),
        lambda n: (maps(n), boxes(2 * (n + 3) * (n + 6)).view(2, n + 3, n + 6, 5)),
    ),
    "mmcv._ext.riroi_align_rotated_forward": (ops.RiRoIAlignRotated(2, 0.5, 2, 4), rotated_rois),
    "mmcv._ext.active_rotated_filter_forward": (
        ops.active_rotated_filter,
        lambda n: (torch.randn(n, 2, 1, 3, 3), torch.rand(9, 4).argsort(0).view(1, 3, 3, 4).int() + 1),
    ),
    "mmcv._ext.deform_roi_pool_forward": (
        ops.DeformRoIPool((2, 3), 0.25, 2),
        lambda n: (maps(n), with_image(upright(n)), torch.randn(n, 2, 2, 3)),
    ),
    **convolutions("mmcv._ext", _ext),
    **convolutions("detectron2._C", UNPACKAGED["detectron2._C"]),
    **{f"{name}.ms_deform_attn_forward": attention_through(name) for name in RESEARCH},
    **{f"{name}.ms_deform_attn_backward": attention_backward_through(name) for name in RESEARCH},
    "detectron2.box_iou_rotated": (detectron2.box_iou_rotated, two_sets),
    "detectron2.nms_rotated": (lambda dets, scores: detectron2.nms_rotated(dets, scores, 0.2), scored(boxes)),
    "detectron2.roi_align_rotated_forward": (
        lambda features, rois: detectron2.roi_align_rotated_forward(features, rois, 0.5, 2, 3, 2),
        rotated_rois,
    ),
    "detectron2.roi_align_rotated_backward": (
        lambda x, rois, grad: detectron2.roi_align_rotated_backward(grad, rois, 0.5, 2, 3, *x.shape, 2),
        roi_gradient_inputs,
    ),
}

POLYGONS = {
    "mmcv._ext.box_iou_quadri": (ops.box_iou_quadri, pairs_of(quads)),
    "mmcv._ext.nms_quadri": (
        lambda dets, scores: _ext.nms_quadri(dets, scores, scores, dets, 0.2, False),
        scored(quads),
    ),
    "nms_quadri": (lambda dets, scores: ops.nms_quadri(dets, scores, 0.2), scored(quads)),
    "mmcv._ext.convex_iou": (ops.convex_iou, point_sets),
    "mmcv._ext.convex_giou": (ops.convex_giou, point_sets),
    "mmcv._ext.min_area_polygons": (ops.min_area_polygons, lambda n: point_sets(n)[:1]),
    "points_in_polygons": (ops.points_in_polygons, lambda n: (torch.rand(n, 2) * 20, quads(n))),
    "mmcv._ext.points_in_polygons_forward": (
        into(_ext.points_in_polygons_forward, lambda points, rows: (points.shape[0], rows.shape[0])),
        lambda n: (torch.rand(n, 2) * 20, quads(n)),
    ),
}
CASES |= POLYGONS
WITHOUT_ONNX = {*POLYGONS, *(name for name in CASES if "backward" in name)}
