"""Multiplies a matrix by a number. It is its own backward operator."""

from rtkernels.ops import checks
from rtkernels.ops.declaration import Operator, always, kernel_pass


def _infer(input, factor):
    if len(input.shape) != 2:
        raise checks.wrong_shape("input", input, "[N, C]")
    checks.expect_floats("input", input, input.device)
    return checks.like(input)


def _fill(host, out, input, factor):
    kernel_pass(host, __name__, "forward", "scale_")(host, host.dense(input), factor, out)


SCALE = Operator(
    "scale",
    "Tensor input, float factor",
    _infer,
    fill=_fill,
    gradients=lambda backward, grad_output, input, factor: {
        "input": backward.call(SCALE, grad_output, factor)
    },
    differentiable=("input",),
    replays=always,
    batched=("input",),
)
