"""MMCVRoIAlignRotated, in the domains mmcv and mmdeploy."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from rtkernels.onnx._node import FLOAT_PAIRS, Allocate, CustomNode
from rtkernels.ops import roi_align
from rtkernels.ops.checks import Description
from rtkernels.ops.roi_align import onnx_form, rules
from rtkernels.runtime.arrays import CPU, Array
from rtkernels.runtime.host import NumpyHost

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value


def _pooling(output_height: int, output_width: int, spatial_scale: float, **others: Any) -> rules.Pooling:
    return rules.make_pooling((output_height, output_width), [spatial_scale], **others)


def _run(allocate: Allocate, features: Array, rois: Array, **attributes: Any) -> None:
    arguments = rules.PoolArgs([features], rois, _pooling(**attributes))
    roi_align.POOL.run(NumpyHost(), arguments, out=[allocate(roi_align.POOL.infer(arguments).shape)])


def _lower(features: Value, rois: Value, **attributes: Any) -> Value:
    pooling = _pooling(**attributes)
    # Only the attributes and dtypes are known here.
    rules.check(
        [Description((1, 1, 1, 1), features.dtype, CPU)], Description((1, 6), rois.dtype, CPU), pooling
    )
    return onnx_form.roi_align_rotated(rules.PoolArgs([features], rois, pooling))


NODE = CustomNode(
    op_type=onnx_form.OP_TYPE,
    domains=("mmcv", "mmdeploy"),
    signatures=tuple((values, coordinates, values) for values, coordinates in FLOAT_PAIRS),
    attributes={
        "output_height": int,
        "output_width": int,
        "spatial_scale": float,
        "sampling_ratio": int,
        "aligned": int,
        "clockwise": int,
    },
    run=_run,
    lower=_lower,
)
