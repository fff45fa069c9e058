"""The custom nodes running on our kernels inside ONNX Runtime."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx_cases import assert_close, attention_case, roi_case, session

from rtkernels.onnx import _ort, get_onnxruntime_op_path
from rtkernels.ops.attention import cpu as kernels


def run(case):
    return session(case.model(11), native=True).run(None, case.feeds)[0]


@pytest.mark.parametrize(
    "case",
    [
        roi_case(domain="mmcv"),
        roi_case(domain="mmdeploy", sampling_ratio=2, aligned=0, clockwise=1),
        roi_case(dtype="float64"),
        roi_case(count=0),
        attention_case(),
        attention_case(index_dtype="int32", dtype="float16"),
        attention_case(queries=0),
    ],
)
def test_nodes_agree_with_the_reference(case):
    result = run(case)
    assert result.dtype == next(iter(case.feeds.values())).dtype
    assert_close(result, case.expected())


def test_each_node_keeps_its_own_attributes():
    first, second = roi_case(), roi_case(clockwise=1, spatial_scale=0.25, domain="mmdeploy")
    first.node.output[0], second.node.output[0], second.node.name = "a", "b", "other"
    model = first.model(nodes=[first.node, second.node, helper.make_node("Sub", ["a", "b"], ["out"])])
    model.opset_import.add(domain="mmdeploy", version=1)
    assert_close(session(model, native=True).run(None, first.feeds)[0], first.expected() - second.expected())


def test_kernels_work_on_the_runtimes_own_memory(monkeypatch):
    case, seen = attention_case(), []
    forward = kernels.forward

    def spy(host, call, out):
        seen.extend(array.address for array in (call.value, call.locations, call.weights, out))
        forward(host, call, out)

    monkeypatch.setattr(kernels, "forward", spy)
    runner, out = session(case.model(), native=True), np.empty((2, 7, 24), "float32")
    binding = runner.io_binding()
    for name, array in case.feeds.items():
        binding.bind_cpu_input(name, array)
    binding.bind_ortvalue_output("out", onnxruntime.OrtValue.ortvalue_from_numpy(out))
    runner.run_with_iobinding(binding)
    arrays = case.feeds["value"], case.feeds["locations"], case.feeds["weights"], out
    assert seen == [array.ctypes.data for array in arrays]
    assert_close(out, case.expected())


@pytest.mark.parametrize(
    ("case", "name", "change", "message"),
    [
        (
            roi_case(),
            "rois",
            lambda rois: rois + np.float32([2, 0, 0, 0, 0, 0]),
            r"rois\[0\] has batch index",
        ),
        (roi_case(), "rois", lambda rois: rois[:, :5].copy(), r"rois has shape \[30, 5\]"),
        (attention_case(), "shapes", lambda shapes: shapes + 1, "add up to 42 pixels"),
        (attention_case(), "starts", lambda starts: starts[::-1].copy(), "level_start_index"),
    ],
)
def test_a_kernels_error_is_an_exception_and_the_session_lives_on(case, name, change, message):
    runner = session(case.model(), native=True)
    with pytest.raises(Exception, match=message):
        runner.run(None, case.feeds | {name: change(case.feeds[name])})
    assert_close(runner.run(None, case.feeds)[0], case.expected())


def test_a_missing_attribute_is_named_at_loading():
    with pytest.raises(Exception, match="no int attribute 'clockwise'"):
        session(roi_case(clockwise=None).model(), native=True)


def test_concurrent_runs():
    cases = [attention_case(queries=400 + seed, seed=seed) for seed in range(4)]
    cases += [roi_case(count=20 + seed, seed=seed) for seed in range(4)]
    runners = {case.node.op_type: session(case.model(), native=True) for case in cases}
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda case: runners[case.node.op_type].run(None, case.feeds)[0], cases * 20))
    for result, expected in zip(results, [case.expected() for case in cases] * 20, strict=True):
        assert_close(result, expected)


DEPLOYMENT = """
import os, sys
import numpy as np, onnxruntime
from rtkernels.onnx import get_onnxruntime_op_path

def start():
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.register_custom_ops_library(get_onnxruntime_op_path())
    runner = onnxruntime.InferenceSession("model.onnx", options)
    np.save(f"out{os.getpid()}", runner.run(None, dict(np.load("feeds.npz")))[0])
    return runner

alive_at_exit = start()
if os.fork() == 0:
    start()
    os._exit(0)
assert os.wait()[1] == 0
assert not {"torch", "onnx"} & set(sys.modules)
"""


def test_needs_no_torch_or_compiler_and_survives_fork_and_exit(tmp_path, monkeypatch):
    case = roi_case()
    onnx.save(case.model(), tmp_path / "model.onnx")
    np.savez(tmp_path / "feeds.npz", **case.feeds)
    monkeypatch.setenv("PATH", "")
    subprocess.run([sys.executable, "-c", DEPLOYMENT], cwd=tmp_path, check=True)
    parent, child = map(np.load, tmp_path.glob("out*.npy"))
    assert_close(parent, case.expected())
    assert_close(child, case.expected())


def test_another_platform_is_pointed_to_convert(monkeypatch):
    _ort.library_path.cache_clear()
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(RuntimeError, match=r"needs Linux.*rtkernels convert IN\.onnx OUT\.onnx"):
        get_onnxruntime_op_path()
