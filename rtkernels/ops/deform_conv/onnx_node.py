"""MMCVDeformConv2d and MMCVModulatedDeformConv2d, in the domains mmcv and mmdeploy."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from rtkernels.onnx._node import FLOAT_PAIRS, Allocate, CustomNode
from rtkernels.ops.deform_conv import CONVOLVE, rules
from rtkernels.ops.deform_conv.onnx_form import MODULATED_OP_TYPE, PLAIN_OP_TYPE, Groups, convolve
from rtkernels.runtime.host import NumpyHost


def _read(
    names: Sequence[str], inputs: Sequence[Any], stride: Any, padding: Any, dilation: Any, **groups: int
) -> tuple[rules.ConvolveArgs[Any], Groups]:
    """`names` are those of the node's inputs."""
    if len(padding) == 4:  # as mmdeploy writes it for the plain node
        if list(padding[::2]) != list(padding[1::2]):
            raise ValueError(f"padding is {list(padding)}; expected (h, w) or (h, h, w, w)")
        padding = padding[::2]
    if min(counts := Groups(**groups)) < 1:
        raise ValueError(
            f"groups is {counts.groups} and deform_groups {counts.deform_groups}; expected positive counts"
        )
    steps, given = rules.make_steps(stride, padding, dilation), dict(zip(names, inputs, strict=False))
    rules.output_sides((1, 1), (1, 1), *steps)  # for its checks of the steps
    arrays = given["input"], given["offset"], given["weight"], given.get("bias"), given.get("mask")
    return rules.ConvolveArgs(*arrays, *steps), counts


def _run(names: Sequence[str], allocate: Allocate, *inputs: Any, **attributes: Any) -> None:
    args, counts = _read(names, inputs, **attributes)
    shape = CONVOLVE.infer(args).shape
    if (found := (args.form.groups, args.form.offset_groups)) != counts:
        raise ValueError(f"groups and deform_groups are {tuple(counts)}; the inputs' shapes give {found}")
    CONVOLVE.run(NumpyHost(), args, out=[allocate(shape)])


def _lower(names: Sequence[str], *inputs: Any, **attributes: Any) -> Any:
    return convolve(*_read(names, inputs, **attributes))


_PLAIN, _MODULATED = ("input", "offset", "weight"), ("input", "offset", "mask", "weight", "bias")
_ATTRIBUTES = {"stride": list, "padding": list, "dilation": list, "groups": int, "deform_groups": int}

PLAIN_NODE = CustomNode(
    op_type=PLAIN_OP_TYPE,
    domains=("mmcv", "mmdeploy"),
    signatures=tuple((values, offsets, values, values) for values, offsets in FLOAT_PAIRS),
    attributes=_ATTRIBUTES,
    run=partial(_run, _PLAIN),
    lower=partial(_lower, _PLAIN),
)
MODULATED_NODE = CustomNode(
    op_type=MODULATED_OP_TYPE,
    domains=("mmcv", "mmdeploy"),
    signatures=tuple((values, offsets, offsets, values, values, values) for values, offsets in FLOAT_PAIRS),
    attributes=_ATTRIBUTES,
    run=partial(_run, _MODULATED),
    lower=partial(_lower, _MODULATED),
    last_is_optional=True,
)
