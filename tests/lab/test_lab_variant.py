import copy
import inspect
import pickle
import re

import numpy as np
import pytest
import torch
from lab_helpers import ATTENTION, before_the_store, gradients, line_of

import rtkernels
from rtkernels import lab
from rtkernels.ops.boxes.record import Overlap
from rtkernels.ops.roi_align.record import RoIAlign
from rtkernels.runtime import emulator, route


@pytest.fixture(scope="module")
def doubled():
    return lab.Variant(rtkernels.ms_deform_attn, before_the_store("sum.add(1, Strip(sum));"))


def test_an_edit_runs_on_cpu_tensors_with_the_operators_signature_and_autograd(doubled):
    call = ATTENTION.call()
    (output, *found), (plain, *expected) = gradients(call, doubled), gradients(call)
    torch.testing.assert_close(output, 2 * plain)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)  # backward was not edited
    assert inspect.signature(doubled) == inspect.signature(rtkernels.ms_deform_attn)
    arrays = [x.numpy() if torch.is_tensor(x) else x for x in call.args]
    np.testing.assert_allclose(doubled(*arrays), 2 * plain, atol=1e-5)


def test_making_it_again_never_serves_stale_code(doubled):
    call = ATTENTION.call()
    text = str(before_the_store("sum.add(2, Strip(sum));"))  # plain text finds its file too
    torch.testing.assert_close(call.run(lab.Variant("ms_deform_attn", text)), 3 * call.run())
    torch.testing.assert_close(call.run(doubled), 2 * call.run())
    torch.testing.assert_close(call.run(pickle.loads(pickle.dumps(doubled))), 2 * call.run())


def test_a_block_reaches_a_whole_model_and_no_other_operator(doubled):
    layer = rtkernels.MultiScaleDeformableAttention(64, 2, 2, 2, dropout=0.0, batch_first=True)
    inputs = {
        "query": torch.randn(1, 40, 64),
        "identity": torch.zeros(1, 40, 64),
        "reference_points": torch.rand(1, 40, 2, 2),
        "spatial_shapes": torch.tensor(ATTENTION.levels),
    }
    plain = layer(**inputs)
    with doubled:
        torch.testing.assert_close(layer(**inputs), 2 * plain)
        with emulator.dry_run() as launches:
            RoIAlign().call().run()
    assert not launches
    assert route.current.route == "auto"
    assert copy.deepcopy(doubled) is doubled


def test_blocks_for_two_operators_nest_and_keep_their_macros_apart():
    attention = lab.Variant(rtkernels.ms_deform_attn, macros={"BORDER_X": "Border::wrap"})
    pooling = lab.Variant(rtkernels.roi_align_rotated, launch={"roi_forward_threads": 64})
    with attention, pooling, emulator.dry_run() as launches:
        ATTENTION.call().run()
        RoIAlign().call().run()
    (first, _), (second, block) = launches
    assert (first.macros["BORDER_X"], second.macros["BORDER_X"]) == ("Border::wrap", "Border::skirt")
    assert block == (64, 1, 1)
    assert pooling.launch["roi_forward_threads"] == 64


def test_box_operators_have_variants_too():
    variant = lab.Variant(rtkernels.box_iou_rotated, launch={"box_threads": 32})
    with emulator.dry_run() as launches:
        Overlap().call().run(variant)
    assert [block for _, block in launches] == [(32, 1, 1)]
    assert "nms_sweep" in [kernel.entry for kernel in lab.Variant(rtkernels.nms_rotated)._kernels()]


def test_a_compile_error_quotes_the_users_line():
    source = before_the_store("undeclared += 1;")
    line = line_of("undeclared", source)
    with pytest.raises(
        lab.CompileError, match=rf"^attention_forward.cu, line {line}: .*\n +{line} \| undeclared"
    ):
        lab.Variant(rtkernels.ms_deform_attn, source)


def test_an_error_in_an_edited_header_names_the_header():
    header = lab.source("filter.cuh") + "not C at all\n"
    with pytest.raises(lab.CompileError, match=f"filter.cuh, line {line_of('not C', header)}: "):
        lab.Variant(rtkernels.roi_align_rotated, {"filter.cuh": header})


def test_resources_follow_the_edit_and_the_architecture():
    hoard = "volatile __shared__ float hoard[1000]; hoard[threadIdx.x] = 1;"
    plain = lab.Variant(rtkernels.ms_deform_attn).resources("sm_75")
    edited = lab.Variant(rtkernels.ms_deform_attn, before_the_store(hoard)).resources(75)
    forward = edited["attention_forward"]
    assert forward.shared_bytes == plain["attention_forward"].shared_bytes + 4000
    assert 16 < forward.registers <= 255
    assert ".target sm_75" in forward.ptx
    assert re.search(rf"attention_forward +{forward.registers} +{forward.shared_bytes} +0", repr(edited))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: lab.source("../pyproject.toml"), "attention_forward.cu"),
        (lambda: lab.source("attention_forward").edit("no such text", ""), "occurs 0 times"),
        (lambda: lab.Variant(print), "expected one of rtkernels'"),
        (lambda: lab.Variant("ms_deform_attn", lab.source("roi_forward.cu")), "does not use roi_forward.cu"),
        (lambda: lab.Variant("ms_deform_attn", "int x;"), "defines none of"),
        (lambda: lab.Variant("ms_deform_attn", macros={"UNROL": 2}), "never mentions"),
        (lambda: lab.Variant("ms_deform_attn", launch={"roi_lanes": 2}), "attention_forward_threads"),
        (lambda: lab.Variant("ms_deform_attn", launch={"attention_forward_threads": 50}), "multiple of 32"),
        (lambda: lab.Variant("ms_deform_attn", forward=lambda value: None), "spatial_shapes, locations"),
        (lambda: lab.Variant("ms_deform_attn").resources(12), "this NVRTC has"),
    ],
)
def test_a_change_that_could_not_work_is_refused(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.gpu
def test_an_edit_runs_on_a_gpu(doubled):
    call = ATTENTION.call()
    torch.testing.assert_close(call.on("cuda").run(doubled).cpu(), 2 * call.run())
