"""What each operator becomes in ONNX: the function of its name in its folder's onnx.py."""

from collections.abc import Callable
from typing import Any

from rtkernels.ops.declaration import implementations, operator_named
from rtkernels.runtime.route import expect_built_in


def translation_of(name: str, route: str) -> Callable[[list[Any]], Any]:
    """It takes the arguments in the schema's order. Tensors, and sizes that vary, are graph values."""
    expect_built_in(route, name)
    if not (write := implementations("onnx").get(name)):
        raise NotImplementedError(
            f"rtkernels::{name} has no ONNX form. Export the parts of the model before and after it."
        )
    operator = operator_named(name)
    return lambda arguments: write(operator.join(*operator.split(arguments)))
