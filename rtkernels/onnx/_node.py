"""What describes a custom node. Each one in an operator's onnx.py runs natively, and converts."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from rtkernels.runtime.arrays import Array, Shape

Allocate = Callable[[Shape], Array]

# The dtypes of values and coordinates that run natively.
FLOAT_PAIRS = (("float32", "float32"), ("float64", "float64"), ("float16", "float16"), ("float16", "float32"))


@dataclass(frozen=True)
class CustomNode:
    """A node of mmcv, mmdeploy or TensorRT, with one output.

    Attributes:
        signatures: The dtypes that run natively: in each entry, the inputs' and then the output's.
        attributes: Name and type (`int`, `float`, or `list` of integers) of each; all are required.
        run: `run(allocate, *inputs, **attributes)` on views of the runtime's memory. It fills
            `allocate(shape)`, which it calls once.
        lower: `lower(*inputs, **attributes)` on graph values gives the output through standard nodes.
        last_is_optional: The last input may be left out.
        needs_loop: It has no standard form without Loop.
    """

    op_type: str
    domains: tuple[str, ...]
    signatures: tuple[tuple[str, ...], ...]
    attributes: Mapping[str, type]
    run: Callable[..., None]
    lower: Callable[..., Any]
    last_is_optional: bool = False
    needs_loop: bool = False
