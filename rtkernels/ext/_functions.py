"""The functions that we have of `mmcv._ext`. The angles of boxes are clockwise."""

import functools
from collections.abc import Callable
from typing import Any

from rtkernels.ext._exchange import GRADIENTS
from rtkernels.ext._routing import exchange, replayed_attention, routed
from rtkernels.ops import attention, boxes, checks, roi_align
from rtkernels.ops.boxes import rules as box_rules
from rtkernels.ops.roi_align import rules as roi_rules

_LEVELS = "value_spatial_shapes", "value_level_start_index"
_SAMPLES = "sampling_locations", "attention_weights"


def _attention(*inputs: Any, **others: Any) -> tuple[Any, attention.PlainArgs[Any], dict[str, Any]]:
    """The call's exchange, and the operator's arguments and options."""
    arrays = exchange(**dict(zip(("value", *_LEVELS, *_SAMPLES), inputs, strict=True)), **others)
    shapes, options = arrays.levels(*_LEVELS)
    return arrays, attention.PlainArgs(arrays["value"], shapes, (), *[arrays[x] for x in _SAMPLES]), options


@routed
def ms_deform_attn_forward(
    value: Any,
    value_spatial_shapes: Any,
    value_level_start_index: Any,
    sampling_locations: Any,
    attention_weights: Any,
    im2col_step: int = 64,
) -> Any:
    """`rtkernels.ms_deform_attn`; returns [B, Q, H*D] in `value`'s framework.

    The levels must follow one another: any other `value_level_start_index` is refused, by `ValueError`
    on the CPU and by NaN results on a GPU. `im2col_step` has no effect.
    """
    given = value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    if results := replayed_attention(*given):
        return results[0]
    arrays, inputs, options = _attention(*given)
    return arrays.compute(attention.PLAIN, inputs, **options)


@routed
def ms_deform_attn_backward(
    value: Any,
    value_spatial_shapes: Any,
    value_level_start_index: Any,
    sampling_locations: Any,
    attention_weights: Any,
    grad_output: Any,
    grad_value: Any,
    grad_sampling_loc: Any,
    grad_attn_weight: Any,
    im2col_step: int = 64,
) -> None:
    """Overwrites the last three arrays with the gradients of `ms_deform_attn_forward`."""
    given = value, value_spatial_shapes, value_level_start_index, sampling_locations, attention_weights
    destinations = grad_value, grad_sampling_loc, grad_attn_weight
    if replayed_attention(*given, grad_output, *destinations) is not None:
        return
    gradients = dict(zip(GRADIENTS, destinations, strict=True))
    arrays, inputs, options = _attention(*given, grad_output=grad_output, **gradients)
    backward = attention.PlainBackwardArgs(arrays["grad_output"], (True,) * 3, inputs)
    forward = attention.PLAIN, inputs
    arrays.write_gradients(GRADIENTS, attention.PLAIN_BACKWARD, backward, of=forward, **options)


def _taking_sample_num(function: Callable[..., None]) -> Callable[..., None]:
    """Early releases of mmcv call `sampling_ratio` so."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> None:
        if "sample_num" in kwargs:
            if "sampling_ratio" in kwargs:
                raise TypeError("got both sample_num and sampling_ratio; they are two names for one setting")
            kwargs["sampling_ratio"] = kwargs.pop("sample_num")
        function(*args, **kwargs)

    return call


@_taking_sample_num
@routed
def roi_align_rotated_forward(
    input: Any,
    rois: Any,
    output: Any,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    """Overwrites `output`, [K, C, pooled_height, pooled_width], with `rtkernels.roi_align_rotated`."""
    size = pooled_height, pooled_width
    pooling = roi_rules.make_pooling(size, [spatial_scale], sampling_ratio, aligned, clockwise)
    arrays = exchange(input=input, rois=rois, output=output)
    arrays.write(["output"], roi_align.POOL, roi_rules.PoolArgs([arrays["input"]], arrays["rois"], pooling))


@_taking_sample_num
@routed
def roi_align_rotated_backward(
    grad_output: Any,
    rois: Any,
    grad_input: Any,
    pooled_height: int,
    pooled_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    clockwise: bool,
) -> None:
    """Overwrites `grad_input`, [B, C, H, W], with the gradient of `roi_align_rotated_forward`."""
    size = pooled_height, pooled_width
    pooling = roi_rules.make_pooling(size, [spatial_scale], sampling_ratio, aligned, clockwise)
    arrays = exchange(grad_output=grad_output, rois=rois, grad_input=grad_input)
    target = arrays.describe("grad_input")
    if len(target.shape) != 4:
        raise checks.wrong_shape("grad_input", target, "[B, C, H, W]")
    incoming = arrays.as_wide_as("grad_output", "grad_input")  # whose dtype the result takes
    layout = tuple(target.shape), checks.is_channels_last(target)
    # Pooling is linear, so any features of the right shape have this gradient.
    forward = roi_align.POOL, roi_rules.PoolArgs([arrays["grad_input"]], arrays["rois"], pooling)
    backward = roi_rules.FeatureBackwardArgs(incoming, arrays["rois"], *layout, pooling)
    arrays.write_gradients(["grad_input"], roi_align.FEATURE_BACKWARD, backward, of=forward)


@routed
def box_iou_rotated(boxes1: Any, boxes2: Any, ious: Any, mode_flag: int, aligned: bool) -> None:
    """Overwrites `ious` with `rtkernels.box_iou_rotated`: IoU for `mode_flag` 0, IoF for 1.

    `ious` is flat, [N * M], or else [N, M]; if `aligned`, [N].
    """
    mode = box_rules.mode_of_flag(mode_flag)
    arrays = exchange(boxes1=boxes1, boxes2=boxes2, ious=ious)
    arrays.write(["ious"], boxes.IOU, boxes.IouArgs(arrays["boxes1"], arrays["boxes2"], mode, bool(aligned)))


@routed
def nms_rotated(
    dets: Any, scores: Any, order: Any, dets_sorted: Any, labels: Any, iou_threshold: float, multi_label: bool
) -> Any:
    """The int64 indices that `rtkernels.nms_rotated` keeps.

    With `multi_label`, boxes suppress only those with the same entry in `labels`, and `dets` may have the
    sixth column that mmcv appends. `order` and `dets_sorted` are not read: the caller's sort may be unstable.
    """
    threshold = box_rules.make_threshold(iou_threshold)
    arrays = exchange(dets=dets, scores=scores, **({"labels": labels} if multi_label else {}))
    given, classes = arrays["dets"], arrays["labels"] if multi_label else None
    if multi_label and given.shape[1:] == (6,):
        given = arrays.first_columns("dets", 5)
    return arrays.compute(boxes.NMS, boxes.NmsArgs(given, arrays["scores"], threshold, classes))
