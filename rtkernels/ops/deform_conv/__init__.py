"""Deformable convolution, v1 and v2, and its backward operator. No columns are kept between the two."""

from __future__ import annotations

from itertools import compress
from typing import Any

from rtkernels.ops import checks
from rtkernels.ops.checks import Described, Description
from rtkernels.ops.declaration import Backward, Operator, in_cuda, kernel_pass
from rtkernels.ops.deform_conv import rules
from rtkernels.ops.deform_conv.rules import BackwardArgs, ConvolveArgs, Gradients
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host


def _kind(args: ConvolveArgs[Array]) -> str:
    form, (height, width) = args.form, args.weight.shape[2:]
    groups = f"{form.groups} and {form.offset_groups} groups"
    return f"{form.channels} to {form.filters} channels, {height}x{width}, {groups}"


def _gradients(backward: Backward, grad_output: Any, args: ConvolveArgs[Any]) -> dict[str, Any]:
    needs = tuple([name in backward.needs and getattr(args, name) is not None for name in Gradients._fields])
    found = backward.call(BACKWARD, BackwardArgs(grad_output, args, needs))
    return dict(zip(compress(Gradients._fields, needs), found, strict=True))


CONVOLVE = Operator[ConvolveArgs[Any]](
    "deform_conv2d",
    ConvolveArgs,
    rules.check,
    fill=lambda host, args, out: kernel_pass(host, __name__, "forward")(host, args, out),
    gradients=_gradients,
    differentiable=Gradients._fields,
    replays=in_cuda,
    batched=("input", "offset", "mask"),
    tuned_by=_kind,
)


def _wanted(args: BackwardArgs[Described]) -> list[Description]:
    arrays: list[Any] = [*compress(args.forward.arrays, args.needs)]
    if len(args.needs) != 5 or any(x is None for x in arrays):
        raise ValueError(f"needs is {args.needs}; expected five flags, set only for arrays that are given")
    return [rules.laid_out_as(x, x.shape) for x in arrays]


def _infer_gradients(args: BackwardArgs[Described]) -> list[Description]:
    checks.expect_gradient_of(rules.check(args.forward), args.grad_output)
    return _wanted(args)


def _compute_gradients(host: Host, args: BackwardArgs[Array]) -> list[Array]:
    allocate = host.empty if args.grad_output.size else host.zeros
    results = [allocate(x.shape, x.dtype, x.strides) for x in _wanted(args)]
    if args.grad_output.size:
        remaining = iter(results)
        out = Gradients(*[next(remaining) if need else None for need in args.needs])
        kernel_pass(host, __name__, "backward")(host, args.forward, args.grad_output, out)
    return results


BACKWARD = Operator[BackwardArgs[Any]](
    "deform_conv2d_backward",
    BackwardArgs,
    _infer_gradients,
    returns="Tensor[]",
    compute=_compute_gradients,
    differentiable=("grad_output", *Gradients._fields),  # by derivatives.py
    tuned_by=lambda args: _kind(args.forward),
    replays=in_cuda,
)
