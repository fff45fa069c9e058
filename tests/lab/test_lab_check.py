"""`check`, on variants that are broken on purpose."""

import dataclasses
import sys

import pytest
import torch
from lab_helpers import ATTENTION, STORE, before_the_store, line_of

import rtkernels
from rtkernels import lab
from rtkernels._bench.peers import grid_sample_attention
from rtkernels._measure import verify_backends, verify_cases
from rtkernels.cli import main
from rtkernels.runtime import emulator


@pytest.fixture(autouse=True)
def _compile_only_for_the_emulator(monkeypatch):
    monkeypatch.setattr("rtkernels.lab._variant.compile_now", lambda *_: None)


def broken(source=None, **changes):
    report = lab.check(lab.Variant(rtkernels.ms_deform_attn, source, **changes))
    assert not report
    assert report.failure.message in repr(report)
    return report.failure


@pytest.mark.parametrize(
    ("statement", "kind", "words"),
    [
        ("sum.at[1] += 0.01f;", "wrong value", "the output is"),
        ("if (query.row == 0) return;", "unwritten output", "never written at [0, 0, 0]"),
        ("sum.at[0] += value[-1];", "overrun", "byte -4 of value"),
        ("sum.at[0] += ((const float4*)(value + 1))->x;", "misaligned access", "4 past a multiple of 16"),
        ("volatile __shared__ float last; last = sum.at[0]; sum.at[0] = last;", "race", "shared memory"),
        ("for (volatile int i = 0; i < pixels;) {}", "endless loop", "endless loop"),
        ("__trap();", "crash", "__trap()"),
    ],
)
def test_a_planted_fault_is_named_on_the_smallest_case(statement, kind, words):
    source = before_the_store(statement)
    with emulator.settings(patience_milliseconds=300):
        failure = broken(source)
    assert (failure.kind, failure.backend) == (kind, "emulator")
    assert words in failure.message
    assert failure.inputs.args[2].shape[:3] == (1, 1, 1)
    if kind not in ("wrong value", "unwritten output"):
        assert f"{line_of(statement, source)} | {statement}" in failure.message


def test_a_fault_that_needs_many_queries_shrinks_to_just_enough():
    failure = broken(lab.source("attention_forward.cu").edit(STORE, "if (query.active && query.index != 41)"))
    images, queries, heads = failure.inputs.args[2].shape[:3]
    assert (failure.kind, images * queries, heads) == ("unwritten output", 42, 1)


def test_a_wrong_gradient_is_found():
    twice = "#define atomicAdd(at, term) (atomicAdd(at, term), atomicAdd(at, term))\n"
    failure = broken(twice + lab.source("attention_backward.cu"))
    assert failure.kind == "wrong gradient"
    assert "the gradient of value" in failure.message


def test_a_wrong_border_is_found():
    failure = broken(macros={"BORDER_Y": "Border::clamp"})
    assert (failure.kind, failure.case.topic) == ("wrong value", "borders")


def test_a_fault_in_half_precision_alone_is_found(monkeypatch):
    quick = [case for case in verify_cases.CASES["attention"] if case.quick]
    monkeypatch.setitem(verify_cases.CASES, "attention", quick)
    failure = broken(before_the_store("if (sizeof(VALUE_T) == 2) sum.at[0] *= 1.01f;"))
    assert (failure.kind, failure.case.dtype) == ("wrong value", torch.float16)


def test_a_function_is_compared_with_the_operator_that_it_imitates():
    report = lab.check(grid_sample_attention, rtkernels.ms_deform_attn, ATTENTION.call())
    assert report, report

    def overwrites(value, *rest):
        result = grid_sample_attention(value.clone(), *rest)
        value.data += 1
        return result

    assert lab.check(overwrites, rtkernels.ms_deform_attn).failure.kind == "changed input"


def test_the_users_reference_decides(monkeypatch):
    monkeypatch.setitem(verify_cases.CASES, "attention", verify_cases.CASES["attention"][:8])
    clamped = lab.Variant(rtkernels.ms_deform_attn, macros={"BORDER_Y": "Border::clamp"})
    assert lab.check(clamped, grid_sample_attention).failure.case.topic == "borders"
    report = lab.check(clamped, lab.Sampler(lambda d: 1 - d, 1, ("zeros", "clamp")).ms_deform_attn)
    assert report, report


def test_samples_on_pixel_centres_are_not_mistaken_for_faults():
    value, _, locations, weights = ATTENTION.call().args
    levels = ((3, 7), (1, 19))
    centres = (torch.randint(3, locations.shape) + 0.5) / torch.tensor(levels).flip(1)[:, None]
    report = lab.check(rtkernels.ms_deform_attn, inputs=(value, levels, centres, weights))
    assert report, report


def test_a_report_escapes_its_text():
    report = lab.check(lab.Variant("ms_deform_attn", name="<b>"), inputs=ATTENTION.call())
    assert "&lt;b&gt; passes" in report._repr_html_()


def test_the_command_verifies_every_operator_on_each_backend(capsys):
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    operators = [name for name in rtkernels.__all__ if name.islower() and name != "backend"]
    for operator in operators:
        assert printed.count(f"  {operator:<31} agrees") == (3 if torch.cuda.is_available() else 2)
    assert "cuda: " in printed


def test_the_command_says_how_to_mend_a_backend_and_still_succeeds(monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(emulator.build, "_folder", lambda: tmp_path)
    monkeypatch.setattr(emulator.build, "scheduler", emulator.build._scheduler_path.__wrapped__)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(verify_backends.cuda, "load_cupy", verify_backends.cuda.load_cupy.__wrapped__)
    assert main(["check", "emulator", "cuda"]) == 0
    printed = capsys.readouterr().out
    assert "install g++" in printed
    assert "pip install cupy-cuda1" in printed


def test_the_command_fails_for_a_wrong_result_or_a_broken_cpu(monkeypatch, capsys):
    monkeypatch.setattr(verify_cases, "CASES", {"attention": [dataclasses.replace(ATTENTION, quick=True)]})
    monkeypatch.setattr("rtkernels.ops.attention.cuda.forward", lambda host, call, out: out.numpy().fill(1))
    assert main(["check", "emulator"]) == 1
    assert "IS WRONG" in capsys.readouterr().out
    for module in ("cuda", "cpu"):
        monkeypatch.setattr(f"rtkernels.ops.attention.{module}.forward", lambda *_: 1 / 0)
    assert main(["check", "emulator"]) == 0
    assert main(["check", "cpu"]) == 1
    assert "cannot run" in capsys.readouterr().out
    assert main(["check", "gpu"]) == 1
