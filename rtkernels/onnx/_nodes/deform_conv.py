"""MMCVDeformConv2d and MMCVModulatedDeformConv2d, in the domains mmcv and mmdeploy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from rtkernels.onnx._deform_conv import MODULATED_OP_TYPE, PLAIN_OP_TYPE, Settings, deform_conv
from rtkernels.onnx._nodes._spec import FLOAT_PAIRS, Allocate, CustomNode
from rtkernels.ops.deform_conv import CONVOLVE, rules
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import NumpyHost

if TYPE_CHECKING:
    from rtkernels.onnx._graph import Value


def _settings(
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int, deform_groups: int
) -> Settings:
    if len(padding) == 4:  # as mmdeploy writes it for the plain node
        if list(padding[::2]) != list(padding[1::2]):
            raise ValueError(f"padding is {list(padding)}; expected (h, w) or (h, h, w, w)")
        padding = padding[::2]
    if min(groups, deform_groups) < 1:
        raise ValueError(f"groups is {groups} and deform_groups {deform_groups}; expected positive counts")
    steps = rules.make_steps(stride, padding, dilation)
    rules.output_sides((1, 1), (1, 1), *steps)  # for its checks of the steps
    return Settings._make((*steps, groups, deform_groups))


def _run(
    allocate: Allocate,
    input: Array,
    offset: Array,
    mask: Array | None,
    weight: Array,
    bias: Array | None = None,
    **attributes: Any,
) -> None:
    settings = _settings(**attributes)
    call = rules.ConvolveArgs(input, offset, weight, bias, mask, *settings[:3])  # type: ignore[arg-type]
    shape = CONVOLVE.infer(call).shape
    if (found := (call.form.groups, call.form.offset_groups)) != settings[3:]:
        raise ValueError(f"groups and deform_groups are {settings[3:]}; the inputs' shapes give {found}")
    CONVOLVE.run(NumpyHost(), call, out=[allocate(shape)])


def _lower(
    input: Value,
    offset: Value,
    mask: Value | None,
    weight: Value,
    bias: Value | None = None,
    **attributes: Any,
) -> Value:
    return deform_conv(input, offset, weight, bias, mask, _settings(**attributes))


_ATTRIBUTES = {"stride": list, "padding": list, "dilation": list, "groups": int, "deform_groups": int}

PLAIN_NODE = CustomNode(
    op_type=PLAIN_OP_TYPE,
    domains=("mmcv", "mmdeploy"),
    signatures=tuple((values, offsets, values, values) for values, offsets in FLOAT_PAIRS),
    attributes=_ATTRIBUTES,
    run=lambda allocate, input, offset, weight, **rest: _run(allocate, input, offset, None, weight, **rest),
    lower=lambda input, offset, weight, **rest: _lower(input, offset, None, weight, **rest),
)
MODULATED_NODE = CustomNode(
    op_type=MODULATED_OP_TYPE,
    domains=("mmcv", "mmdeploy"),
    signatures=tuple((values, offsets, offsets, values, values, values) for values, offsets in FLOAT_PAIRS),
    attributes=_ATTRIBUTES,
    run=_run,
    lower=_lower,
    last_is_optional=True,
)
