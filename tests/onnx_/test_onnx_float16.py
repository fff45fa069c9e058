"""Files converted by ONNX Runtime's `convert_float_to_float16`, at sizes that pass float16's range.

On the CPU that runtime computes most float16 nodes in float32. A GPU does not, and nor does onnx's evaluator.
"""

import io

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from onnx_cases import oracle, session
from onnxruntime.transformers.float16 import convert_float_to_float16

import rtkernels
import rtkernels.onnx

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning",
    "ignore::FutureWarning",
    "ignore::torch.jit.TracerWarning",
    "ignore::RuntimeWarning:onnx.reference",
)


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def in_evaluator(model):
    unsorted = onnx_ir.from_proto(model)  # the converter appends its Casts
    unsorted.graph.sort()
    return ReferenceEvaluator(onnx_ir.to_proto(unsorted))


def assert_right_in_float16(function, inputs, form, tolerance, runtimes=(session, in_evaluator)):
    feeds = {f"x{i}": np.float16(x) for i, x in enumerate(inputs)}
    example, file = tuple(torch.tensor(x).float() for x in feeds.values()), io.BytesIO()
    with rtkernels.onnx.export_as(form):
        torch.onnx.export(
            Model(function), example, file, input_names=[*feeds], dynamo=False, opset_version=19
        )
    model = convert_float_to_float16(onnx.load_from_string(file.getvalue()))
    expected = oracle(function, *example)
    # The evaluator joins a Loop's results along an existing axis, so it cannot run the standard form.
    for runtime in (session,) if form == "standard" else runtimes:
        np.testing.assert_allclose(runtime(model).run(None, feeds)[0], expected, rtol=0, atol=tolerance)


forms = pytest.mark.parametrize("form", ["standard", "no-loop", "tensorrt"])


@forms
def test_boxes_whose_area_overflows_find_their_level(form):
    maps = [np.full((1, 1, 256 >> level, 256 >> level), level) for level in range(4)]
    rois = [[0, 500, 500, side, side, 0.3] for side in (60, 150, 300, 440, 600)]

    def pool(rois, *maps):
        return rtkernels.multi_level_roi_align_rotated(maps, rois, 2, [1 / 4, 1 / 8, 1 / 16, 1 / 32], 2)

    assert_right_in_float16(pool, [rois, *maps], form, 0.01)


@forms
def test_a_bin_of_thousands_of_samples_is_summed_whole(form):
    inputs = np.ones((1, 2, 100, 100)), [[0, 50, 50, 90, 51, 0.2]]
    assert_right_in_float16(lambda *x: rtkernels.roi_align_rotated(*x, 1), inputs, form, 0.02, [session])


def large_boxes(count):
    rng = np.random.default_rng(0)
    return np.c_[rng.uniform(0, 1000, (count, 2)), rng.uniform(4, 900, (count, 2)), rng.uniform(-2, 2, count)]


@forms
@pytest.mark.parametrize("mode", ["iou", "iof"])
def test_overlaps_of_boxes_whose_area_overflows(form, mode):
    boxes = large_boxes(40)
    assert_right_in_float16(lambda *x: rtkernels.box_iou_rotated(*x, mode), (boxes, boxes[:30]), form, 0.02)


@pytest.mark.parametrize("form", ["standard", "tensorrt"])
def test_nms_of_boxes_whose_area_overflows(form):
    inputs = large_boxes(40), np.linspace(0, 1, 40)
    assert_right_in_float16(lambda *x: rtkernels.nms_rotated(*x, 0.2)[1], inputs, form, 0)


@pytest.mark.parametrize("form", ["standard", "no-loop"])
@pytest.mark.parametrize(("method", "points"), [("bilinear", 4), ("bilinear", 5), ("discrete", 4)])
def test_attention_on_more_pixels_than_float16_counts(form, method, points):
    """Four points on one level are a GridSample."""
    rng, ramp = np.random.default_rng(0), np.arange(300) / 300
    value = np.stack(np.meshgrid(ramp, ramp), -1).reshape(1, -1, 1, 2)
    inputs = (
        value,
        rng.uniform(0.01, 0.99, (1, 9, 1, 1, points, 2)),
        np.full((1, 9, 1, 1, points), 1 / points),
    )

    def attend(value, *samples):
        return rtkernels.ms_deform_attn(value, [(300, 300)], *samples, method=method)

    assert_right_in_float16(attend, inputs, form, 0.004)
