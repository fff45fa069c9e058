"""ONNX: choose the exported form, run mmcv's custom nodes in ONNX Runtime, or convert them to standard ones.

Nothing here imports torch. A plain `torch.onnx.export` works without this module.
"""

import os
from pathlib import Path

from rtkernels.onnx._form import STANDARD_FORMS as _STANDARD_FORMS
from rtkernels.onnx._form import export_as
from rtkernels.ops.checks import expect_choice as _expect_choice

__all__ = ["convert", "export_as", "get_onnxruntime_op_path"]


def get_onnxruntime_op_path() -> str:
    """The path to pass to `onnxruntime.SessionOptions.register_custom_ops_library`.

    A session with it runs the custom nodes of mmcv and mmdeploy, and TensorRT's attention plug-in,
    on our CPU kernels. The path is valid only in this process and those forked from it.

    Raises:
        RuntimeError: The platform can't do it (it takes Linux with glibc); `convert` works everywhere.
    """
    from rtkernels.onnx._ort import library_path

    return library_path()


def convert(
    source: str | os.PathLike[str],
    target: str | os.PathLike[str],
    *,
    form: str = "standard",
    keep_unknown: bool = False,
) -> int:
    """Write the model in `source` to `target`, with standard nodes for those of mmcv and mmdeploy.

    Args:
        source: An ONNX file. External weights are copied into one file beside `target`.
        target: Replaced in one step, or not at all. It may be `source`.
        form: `"standard"` or `"no-loop"`, as in `export_as`.
        keep_unknown: Leave other custom nodes in place instead of refusing the model.

    Returns:
        The number of nodes replaced.

    Raises:
        ValueError: The model is damaged, or has a custom node with no standard form.
    """
    _expect_choice("form", form, _STANDARD_FORMS)
    try:
        from rtkernels.onnx._convert import convert_file
    except ModuleNotFoundError as error:
        raise ImportError(
            f'converting needs the onnx extra: pip install "rtkernels[onnx]" ({error})'
        ) from error

    return convert_file(Path(source), Path(target), form, keep_unknown)
