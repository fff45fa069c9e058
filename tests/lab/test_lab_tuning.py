"""Saving a sweep's result, and the counts in the lab's tables."""

import re

import pytest
import torch
from lab_helpers import before_the_store

import rtkernels
from rtkernels import lab
from rtkernels.ops import tuning_file
from rtkernels.ops.attention.record import Attention
from rtkernels.ops.declaration import operator_names
from rtkernels.runtime import emulator

ATTENTION = Attention()
SPACE = {"attention_forward_threads": [64, 256]}


@pytest.fixture
def times(monkeypatch, tuning_path):
    """The emulator stands in for a card, on which each contender takes the time that this gives it."""
    times = {}
    monkeypatch.setattr("rtkernels.lab._bench._Race._emulated", lambda *_: [])
    monkeypatch.setattr("rtkernels.lab._bench._miniatures", lambda calls: [ATTENTION])
    clock = lambda runs, *_: {name: times.get(name, 1.0) for name in runs}  # noqa: E731
    monkeypatch.setattr("rtkernels.tune.timing.median_milliseconds", clock)
    return times


def swept(space=SPACE, variant=rtkernels.ms_deform_attn, **options):
    with lab.capture() as calls:
        ATTENTION.call().run()
    return lab.tune(variant, space, inputs=calls, device="cpu", **options)


def threads():
    with rtkernels.backend("emulator"), emulator.dry_run() as launches:
        ATTENTION.call().runner(True)()
    return [block[0] for _, block in launches]


def test_a_saved_result_serves_later_calls_and_leaves_other_kernels_their_tuning(times):
    times["attention_backward_threads=64"] = 0.5
    assert swept({"attention_backward_threads": [64]}, backward=True).save()
    times["attention_forward_threads=64"] = 0.8
    assert swept(backward=True).save()
    assert threads() == [64, 64]
    entries, _ = tuning_file.read("emulator", operator_names())
    assert [(x.operator, x.launch, x.speed_up) for x in entries] == [
        ("ms_deform_attn", {"attention_forward_threads": 64}, 1.25),
        ("ms_deform_attn_backward", {"attention_backward_threads": 64}, 2),
    ]
    times["attention_forward_threads=256"] = 0.1  # the default
    assert swept().save() and threads() == [256, 64]


def test_a_result_no_faster_than_the_built_in_is_not_saved(times, tuning_path):
    times["built-in"] = 0.5
    assert not swept().save() and not tuning_path.exists()


def test_an_edited_kernel_cannot_be_saved(times):
    edited = lab.Variant(
        rtkernels.ms_deform_attn, before_the_store("if (SKIP) continue;"), macros={"SKIP": 0}
    )
    with pytest.raises(ValueError, match="only launch parameters"):
        swept({"attention_forward_threads": [64]}, edited).save()


def test_without_a_gpu_there_are_counts_but_no_times_and_nothing_to_save():
    results = swept({"attention_forward_threads": [64]}, backward=True)
    # All of the case's taps lie inside, and each takes an atomic for every four channels.
    atomics = 4 * ATTENTION.call().args[3].numel() * ATTENTION.channels // 4
    assert [(row.atomics, row.milliseconds) for row in results.rows] == [(atomics, None)] * 2
    assert re.search("registers +spilled bytes +sectors +atomics +bank conflicts", repr(results))
    assert "not times" in repr(results)
    with pytest.raises(ValueError, match="need a GPU"):
        results.save()
    resources = results._contenders.popitem()[1].resources(inputs=ATTENTION.call())
    assert [counts.atomics for counts in resources.counts.values()] == [0, atomics]
    assert re.search(rf"attention_backward .* {atomics:,} ", repr(resources))


def test_large_inputs_are_not_counted():
    value, _, *samples = ATTENTION.call().args
    large = torch.zeros(1, 20008, *value.shape[2:]), [(100, 200), (2, 4)], *samples
    resources = lab.Variant(rtkernels.ms_deform_attn).resources(inputs=large)
    assert not resources.counts and "No counts for inputs" in repr(resources)
