"""`check`, on variants that are broken on purpose."""

from dataclasses import replace

import pytest
import torch
from lab_helpers import ATTENTION, STORE, before_the_store, keep_cases, line_of

import rtkernels
from rtkernels import lab
from rtkernels.ops.attention.record import grid_sample_attention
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
        ("sum.at[0] += __ldg((const float4*)(value + 1)).x;", "misaligned access", "4 past a multiple of 16"),
        ("volatile __shared__ float last; last = sum.at[0]; sum.at[0] = last;", "race", "shared memory"),
        ("for (volatile int i = 0; i < pixels;) {}", "endless loop", "endless loop"),
        ("__trap();", "crash", "__trap()"),
    ],
)
def test_a_planted_fault_is_named_on_the_smallest_case(statement, kind, words):
    source = before_the_store(statement)
    with emulator.settings(patience=10**5):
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
    keep_cases(monkeypatch, "attention", lambda case: case.quick)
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
    keep_cases(monkeypatch, "attention", lambda case: case.quick and case.dtype == torch.float32)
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


def test_a_variant_that_is_made_again_passes_again():
    source = before_the_store("__syncwarp();")
    for _ in range(2):
        report = lab.check(lab.Variant(rtkernels.ms_deform_attn, source), inputs=ATTENTION.call())
        assert report, report


def test_a_report_escapes_its_text():
    report = lab.check(lab.Variant("ms_deform_attn", name="<b>"), inputs=ATTENTION.call())
    assert "&lt;b&gt; passes" in report._repr_html_()


def unchecked(report):
    assert not report and not report.checked and report.failure is None and "is not checked" in repr(report)
    return repr(report)


def test_an_edited_file_passes_only_if_it_ran():
    source = {"attention_scatter.cu": "// edited\n" + lab.source("attention_scatter.cu")}
    idle = lab.Variant(rtkernels.ms_deform_attn, source)
    assert "No case ran attention_scatter.cu" in unchecked(lab.check(idle, inputs=ATTENTION.call()))
    hidden = lab.check(lambda *x: idle(*x), rtkernels.ms_deform_attn, ATTENTION.call())
    assert "No case ran attention_scatter.cu" in unchecked(hidden)
    used = lab.Variant(rtkernels.ms_deform_attn, source, launch={"attention_scatter": True})
    for _ in range(3):  # the third would be a replay
        assert (report := lab.check(used, inputs=ATTENTION.call())), report


def test_a_macro_passes_only_if_a_kernel_that_ran_uses_it():
    idle = lab.Variant(rtkernels.ms_deform_attn, macros={"OWNERS": "nonsense"})
    assert "the code that uses OWNERS" in unchecked(lab.check(idle, inputs=ATTENTION.call()))


def test_a_function_passes_only_if_it_was_called():
    def wrong(value, shapes, locations, weights, out):
        out[...] = 0

    discrete = replace(ATTENTION.call(), kwargs={"method": "discrete"})  # which keeps the built-in kernel
    report = lab.check(lab.Variant(rtkernels.ms_deform_attn, forward=wrong), inputs=discrete)
    assert "No case ran the forward function" in unchecked(report)


def test_empty_results_prove_nothing():
    assert "Every result was empty" in unchecked(lab.check(lambda x: x.sin(), torch.cos, (torch.ones(0),)))
