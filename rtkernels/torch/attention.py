"""`rtkernels::ms_deform_attn` and `ms_deform_attn_fused`, with their backward operators.

Level sizes come as the tensor `spatial_shapes` or, if that is None, flat in `level_sizes`.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops import attention
from rtkernels.ops.attention import rules
from rtkernels.runtime.arrays import Array
from rtkernels.runtime.host import Host
from rtkernels.torch import replay
from rtkernels.torch.bridge import describe, hidden_from_dynamo, register
from rtkernels.torch.shortcut import bare_apply, needs_autograd, untracked_layout

_LEVELS = "Tensor value, Tensor? spatial_shapes, SymInt[] level_sizes"
_PLAIN = (
    f"{_LEVELS}, Tensor sampling_locations, Tensor attention_weights, "
    "int[] points_per_level, str method, str route"
)
_FUSED = f"{_LEVELS}, Tensor reference_points, Tensor sampling_offsets, Tensor attention_logits, str route"


def _call(
    host: Host, arrays: list[Array], sizes: Any, points: tuple[int, ...], method: str | None
) -> rules.Call:
    """`arrays` are those of `_prepare_plain` or `_prepare_fused`. The fused form has no `method`."""
    value, locations, weights, *others = arrays
    levels = sizes if isinstance(sizes, tuple) else others[-1]
    if method is None:
        return attention.fused(host, value, levels, others[0], locations, weights)
    return attention.plain(host, value, levels, locations, weights, points, method)


def _forward(host: Host, arrays: list[Array], *settings: Any) -> list[Array]:
    return [attention.forward(host, _call(host, arrays, *settings))]


def _backward(host: Host, arrays: list[Array], needs: tuple[bool, ...], *settings: Any) -> list[Array | None]:
    return attention.backward(host, _call(host, arrays[:-1], *settings), arrays[-1], needs)[: len(needs)]


def _with_levels(
    tensors: Sequence[Tensor], shapes: Tensor | None, sizes: Sequence[int], *settings: Any
) -> tuple[Sequence[Tensor], tuple[Any, ...]]:
    if shapes is None:
        return tensors, (tuple(sizes), *settings)
    # Sizes in CPU memory are read while planning, so a replay holds for those sizes only.
    return (*tensors, shapes), (repr(shapes.tolist()) if shapes.is_cpu else None, *settings)


def _prepare_plain(
    value: Tensor,
    shapes: Tensor | None,
    sizes: Sequence[int],
    locations: Tensor,
    weights: Tensor,
    points: Sequence[int],
    method: str,
) -> tuple[Sequence[Tensor], tuple[Any, ...]]:
    """The tensors, those with a gradient first, and the other settings."""
    return _with_levels((value, locations, weights), shapes, sizes, tuple(points), method)


def _prepare_fused(
    value: Tensor,
    shapes: Tensor | None,
    sizes: Sequence[int],
    reference: Tensor,
    offsets: Tensor,
    logits: Tensor,
) -> tuple[Sequence[Tensor], tuple[Any, ...]]:
    return _with_levels((value, offsets, logits, reference), shapes, sizes, (), None)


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


def _register(name: str, schema: str, prepare: Any, fake: Any, differentiable: Sequence[int]) -> Any:
    """`differentiable` are the positions of the value, locations, weights and reference points.

    Gives the operator, and a function that does the same for eager calls without the dispatcher.
    """

    def forward(*inputs: Any) -> Tensor:
        tensors, settings = prepare(*inputs[:-1])
        return replay.run(_forward, inputs[-1], tensors, *settings)[0]

    def gradients(grad_output: Tensor, needs: list[bool], *inputs: Any) -> list[Tensor]:
        tensors, settings = prepare(*inputs[:-1])
        found = replay.run(_backward, inputs[-1], (*tensors, grad_output), tuple(needs), *settings)
        return [gradient for gradient in found if gradient is not None]

    def fake_gradients(grad_output: Tensor, needs: list[bool], *inputs: Any) -> list[Tensor]:
        return [
            inputs[i].new_empty(inputs[i].shape)
            for i, need in zip(differentiable, needs, strict=True)
            if need
        ]

    backward_operator = register(
        f"{name}_backward(Tensor grad_output, bool[] needs, {schema}) -> Tensor[]", gradients, fake_gradients
    )
    positions = (*differentiable, 1)  # of the tensors, in `prepare`'s order

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.save_for_backward(*[inputs[i] for i in positions])
        ctx.inputs = [None if i in positions else x for i, x in enumerate(inputs)]
        ctx.needs = [inputs[i].requires_grad for i in differentiable]

    def dispatched(
        inputs: list[Any], tensors: Sequence[Tensor], needs: Sequence[bool], grad: Tensor
    ) -> list[Any]:
        for i, tensor in zip(positions, tensors, strict=False):
            inputs[i] = tensor
        found = iter(backward_operator(grad, list(needs), *inputs))
        return [next(found) if need else None for need in needs]

    def backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
        found = dispatched(list(ctx.inputs), ctx.saved_tensors, ctx.needs, grad_output)
        return tuple(map(dict(zip(differentiable, found, strict=True)).get, range(len(ctx.inputs))))

    class DeformableAttention(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, layout: Hashable, settings: tuple[Any, ...], *tensors: Tensor) -> Tensor:
            ctx.save_for_backward(*tensors)
            ctx.settings = settings
            return replay.run(_forward, "auto", tensors, *settings, layout=layout)[0]

        @staticmethod
        def backward(ctx: Any, grad_output: Tensor) -> tuple[Any, ...]:
            tensors, needs = ctx.saved_tensors, ctx.needs_input_grad[2 : len(positions) + 1]
            if layout := untracked_layout(*tensors, grad_output):
                found = replay.run(
                    _backward, "auto", (*tensors, grad_output), needs, *ctx.settings, layout=layout
                )
            else:
                sizes, points, method = ctx.settings
                inputs = [None, None, list(sizes) if isinstance(sizes, tuple) else [], None, None]
                inputs += [None] if method is None else [list(points), method]
                found = dispatched([*inputs, "auto"], tensors, needs, grad_output)
            return None, None, *found, *[None] * (len(tensors) - len(found))

    apply = bare_apply(DeformableAttention)

    def directly(layout: Hashable, *inputs: Any) -> Tensor:
        tensors, settings = prepare(*inputs)
        if needs_autograd(*tensors):
            return apply(layout, settings, *tensors)
        return replay.run(_forward, "auto", tensors, *settings, layout=layout)[0]

    operator = register(f"{name}({schema}) -> Tensor", forward, fake, backward, setup_context)
    return operator, hidden_from_dynamo(directly)


plain, plain_directly = _register("ms_deform_attn", _PLAIN, _prepare_plain, fake_plain, (0, 3, 4))
fused, fused_directly = _register("ms_deform_attn_fused", _FUSED, _prepare_fused, fake_fused, (0, 4, 5, 3))
