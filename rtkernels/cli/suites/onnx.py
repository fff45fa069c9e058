"""The operators inside ONNX Runtime, beside the direct call on the same NumPy arrays."""

from __future__ import annotations

import contextlib
import io
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

import rtkernels.onnx
from rtkernels.ops.attention.record import grid_sample_attention
from rtkernels.runtime.host import default_threads
from rtkernels.tune.rows import compiled_mmcv, optional
from rtkernels.tune.timing import Contest, Run
from rtkernels.verify.calls import Call, listed
from rtkernels.verify.records import workload

_NATIVE = "native node"


def _grid_sample_roi_align(features: Tensor, rois: Tensor, size: int, scale: float, ratio: int) -> Tensor:
    """Aligned RoIAlign as it is written to get through an exporter, for rois sorted by image."""
    images, channels, height, width = map(int, features.shape)
    steps = (torch.arange(size * ratio) + 0.5) / (size * ratio) - 0.5
    pooled = []
    for image in range(images):
        _, cx, cy, w, h, angle = rois[rois[:, 0] == image][:, :, None, None].unbind(1)
        u, v = steps * w, steps[:, None] * h
        x = (cx + u * angle.cos() + v * angle.sin()) * scale
        y = (cy - u * angle.sin() + v * angle.cos()) * scale
        inside = (x >= -0.5) & (x <= width + 0.5) & (y >= -0.5) & (y <= height + 0.5)
        grid = torch.stack([2 * x / width - 1, 2 * y / height - 1], 3).flatten(0, 1)[None]
        samples = torch.nn.functional.grid_sample(
            features[image : image + 1], grid, "bilinear", "border", False
        )
        means = torch.nn.functional.avg_pool2d(samples * inside.flatten(0, 1), ratio)
        pooled.append(means.reshape(channels, -1, size, size).transpose(0, 1))
    return torch.cat(pooled)


class _Model(torch.nn.Module):
    """A call whose tensors are the model's inputs."""

    def __init__(self, call: Call, function: Callable[..., Tensor] | None) -> None:
        super().__init__()
        self.call, self.function = call, function

    def forward(self, *tensors: Tensor) -> Tensor:
        given = iter(tensors)
        return self.call.map(lambda _: next(given)).run(self.function)


def _export(call: Call, form: str, function: Callable[..., Tensor] | None = None) -> bytes:
    file: Any = io.BytesIO()
    # Both exporters write the same nodes for our operators, and the older one is much the quicker.
    with rtkernels.onnx.export_as(form), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(_Model(call, function), tuple(call.tensors()), file, dynamo=False)
    return file.getvalue()


def _runner(model: bytes, arrays: list[np.ndarray], native: bool, pooled: bool) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.enable_cpu_mem_arena = pooled
    options.intra_op_num_threads = default_threads()  # what the direct call and the native node use
    # An idle session's spinning threads would slow whichever contender runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if native:
        options.register_custom_ops_library(rtkernels.onnx.get_onnxruntime_op_path())
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    feeds = {info.name: array for info, array in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: session.run(None, feeds)[0]


def compare(call: Call) -> Contest:
    models = {}
    with contextlib.suppress(RuntimeError):  # not on every platform
        rtkernels.onnx.get_onnxruntime_op_path()
        models[_NATIVE] = _export(call, "mmdeploy")
    usual = grid_sample_attention if call.function == "ms_deform_attn" else _grid_sample_roi_align
    models["standard ONNX"] = _export(call, "standard")
    models["standard ONNX, no Loop"] = _export(call, "no-loop")
    models["GridSample graph"] = _export(call, "standard", usual)

    arrays = [x.numpy() for x in call.tensors()]
    timed, unpooled = (
        {name: _runner(model, arrays, name == _NATIVE, pooled) for name, model in models.items()}
        for pooled in (True, False)
    )
    return Contest({"rtkernels, direct call": call.map(Tensor.numpy).run, **timed}, unpooled=unpooled)


def compare_boxes(call: Call) -> Contest:
    """NMS or IoU: standard nodes in a stock session, beside compiled mmcv where that is installed."""

    def first_result(*inputs: Any) -> Any:
        return listed(getattr(rtkernels, call.function)(*inputs))[0]

    model, arrays = _export(call, "standard", first_result), [x.numpy() for x in call.tensors()]
    contenders: dict[str, Run] = {
        "rtkernels, direct call": partial(call.map(Tensor.numpy).run, first_result),
        "standard ONNX": _runner(model, arrays, native=False, pooled=True),
    }
    if mmcv := compiled_mmcv():
        contenders["mmcv"] = lambda: listed(call.run(getattr(mmcv, call.function)))[0].numpy()
    return Contest(contenders, unpooled={"standard ONNX": _runner(model, arrays, native=False, pooled=False)})


def _contest(name: str) -> Contest:
    if name in ("nms", "iou"):
        return compare_boxes(workload(name))
    return compare(workload("roi-nchw" if name == "roi" else name))


def contests(device: str) -> dict[str, Callable[[], Contest]]:
    if device != "cpu" or not (optional("onnx") and optional("onnxruntime")):
        return {}
    names = "encoder", "decoder", "rt-detr", "rf-detr", "roi", "nms", "iou"
    return {f"onnx {name}": partial(_contest, name) for name in names}
