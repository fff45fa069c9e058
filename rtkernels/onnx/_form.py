"""The choice of what `torch.onnx.export` writes for our operators."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rtkernels.ops.checks import expect_choice

STANDARD_FORMS = ("standard", "no-loop")
CUSTOM_FORMS = ("mmcv", "mmdeploy")  # each is also the name of its domain

current_form: ContextVar[str] = ContextVar("rtkernels_onnx_form", default="standard")


@contextmanager
def export_as(form: str) -> Iterator[None]:
    """Choose what `torch.onnx.export` writes for rtkernels' operators inside the `with` block.

    Args:
        form: `"standard"` (the default: standard ONNX, with Loop to bound memory), `"no-loop"` (standard
            ONNX without control flow), `"mmcv"` or `"mmdeploy"` (those projects' custom nodes), or
            `"tensorrt"` (its attention plug-in, and only nodes that its parser takes).
    """
    expect_choice("form", form, STANDARD_FORMS + CUSTOM_FORMS + ("tensorrt",))
    token = current_form.set(form)
    try:
        yield
    finally:
        current_form.reset(token)
