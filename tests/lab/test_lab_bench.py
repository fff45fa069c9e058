import numpy as np
import pytest
import torch
from lab_helpers import ATTENTION, before_the_store

import rtkernels
from rtkernels import lab
from rtkernels.ops.attention.record import grid_sample_attention
from rtkernels.ops.roi_align.record import RoIAlign
from rtkernels.verify.records import records


def rows_of(results):
    return {row.name: row for row in results.rows}


@pytest.fixture
def clock(monkeypatch):
    """Replaces the timer: each contender takes as long as its name is."""
    lengths = lambda runs, *_: {name: float(len(name)) for name in runs}  # noqa: E731
    monkeypatch.setattr("rtkernels.tune.timing.median_milliseconds", lengths)


def test_right_contenders_are_timed_and_wrong_ones_rejected():
    contenders = {
        "grid_sample": grid_sample_attention,
        "scaled": lambda *arguments: 1.01 * grid_sample_attention(*arguments),
        "tent": lab.Sampler(lambda d: 1 - d, 1),
    }
    results = lab.bench(contenders, inputs=ATTENTION.call().args, backward=True, device="cpu", seconds=0)
    rows = rows_of(results)
    assert list(rows) == ["built-in", *contenders]
    assert rows["scaled"].milliseconds is None
    assert rows["scaled"].problem.startswith("wrong value")
    assert rows["tent"].speed_up == pytest.approx(rows["built-in"].milliseconds / rows["tent"].milliseconds)
    bars = [bar.get_width() for bar in results.plot().axes[0].patches]
    assert bars == [row.milliseconds or 0 for row in results.rows]
    assert "rejected: wrong value" in repr(results)


def test_the_emulator_is_never_timed_even_behind_a_function():
    variant = lab.Variant(rtkernels.ms_deform_attn, launch={"attention_forward_threads": 64})
    contenders = {"variant": variant, "hidden": lambda *arguments: variant(*arguments)}
    with rtkernels.backend("emulator"):
        results = lab.bench(
            contenders, inputs=ATTENTION.call(), reference=rtkernels.ms_deform_attn, device="cpu"
        )
    assert [(row.milliseconds, row.problem) for row in results.rows] == [(None, "")] * 3
    assert all(row.registers > 0 for row in results.rows)
    assert results.best is None
    assert "not timed" in repr(results)
    assert "not a time" in results.plot().axes[0].get_xlabel()


def test_tune_sweeps_macros_and_launch_shapes_and_rejects_what_is_wrong():
    source = before_the_store("if (SKIP) continue;")
    variant = lab.Variant(rtkernels.ms_deform_attn, source, macros={"SKIP": 0})
    space = {"SKIP": [0, 1], "attention_forward_threads": [64, 50]}
    results = lab.tune(variant, space, inputs=ATTENTION.call(), device="cpu")
    problems = [row.problem.partition(":")[0] for row in results.rows]
    assert problems == ["", "", "ValueError", "unwritten output", "ValueError"]
    with pytest.raises(ValueError, match="unknown launch parameter 'threads'"):
        lab.tune(variant, {"threads": [64]})


def test_tune_builds_contenders_with_a_function_and_picks_the_fastest_right_one(clock):
    def make(error):
        function = lambda x: x.square() + error  # noqa: E731
        function.error = error
        return function

    space = {"error": [1e-09, 0.0, 1]}
    results = lab.tune(make, space, inputs=(torch.randn(50),), reference=lambda x: x * x, device="cpu")
    assert [row.milliseconds for row in results.rows] == [9, 11, 9, None]
    assert results.best.error == 0.0


def test_capture_replays_every_operator_on_copies():
    cases = [
        case
        for record in records().values()
        for case in record.cases
        if case.quick and case.topic != "borders"
    ]
    originals = [case.call() for case in cases]
    with lab.capture() as calls:
        expected = [call.run() for call in originals]
    for original in originals:
        original.map(torch.Tensor.zero_)
    assert [call.function for call in calls] == [call.function for call in originals]
    torch.testing.assert_close([call.run() for call in calls], expected, atol=0, rtol=0)


def test_captured_calls_are_timed_by_operator(clock):
    with lab.capture() as calls:
        for case in (ATTENTION, RoIAlign(), ATTENTION):
            case.call().run()
    results = lab.bench(lab.Variant(rtkernels.ms_deform_attn), inputs=calls, device="cpu")
    assert [(row.workload, row.milliseconds) for row in results.rows] == [
        ("captured attention", len(name)) for name in ("built-in", "unchanged")
    ]


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([], {}, "nothing to time"),
        ([np.sin], {}, "needs `reference` and `inputs`"),
        ([rtkernels.ms_deform_attn], {"inputs": "encodr"}, "expected one of decoder"),
        ([rtkernels.ms_deform_attn], {"inputs": "nms"}, "not being compared"),
        ([rtkernels.ms_deform_attn], {"inputs": []}, "holds no call"),
        ([rtkernels.ms_deform_attn, rtkernels.nms_rotated], {}, "different operators"),
        ([rtkernels.ms_deform_attn], {"device": "meta"}, "device is 'meta'"),
    ],
)
def test_a_comparison_that_makes_no_sense_is_refused(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        lab.bench(*arguments, **options)


@pytest.mark.gpu
def test_tune_times_launch_shapes_on_a_gpu():
    results = lab.tune(rtkernels.ms_deform_attn, {"attention_forward_threads": [64, 128]}, seconds=0)
    assert all(row.milliseconds > 0 for row in results.rows)
    assert results.best.launch["attention_forward_threads"] in (64, 128)
