"""Teaches both of torch's ONNX exporters our operators, at no cost to a call.

An operator's onnx.py says what it becomes; `dynamo` and `torchscript` put those nodes into the graphs of
the two exporters. Only those two import the onnx packages, and only during an export.
"""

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


def register(operator: Operator) -> None:
    """For `dynamo=False`, if this torch has it. Rules are process-wide, so add none for torch's names."""
    if hasattr(torch.onnx, "register_custom_op_symbolic"):
        # A lambda, since torch 2.4 trips over annotations here.
        name = f"rtkernels::{operator.name}"
        torch.onnx.register_custom_op_symbolic(name, lambda *given: _symbolic(operator, *given), 9)
