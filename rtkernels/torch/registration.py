"""Makes a declaration a `rtkernels::*` operator, which is what compilers, tracers and exporters see."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rtkernels.ops import checks
from rtkernels.ops.declaration import Operator, Settings
from rtkernels.runtime import route as routes
from rtkernels.torch import autograd, batching, checkpointing, export, private, replay
from rtkernels.torch.binding import CAN_COMPILE, call_on, dispatch
from rtkernels.torch.bridge import describe, new_like

_library = torch.library.Library("rtkernels", "FRAGMENT")
_TAGS = [getattr(torch.Tag, x) for x in ("needs_exact_strides", "pt2_compliant_tag") if hasattr(torch.Tag, x)]


if routes.current.route != routes.DEFAULT:  # torch was imported inside a block
    checkpointing.install()
checks.holds.register(torch.SymBool, private.holds_or_is_asserted)


def register(operator: Operator) -> None:
    """The registered operator takes one more argument, the route."""
    name = f"rtkernels::{operator.name}"

    def split(arguments: Sequence[Any]) -> tuple[str, Settings, list[Any]]:
        return arguments[-1], *operator.split([*arguments[:-1]])

    def returned(results: Sequence[Tensor]) -> Any:
        return results[0] if operator.single else results if "[" in operator.returns else tuple(results)

    @private.hidden_from_dynamo
    def kernel(*arguments: Any) -> Any:
        routes.expect_block_open()
        return returned(replay.run(operator, *split(arguments)))

    def fake(*arguments: Any) -> Any:
        _, settings, tensors = split(arguments)
        if not CAN_COMPILE and tensors[0].device.type != "meta":
            raise RuntimeError(f"compiling or exporting {name} needs torch 2.10; this is {torch.__version__}")
        export.join_if_exporting()
        expected = operator.expected(settings, [*map(describe, tensors)])
        return returned([new_like(tensors[0], result) for result in expected])

    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        route, settings, tensors = split(inputs)
        autograd.remember(ctx, operator, route, settings, tensors, operator.listed(output))
        if operator.gradients and not operator.with_gradient(settings):
            ctx.mark_non_differentiable(*operator.listed(output))

    def backward(ctx: Any, *incoming: Any) -> tuple[Any, ...]:
        found = autograd.gradients(ctx, call_on, incoming[0] if "[" in operator.returns else incoming)
        by_argument = zip(operator.kinds, operator.flat(ctx.call[2], found), strict=True)
        # Where there are lists of tensors, torch takes any empty list for one, and wants as much back.
        lists = "Tensor[]" in (*operator.kinds, operator.returns)
        return *[
            x if kind.startswith("Tensor") else [] if lists and x == () else None for kind, x in by_argument
        ], None

    def vmap(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, int]:
        route, settings, tensors = split(arguments)
        # False stands for no axis, since `split` takes None for an optional tensor that is absent.
        given = [False if at is None and x is not None else at for x, at in zip(arguments, axes, strict=True)]
        flat = [None if at is False else at for at in operator.split(given)[1]]

        def again(operator: Operator, arguments: Any) -> Any:
            return dispatch(route, operator, *operator.split(arguments))

        return returned(batching.mapped(again, operator, settings, tensors, flat, info.batch_size)), 0

    def legacy_vmap(*arguments: Any) -> Any:
        route, settings, tensors = split(arguments)
        return returned(batching.mapped_by_autograd(partial(call_on, route), operator, settings, tensors))

    _library.define(f"{operator.name}({operator.parameters}, str route) -> {operator.returns}", tags=_TAGS)
    for key in ("CPU", "CUDA"):
        _library.impl(operator.name, kernel, key)
    torch.library.register_fake(name, fake, lib=_library)
    torch.library.register_autograd(name, backward, setup_context=setup_context, lib=_library)
    if hasattr(torch.library, "register_vmap"):  # for compiled and exported programs
        torch.library.register_vmap(name, vmap, lib=_library)
    if private.HAS_LEGACY_VMAP:
        _library.impl(operator.name, legacy_vmap, "Batched")
    export.register(operator)
