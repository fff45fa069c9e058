"""`rtkernels tune`, with the emulator for a card and made-up times."""

import dataclasses
import json
import math
import threading
from functools import partial
from unittest import mock

import pytest
import torch
from commands import execute_python

import rtkernels
from rtkernels.cli import main
from rtkernels.cli import tune as command
from rtkernels.ops import tuning
from rtkernels.ops.attention import cuda as attention_cuda
from rtkernels.ops.attention.record import RECORD, Attention, realistic
from rtkernels.ops.tuning import defaults
from rtkernels.runtime import emulator
from rtkernels.tune import tuner
from rtkernels.tune.sites import sites_of
from rtkernels.verify.records import records

pytestmark = pytest.mark.usefixtures("tuning_path")
ENCODER = partial(realistic, ((5, 6), (3, 3)), 1, None, heads=1)
KIND = "float32, encoder, 32 channels, points 4 4, bilinear"
TRIED = {
    "attention_patch_turns": (2, 4),
    "attention_patch_rows": (8, 16),
}
FACTORS = {
    "attention_patch_forward": 0.8,
    "attention_patch_turns=2": 0.5,
    "attention_patch_rows=8": 0.99,  # within the noise
    "attention_scatter": 0.25,
}


@pytest.fixture
def card(monkeypatch):
    """Gives the factors by which each choice changes a time, and the names that were timed."""
    factors, timed = dict(FACTORS), set()

    def clock(runs, *_):
        timed.update(runs)
        return {
            name: torch.tensor([factors.get(x, 1.0) for x in name.split(", ")]).prod().item() for name in runs
        }

    small = [Attention(levels=((3, 4), (2, 2)), points=(4, 4), queries=16, heads=1)]
    record = dataclasses.replace(RECORD, workloads={"encoder": ENCODER}, like=lambda call: small)
    monkeypatch.setitem(records(), "attention", record)
    monkeypatch.setattr("rtkernels.cli.tune._target", lambda _: ("emulator", "cpu", "emulator"))
    monkeypatch.setattr("rtkernels.tune.timing.median_milliseconds", clock)
    monkeypatch.setattr(tuner, "choices", lambda name: TRIED.get(name, ()))
    return factors, timed


def tune(*more):
    return main(["tune", "encoder", "--dtype", "float32", "--seconds", "3000", *more])


def saved(path):
    return {
        (x["operator"], x["specialisation"]): x["launch"] for x in json.loads(path.read_text())["entries"]
    }


def launched(call):
    with rtkernels.backend("emulator"), emulator.dry_run() as launches:
        call.runner(True)()
    return [kernel.entry for kernel, _ in launches]


def test_the_winners_are_printed_saved_and_used_until_a_reset(card, tuning_path, capsys):
    usual = ["attention_forward", "attention_backward"]
    assert [launched(ENCODER()) for _ in range(3)] == [usual] * 3  # the last is a replay
    assert tune() == 0
    forward, backward = (
        {"attention_patch_forward": True, "attention_patch_turns": 2},
        {"attention_scatter": True},
    )
    assert saved(tuning_path) == {
        (f"ms_deform_attn{suffix}", KIND + mode): launch
        for suffix, launch in (("", forward), ("_backward", backward))
        for mode in ("", ", deterministic")
    }
    printed = capsys.readouterr().out
    assert "[2/3] encoder float32: parameters" in printed and "has 4 entries" in printed
    assert "1000.0 ->    400.0 us  2.50x  attention_patch_forward, attention_patch_turns=2" in printed
    assert launched(ENCODER()) == ["attention_patch_forward", "attention_scatter", "attention_backward"]
    assert launched(realistic(((5, 6), (3, 3)), 1, 7, heads=1)) == usual  # a decoder
    execute_python("""
        import numpy as np, rtkernels
        from rtkernels.runtime import emulator
        ones = lambda *shape: np.ones((3, 8, 2, *shape), "float32")
        with rtkernels.backend("emulator"), emulator.dry_run() as launches:
            rtkernels.ms_deform_attn(ones(32), [(2, 2), (1, 4)], ones(2, 4, 2), ones(2, 4))
        assert [kernel.entry for kernel, _ in launches] == ["attention_patch_forward"]
    """)
    assert main(["tune", "--reset"]) == 0 and not tuning_path.exists()
    assert launched(ENCODER()) == usual
    assert main(["tune", "--reset"]) == 0 and "There is no tuning" in capsys.readouterr().out


def test_a_winner_that_no_longer_wins_is_removed(card, tuning_path):
    tune()
    card[0]["attention_scatter"] = 1.5
    tune()
    assert {operator for operator, _ in saved(tuning_path)} == {"ms_deform_attn"}


@pytest.mark.parametrize(("queries", "why"), [(16, "wrong value"), (39, "disagrees")])
def test_a_wrong_candidate_is_never_timed(card, tuning_path, monkeypatch, capsys, queries, why):
    """Wrong on the small cases, or only on the whole workload."""
    forward = attention_cuda.forward

    def faulty(host, call, out):
        forward(host, call, out)
        if host.variant.tuning.get("attention_patch_forward") and out.shape[1] == queries:
            out.numpy()[0, 0] = 9

    monkeypatch.setattr(attention_cuda, "forward", faulty)
    assert tune() == 0
    assert f"rejected attention_patch_forward, for ms_deform_attn ({KIND}): {why}" in capsys.readouterr().out
    assert card[1] == {"defaults", "attention_scatter"}
    assert {operator for operator, _ in saved(tuning_path)} == {"ms_deform_attn_backward"}


@pytest.mark.parametrize("interrupted", [False, True])
def test_what_is_done_outlasts_the_time_budget_or_ctrl_c(card, tuning_path, monkeypatch, capsys, interrupted):
    def now():
        has_winner = tuning_path.exists() and saved(tuning_path)
        if has_winner and interrupted:
            raise KeyboardInterrupt
        return 1e18 if has_winner else 0

    monkeypatch.setattr(tuner, "time", type("Clock", (), {"monotonic": now}))
    assert tune() == (130 if interrupted else 0)
    printed = capsys.readouterr().out
    assert ("Time is up after 0 of 3 steps, at the kernels for float32" in printed) != interrupted
    assert "1.25x  attention_patch_forward" in printed and "attention_scatter" not in card[1]
    assert saved(tuning_path)["ms_deform_attn", KIND] == {"attention_patch_forward": True}


def test_a_workload_that_does_not_fit_is_reported(card, monkeypatch, capsys):
    def too_large(*_):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory.\nMore advice")

    monkeypatch.setattr(attention_cuda, "forward", too_large)
    assert tune() == 1
    assert "encoder float32 could not be tuned: CUDA out of memory.\n" in capsys.readouterr().out


def test_check_names_the_tuning_in_use(card, tuning_path, monkeypatch, capsys):
    monkeypatch.setattr("rtkernels.cli.check.status", lambda _: (True, "a card"))
    monkeypatch.setattr("rtkernels.cli.check.functions", dict)
    monkeypatch.setattr("rtkernels.runtime.cuda.gpu.card", lambda _: "emulator")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    main(["check", "cuda"])
    assert capsys.readouterr().out.count("tuning for emulator: none") == 1
    tune()
    main(["check", "cuda"])
    printed = capsys.readouterr().out
    assert f"tuning for emulator: from {tuning_path}" in printed
    assert f"    ms_deform_attn_backward ({KIND}): attention_scatter\n" in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "tuning times kernels on a GPU"),
        (["encodr"], "there is no workload 'encodr'; expected one of decoder"),
        (["--seconds", "nan"], "expected more than 0"),
        (["encoder", "--reset"], "removes the whole tuning"),
    ],
)
def test_what_cannot_be_done_is_one_line(monkeypatch, capsys, tuning_path, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["tune", *arguments]) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1 and not tuning_path.parent.exists()


def test_a_file_that_cannot_be_written_shows_before_the_work(card, tuning_path, capsys):
    tuning_path.parent.write_text("a file where the folder should be")
    assert tune() == 1
    assert "Set RTKERNELS_TUNING" in capsys.readouterr().err and not card[1]


def test_every_parameter_belongs_to_a_record_with_a_workload():
    tuned = {
        name for record in records().values() if record.workloads for name in tuner.parameters_of(record)
    }
    assert tuned == set(defaults())


@pytest.mark.parametrize("name", [name for name, record in records().items() if record.workloads])
def test_every_choice_can_be_planned_and_saved_for_every_operator(name):
    record, changed = records()[name], False
    with emulator.dry_run():
        sites = sites_of(record.examples[0].call(), True, False)
    for site in sites:
        for parameter in tuner.parameters_of(record):
            for value in tuning.choices(parameter):
                entry = site.entry({parameter: value}, 1)
                changed |= bool(entry.launch)
                assert entry.sources
    assert changed


@pytest.mark.gpu
def test_on_a_gpu(tuning_path, capsys):
    assert main(["tune", "rt-detr", "--dtype", "float32"]) == 0
    printed = capsys.readouterr().out
    assert "rejected" not in printed and "ms_deform_attn_backward" in printed
    assert main(["check", "cuda"]) == 0


def test_only_the_named_gpu_is_opened(monkeypatch):
    """Loading a kernel opens its GPU, and then the one that is current in the thread."""
    thread, opened = threading.local(), []
    driver = mock.Mock(**{"load_cupy.return_value.__version__": "14"})
    driver.load.side_effect = lambda _, device: opened.extend([device, f"cuda:{gpus.current_device()}"])
    gpus = mock.Mock(device_count=lambda: 2, current_device=lambda: getattr(thread, "gpu", 0))
    gpus.set_device = lambda device: setattr(thread, "gpu", torch.device(device).index)
    for module in ("verify.backends", "cli.tune", "tune.tuner"):
        monkeypatch.setattr(f"rtkernels.{module}.gpu", driver)
    monkeypatch.setattr(torch, "cuda", gpus)
    monkeypatch.setattr("importlib.metadata.packages_distributions", dict)
    backend, device, _ = command._target("cuda:1")
    command.Tuner(backend, device, math.inf, print).compile([mock.Mock()])
    assert opened == ["cuda:1"] * 4
