"""Multiplies a matrix by a number. It is its own backward operator."""

from typing import Generic

from typing_extensions import NamedTuple

from rtkernels.ops import checks
from rtkernels.ops.arguments import T
from rtkernels.ops.declaration import Operator, always, kernel_pass


class ScaleArgs(NamedTuple, Generic[T]):
    input: T
    factor: float


def _infer(args):
    if len(args.input.shape) != 2:
        raise checks.wrong_shape("input", args.input, "[N, C]")
    checks.expect_floats("input", args.input, args.input.device)
    return checks.like(args.input)


def _fill(host, args, out):
    kernel_pass(host, __name__, "forward")(host, args._replace(input=host.dense(args.input)), out)


def _gradients(backward, grad_output, args):
    return {"input": backward.call(SCALE, ScaleArgs(grad_output, args.factor))}


SCALE = Operator(
    "scale",
    ScaleArgs,
    _infer,
    fill=_fill,
    gradients=_gradients,
    differentiable=("input",),
    replays=always,
    batched=("input",),
)
