"""Teaches both of torch's ONNX exporters our operators, at no cost to a call.

`translations` says what each operator becomes; `dynamo` and `torchscript` put those nodes into the graphs of
the two exporters. Only those two import the onnx packages, and only during an export.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.onnx

from rtkernels.torch.export.translations import TRANSLATIONS


def joining_onnx_export(fake: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a fake kernel: the default exporter runs those before it translates anything."""

    @functools.wraps(fake)
    def kernel(*arguments: Any) -> Any:
        if torch.onnx.is_in_onnx_export():
            from rtkernels.torch.export import dynamo

            dynamo.install()
        return fake(*arguments)

    return kernel


def _symbolic(name: str, context: Any, *arguments: Any) -> Any:
    from rtkernels.torch.export import torchscript

    return torchscript.translate(name, context, arguments)


for _name in TRANSLATIONS:
    torch.onnx.register_custom_op_symbolic(_name, functools.partial(_symbolic, _name), 9)
