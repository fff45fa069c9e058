"""Deformable convolution, v1 and v2, and its backward operator. No columns are kept between the two."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rtkernels.ops import checks
from rtkernels.ops.checks import Description
from rtkernels.ops.declaration import Backward, Operator, in_cuda, kernel_pass
from rtkernels.ops.deform_conv import rules
from rtkernels.ops.deform_conv.rules import Call, Gradients
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host

_PARAMETERS = (  # the fields of `Call`
    "Tensor input, Tensor offset, Tensor weight, Tensor? bias, Tensor? mask, "
    "int[] stride, int[] padding, int[] dilation"
)


def _convolve(host: Host, out: Array, *arguments: Any) -> None:
    kernel_pass(host, __name__, "forward", "deform_conv_")(host, Call(*arguments), out)


def _kind(input: Array, offset: Array, weight: Array, *_: Any) -> str:
    filters, group_channels, height, width = weight.shape
    groups = (
        f"{input.shape[1] // max(1, group_channels)} and {offset.shape[1] // (2 * height * width)} groups"
    )
    return f"{input.shape[1]} to {filters} channels, {height}x{width}, {groups}"


def _gradients(backward: Backward, grad_output: Any, *arguments: Any) -> dict[str, Any]:
    given = dict(zip(Gradients._fields, arguments, strict=False))
    names = [name for name, array in given.items() if array is not None and name in backward.needs]
    found = backward.call(BACKWARD, grad_output, *arguments, tuple([name in names for name in given]))
    return dict(zip(names, found, strict=True))


CONVOLVE = Operator(
    "deform_conv2d",
    _PARAMETERS,
    rules.check,
    fill=_convolve,
    gradients=_gradients,
    differentiable=Gradients._fields,
    replays=in_cuda,
    batched=("input", "offset", "mask"),
    tuned_by=_kind,
)


def _wanted(arguments: Sequence[Any]) -> list[Description]:
    arrays, needs = arguments[:5], arguments[-1]
    if len(needs) != 5 or any(need and x is None for x, need in zip(arrays, needs, strict=True)):
        raise ValueError(f"needs is {needs}; expected five flags, set only for arrays that are given")
    return [rules.laid_out_as(x, x.shape) for x, need in zip(arrays, needs, strict=True) if need]


def _infer_gradients(grad_output: Description, *arguments: Any) -> list[Description]:
    checks.expect_gradient_of(rules.check(*arguments[:-1]), grad_output)
    return _wanted(arguments)


def _compute_gradients(host: Host, grad_output: Array, *arguments: Any) -> list[Array]:
    allocate = host.empty if grad_output.size else host.zeros
    results = [allocate(x.shape, x.dtype, x.strides) for x in _wanted(arguments)]
    if grad_output.size:
        remaining = iter(results)
        out = Gradients(*[next(remaining) if need else None for need in arguments[-1]])
        kernel_pass(host, __name__, "backward", "deform_conv_")(host, Call(*arguments[:-1]), grad_output, out)
    return results


BACKWARD = Operator(
    "deform_conv2d_backward",
    f"Tensor grad_output, {_PARAMETERS}, bool[] needs",
    _infer_gradients,
    returns="Tensor[]",
    compute=_compute_gradients,
    differentiable=("grad_output", *Gradients._fields),  # by torch/composed
    tuned_by=lambda _, *arguments: _kind(*arguments),
    replays=in_cuda,
)
