"""Teaches both of torch's ONNX exporters our operators, at no cost to a call.

`translations` says what each operator becomes; `dynamo` and `torchscript` put those nodes into the graphs of
the two exporters. Only those two import the onnx packages, and only during an export.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch.onnx

from rtkernels.ops.declaration import Operator
from rtkernels.torch import private


def join_if_exporting() -> None:
    """For fake kernels: the default exporter runs those before it translates anything."""
    if torch.onnx.is_in_onnx_export():
        from rtkernels.torch.export import dynamo

        private.teach_onnx_exporter(dynamo.translation_for)


def _symbolic(operator: Operator, context: Any, *arguments: Any) -> Any:
    from rtkernels.torch.export import torchscript

    return torchscript.translate(operator, context, arguments)


def _copy(context: Any, destination: Any, source: Any, _non_blocking: Any) -> Any:
    from rtkernels.torch.export import torchscript

    return torchscript.translate_copy(context, destination, source)


def _teach_torchscript_exporter(name: str, symbolic: Callable[..., Any]) -> None:
    """That is `dynamo=False`, if this torch still has it."""
    if hasattr(torch.onnx, "register_custom_op_symbolic"):
        # A lambda, since torch 2.4 trips over annotations here.
        torch.onnx.register_custom_op_symbolic(name, lambda *given: symbolic(*given), 9)


def register(operator: Operator) -> None:
    _teach_torchscript_exporter(f"rtkernels::{operator.name}", partial(_symbolic, operator))


_teach_torchscript_exporter("aten::copy", _copy)  # which it makes itself, and then refuses
