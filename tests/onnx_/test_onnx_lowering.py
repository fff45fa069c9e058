"""The standard nodes that export and `convert` share, run by a stock ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_cases import all_nodes, assert_close, attention_case, roi_case, session

import rtkernels.onnx
from rtkernels.ops.roi_align import onnx as _roi_align
from rtkernels.ops.sampling import onnx as _sampling

forms = pytest.mark.parametrize("form", ["standard", "no-loop"])


@pytest.fixture
def lower(tmp_path):
    def lower(case, form="standard", opset=17):
        path = tmp_path / "model.onnx"
        onnx.save(case.model(opset), path)
        assert rtkernels.onnx.convert(path, path, form=form) == 1
        model = onnx.load(path)
        onnx.checker.check_model(model, full_check=True)
        assert [(entry.domain, entry.version) for entry in model.opset_import] == [("", opset)]
        assert any(node.op_type == "Loop" for node in all_nodes(model.graph)) == (form == "standard")
        runner = session(model)
        return lambda other: runner.run(None, other.feeds)[0]

    return lower


@forms
@pytest.mark.parametrize("opset", [11, 13, 18])
def test_attention_at_any_size(lower, form, opset):
    run = lower(attention_case(), form, opset)
    for queries, batch in [(7, 2), (1, 1), (33, 3), (0, 2), (5, 0)]:
        case = attention_case(queries, batch, seed=queries)
        assert_close(run(case), case.expected())


@forms
@pytest.mark.parametrize(
    ("opset", "settings"),
    [
        (11, {"sampling_ratio": 0, "aligned": 0, "clockwise": 1}),
        (12, {"sampling_ratio": 2, "aligned": 0, "domain": "mmdeploy"}),
        (14, {"sampling_ratio": 3, "clockwise": 1, "output_height": 5, "output_width": 1}),
        (21, {"sampling_ratio": 0}),
    ],
)
def test_roi_align_at_any_size(lower, form, opset, settings):
    run = lower(roi_case(**settings), form, opset)
    for count, batch in [(60, 2), (1, 1), (0, 2), (0, 0)]:
        case = roi_case(count, batch, seed=count, **settings)
        assert_close(run(case), case.expected())


@pytest.mark.parametrize("dtype", ["float16", "float64"])
@pytest.mark.parametrize("make", [attention_case, roi_case])
def test_dtypes(lower, make, dtype):
    case = make(dtype=dtype)
    result = lower(case)(case)
    assert result.dtype == dtype
    assert_close(result, case.expected())


@pytest.mark.parametrize("case", [attention_case(33), roi_case(), roi_case(sampling_ratio=2)])
def test_many_trips_give_the_result_of_one(lower, monkeypatch, case):
    for module in (_sampling, _roi_align):
        monkeypatch.setattr(module, "GATHER_BUDGET", 1100)
    assert_close(lower(case)(case), case.expected())


@pytest.mark.parametrize("make", [attention_case, roi_case])
def test_a_nan_pixel_reaches_only_its_neighbours(lower, make):
    case = make()
    values = next(iter(case.feeds.values()))
    values.flat[0] = values.flat[-1] = np.nan  # where a clamped or wrapped index would land
    expected = case.expected()
    assert 0 < np.isnan(expected).mean() < 0.2
    assert_close(lower(case)(case), expected)


def test_wild_locations_are_outside(lower):
    case = attention_case()
    case.feeds["locations"].flat[::5] = np.resize([np.nan, np.inf, -np.inf, 1e30, -3e9], 135)
    assert_close(lower(case)(case), case.expected())


def test_level_starts_are_honoured(lower):
    case = attention_case(index_dtype="int32")
    expected = case.expected()
    case.feeds["value"] = np.roll(case.feeds["value"], 6, axis=1)
    case.feeds["starts"][:] = 6, 0
    assert_close(lower(case)(case), expected)


def test_levels_that_overrun_the_values_stop_the_run(lower):
    case = attention_case()
    case.feeds["shapes"][1] = 3, 3
    with pytest.raises(Exception, match="spatial_shapes_do_not_fit_value"):
        lower(case)(case)


@pytest.mark.parametrize("make", [attention_case, roi_case])
def test_more_pixels_than_can_be_indexed_stop_the_run(lower, monkeypatch, make):
    case = make(batch=2)
    values = next(iter(case.feeds.values()))
    monkeypatch.setattr(_sampling, "_MOST_PIXELS", values.size // (8 if make is attention_case else 5))
    run = lower(case)
    assert_close(run(case), case.expected())
    with pytest.raises(Exception, match="too_many_pixels"):
        run(make(batch=3))


@pytest.mark.parametrize("ratio", [0, 2])
def test_a_bad_roi_gives_nan_in_its_row_alone(lower, ratio):
    case = roi_case(sampling_ratio=ratio)
    expected = case.expected()
    for row, (column, bad) in enumerate(
        [(0, 2), (0, -1), (0, np.nan), (1, np.inf), (3, np.nan), (5, -np.inf)]
    ):
        case.feeds["rois"][row, column] = bad
        expected[row] = np.nan
    assert_close(lower(case)(case), expected)


@forms
def test_a_box_far_larger_than_the_map_is_exact_and_quick(lower, form):
    case = roi_case(1, 1, "float64", output_height=1, output_width=1, spatial_scale=1.0)
    case.feeds["features"][:] = 1
    case.feeds["rois"][0] = 0, 8.25, 6.25, 1e6, 2e6, 0
    # One sample falls in each pixel from -1 to the map's size: 14 by 18 out of 2e12.
    np.testing.assert_allclose(lower(case, form)(case), 14 * 18 / 2e12, rtol=1e-12)


ENCODER_RUN = """
import sys
import numpy as np, onnxruntime
runner = onnxruntime.InferenceSession(sys.argv[1])
shapes = np.array([[100, 167], [50, 84], [25, 42], [13, 21]])
feeds = {
    "value": np.ones((2, 22223, 8, 32), "float32"),
    "shapes": shapes,
    "starts": np.array([0, 16700, 20900, 21950]),
    "locations": np.full((2, 22223, 8, 4, 4, 2), 0.5, "float32"),
    "weights": np.full((2, 22223, 8, 4, 4), 1 / 16, "float32"),
}
def peak():
    return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) // 1024
before = peak()
(out,) = runner.run(None, feeds)
print(peak() - before)
assert out.shape == (2, 22223, 256) and abs(out - 1).max() < 1e-5
"""


@pytest.mark.parametrize(("form", "megabytes"), [("standard", 300), ("no-loop", 900)])
def test_memory_is_bounded_at_the_encoder_workload(lower, tmp_path, form, megabytes):
    """Gathering every neighbour at once would take 2,900 MB."""
    lower(attention_case(), form)
    command = [sys.executable, "-c", ENCODER_RUN, tmp_path / "model.onnx"]
    assert int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) < megabytes
