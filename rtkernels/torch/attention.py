"""`rtkernels::ms_deform_attn` and `ms_deform_attn_fused`, with their backward operators.

Level sizes come as the tensor `spatial_shapes` or, if that is None, flat in `level_sizes`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from rtkernels.ops import attention
from rtkernels.ops.attention import rules
from rtkernels.torch.bridge import TorchHost, describe, register, tensor_of, view
from rtkernels.torch.shortcut import needs_no_dispatch

_LEVELS = "Tensor value, Tensor? spatial_shapes, SymInt[] level_sizes"
_PLAIN = (
    f"{_LEVELS}, Tensor sampling_locations, Tensor attention_weights, "
    "int[] points_per_level, str method, str route"
)
_FUSED = f"{_LEVELS}, Tensor reference_points, Tensor sampling_offsets, Tensor attention_logits, str route"


def _plain_call(
    value: Tensor,
    shapes: Tensor | None,
    sizes: list[int],
    locations: Tensor,
    weights: Tensor,
    points: list[int],
    method: str,
    route: str,
) -> tuple[TorchHost, rules.Call]:
    values = view(value)
    host, levels = TorchHost(values.device, route), sizes if shapes is None else view(shapes)
    return host, attention.plain(host, values, levels, view(locations), view(weights), points, method)


def _fused_call(
    value: Tensor,
    shapes: Tensor | None,
    sizes: list[int],
    reference: Tensor,
    offsets: Tensor,
    logits: Tensor,
    route: str,
) -> tuple[TorchHost, rules.Call]:
    values = view(value)
    host, levels = TorchHost(values.device, route), sizes if shapes is None else view(shapes)
    return host, attention.fused(host, values, levels, view(reference), view(offsets), view(logits))


def _count_levels(value: Tensor, shapes: Tensor | None, sizes: list[int]) -> int:
    if (
        shapes is None
        and sizes
        and all(isinstance(n, int) for n in (*sizes, *value.shape[1:2]))
        and value.dim() == 4
    ):
        rules.checked_sizes(value.shape[1], *sizes)
    return rules.count_levels(sizes if shapes is None else describe(shapes), str(value.device))


def fake_plain(
    value: Tensor,
    shapes: Tensor | None,
    sizes: list[int],
    locations: Tensor,
    weights: Tensor,
    points: list[int],
    method: str,
    *_: Any,
) -> Tensor:
    levels = _count_levels(value, shapes, sizes)
    rules.check_plain(describe(value), levels, describe(locations), describe(weights), points, method)
    return value.new_empty(rules.output_shape(describe(value), describe(locations)))


def fake_fused(
    value: Tensor,
    shapes: Tensor | None,
    sizes: list[int],
    reference: Tensor,
    offsets: Tensor,
    logits: Tensor,
    *_: Any,
) -> Tensor:
    levels = _count_levels(value, shapes, sizes)
    rules.check_fused(describe(value), levels, describe(reference), describe(offsets), describe(logits))
    return value.new_empty(rules.output_shape(describe(value), describe(offsets)))


def _register(name: str, arguments: str, make_call: Any, fake: Any, differentiable: Sequence[int]) -> Any:
    """`differentiable` are the positions of the value, locations, weights and reference points.

    Gives the operator, and its kernel as a plain function.
    """

    def forward(*inputs: Any) -> Tensor:
        return attention.forward(*make_call(*inputs)).owner

    def gradients(grad_output: Tensor, needs: list[bool], *inputs: Any) -> list[Tensor]:
        host, call = make_call(*inputs)
        found = attention.backward(host, call, view(grad_output), needs)
        return [tensor_of(gradient) for gradient in found if gradient is not None]

    def fake_gradients(grad_output: Tensor, needs: list[bool], *inputs: Any) -> list[Tensor]:
        return [
            inputs[i].new_empty(inputs[i].shape)
            for i, need in zip(differentiable, needs, strict=True)
            if need
        ]

    schema = f"{name}_backward(Tensor grad_output, bool[] needs, {arguments}) -> Tensor[]"
    backward_operator = register(schema, gradients, fake_gradients)
    tensors = (1, *differentiable)

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.save_for_backward(*[inputs[i] for i in tensors])
        ctx.inputs = [None if i in tensors else x for i, x in enumerate(inputs)]
        ctx.needs = [inputs[i].requires_grad for i in differentiable]

    def backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
        inputs = list(ctx.inputs)
        for i, tensor in zip(tensors, ctx.saved_tensors, strict=True):
            inputs[i] = tensor
        wanted = [i for i, need in zip(differentiable, ctx.needs, strict=True) if need]
        direct = needs_no_dispatch(grad_output, *[inputs[i] for i in tensors if inputs[i] is not None])
        found = dict(
            zip(
                wanted,
                (gradients if direct else backward_operator)(grad_output, ctx.needs, *inputs),
                strict=True,
            )
        )
        return tuple(map(found.get, range(len(inputs))))

    return register(f"{name}({arguments}) -> Tensor", forward, fake, backward, setup_context), forward


plain, plain_directly = _register("ms_deform_attn", _PLAIN, _plain_call, fake_plain, (0, 3, 4))
fused, fused_directly = _register("ms_deform_attn_fused", _FUSED, _fused_call, fake_fused, (0, 4, 5, 3))
