"""Deformable convolution for a user's function: in NCHW, and always with a bias and a mask."""

from __future__ import annotations

from typing import Any

from rtkernels.ops.deform_conv.rules import ConvolveArgs, Gradients
from rtkernels.ops.plain_forms import Function, PlainForm, fill, read
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host


def _arrays(host: Host, args: ConvolveArgs[Array]) -> list[Any]:
    form, offset = args.form, args.offset.shape
    bias = args.bias or host.zeros((form.filters,), form.real)
    if not (mask := args.mask):
        mask = host.empty((offset[0], offset[1] // 2, *offset[2:]), form.real)
        mask.numpy().fill(1)
    return [read(host, x, form.real) for x in (args.input, args.offset, args.weight, bias, mask)]


def _forward(function: Function, host: Host, args: ConvolveArgs[Array], out: Array) -> None:
    inputs = *_arrays(host, args), args.stride, args.padding, args.dilation
    fill(host, out, args.form.real, lambda result: function(*inputs, result))


def _backward(
    function: Function, host: Host, args: ConvolveArgs[Array], grad_output: Array, out: Gradients
) -> None:
    arrays, incoming = _arrays(host, args), read(host, grad_output, args.form.real)
    sums = [host.zeros(x.shape, args.form.real) for x in arrays]
    function(*arrays, args.stride, args.padding, args.dilation, incoming, *[x.numpy() for x in sums])
    for target, total in zip(out, sums, strict=True):
        if target:
            host.copy(target, total)


_INPUTS = "input, offset, weight, bias, mask, stride, padding, dilation"
_GRADIENTS = "grad_input, grad_offset, grad_weight, grad_bias, grad_mask"
FORMS = {
    "forward": PlainForm("forward", _forward, f"{_INPUTS}, out"),
    "backward": PlainForm("backward", _backward, f"{_INPUTS}, grad_out, {_GRADIENTS}"),
}
