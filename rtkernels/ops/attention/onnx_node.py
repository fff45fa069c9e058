"""mmdeploy::MMCVMultiScaleDeformableAttention, and TensorRT's plug-in, which keeps the heads apart."""

from __future__ import annotations

from typing import TYPE_CHECKING

from rtkernels.onnx._node import FLOAT_PAIRS, Allocate, CustomNode
from rtkernels.ops import attention
from rtkernels.ops.attention import onnx_form
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import NumpyHost

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value


def _run(
    allocate: Allocate, value: Array, shapes: Array, starts: Array, locations: Array, weights: Array
) -> None:
    arguments = attention.PlainArgs(value, shapes, (), locations, weights)
    output = allocate(attention.PLAIN.infer(arguments).shape)
    attention.PLAIN.run(NumpyHost(), arguments, out=[output], starts=starts)


def _lower(value: Value, shapes: Value, starts: Value, locations: Value, weights: Value) -> Value:
    return onnx_form.ms_deform_attn(attention.PlainArgs(value, shapes, (), locations, weights), starts)


NODE = CustomNode(
    op_type=onnx_form.OP_TYPE,
    domains=("mmdeploy",),
    signatures=tuple(
        (values, sizes, sizes, coordinates, coordinates, values)
        for values, coordinates in FLOAT_PAIRS
        for sizes in ("int64", "int32")
    ),
    attributes={},  # im2col_step changes no result
    run=_run,
    lower=_lower,
)


def _run_by_head(allocate: Allocate, value: Array, *others: Array) -> None:
    _run(lambda shape: allocate((*shape[:2], *value.shape[2:])).view(shape), value, *others)


def _lower_by_head(value: Value, *others: Value) -> Value:
    merged = _lower(value, *others)
    return merged.reshape(merged.size(0), merged.size(1), value.size(2), value.size(3))


TENSORRT_NODE = CustomNode(
    op_type=onnx_form.TENSORRT_OP_TYPE,
    domains=(onnx_form.TENSORRT_DOMAIN,),
    signatures=tuple((real, "int32", "int32", real, real, real) for real in ("float32", "float16")),
    attributes={},
    run=_run_by_head,
    lower=_lower_by_head,
)
