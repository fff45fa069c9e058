"""What leaves the lab stays itself, or is refused."""

import base64
import io
import json
import pickle
import subprocess
import sys
import zlib

import numpy as np
import onnxruntime
import pytest
import sympy
import torch
from lab_helpers import ATTENTION, before_the_store

import rtkernels
from rtkernels import lab
from rtkernels.lab import _identity
from rtkernels.runtime import route
from rtkernels.verify.records import records

ONES, OUTSIDE = torch.ones(1, 1, 4, 4), torch.tensor([[0, 8.0, 2, 2, 2, 0]])
WRAPPING = lab.Sampler(lambda d: 1 - d, 1, "wrap")
SMALL_BLOCKS = lab.Variant("roi_align_rotated", launch={"roi_forward_threads": 64})


class Model(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def pool(x, rois):
    return rtkernels.roi_align_rotated(x, rois, 2, 1.0, 1)


def pool_on(keys):
    """As a stored program would call it."""
    with route.choose(variant=keys):
        return pool(ONES, OUTSIDE)


def sevens(input, rois, spatial_scale, sampling_ratio, aligned, clockwise, out):
    out[:] = 7


LOADER = """
import sys, pytest, torch
import rtkernels.torch

def run(name):
    program = torch.export.load(f"{sys.argv[1]}/{name}.pt2")
    return program.module()(*program.example_inputs[0])

with pytest.raises(ValueError, match="import rtkernels.lab"):
    run("sampler")
from rtkernels import lab

decoys = lab.Sampler(lambda d: 1 - d, 1), lab.Variant("roi_align_rotated", forward=lambda *arguments: None)
with pytest.raises(ValueError, match="Python function"):
    run("function")
torch.save([run("sampler"), run("nested"), run("learnt")], f"{sys.argv[1]}/results.pt")
"""


def test_a_program_brings_its_sampler_and_variant_to_another_process(tmp_path):
    def save(name, function, inputs):
        torch.export.save(torch.export.export(Model(function), inputs), tmp_path / f"{name}.pt2")

    def attend(value, locations, weights):
        return rtkernels.ms_deform_attn(value, ATTENTION.levels, locations, weights)

    value, _, *rest = ATTENTION.call().args
    with WRAPPING:
        save("sampler", pool, (ONES, OUTSIDE))
        with rtkernels.backend("reference"):
            wrapped = attend(value, *rest)
        with lab.Variant("ms_deform_attn", before_the_store("sum.add(1, Strip(sum));")):
            save("nested", attend, (value, *rest))
    gaussian = lab.Sampler(lambda d, s: sympy.exp(-((d / s) ** 2)), 1, normalize=True)
    line = torch.tensor([0.0, 1]).view(1, 2, 1, 1), torch.zeros(1, 1, 1, 1, 1) + 0.25, torch.tensor(0.5)
    save("learnt", lambda value, points, s: gaussian.sample(value, points, parameters=[s]), line)
    with lab.Variant("roi_align_rotated", forward=sevens):
        save("function", pool, (ONES, OUTSIDE))
    assert (torch.export.load(tmp_path / "function.pt2").module()(ONES, OUTSIDE) == 7).all()

    subprocess.run([sys.executable, "-c", LOADER, str(tmp_path)], check=True)
    expected = [torch.ones(1, 1, 2, 2), 2 * wrapped, torch.full((1, 1, 1, 1), -2.0).sigmoid()]
    torch.testing.assert_close(torch.load(tmp_path / "results.pt"), expected)


@pytest.mark.parametrize(
    "weight",
    [
        lambda d: sympy.sinc(sympy.pi * d) * sympy.exp(-0.1 * d**2) / 3,
        lambda d: sympy.Piecewise((0.75 - d**2, (d < 0.5) | (d > 7)), (sympy.Max(0, 1 - d), True)),
        lambda d: sympy.besseli(0, sympy.sqrt(4 - d**2)) * sympy.Heaviside(1 - d) + abs(d - sympy.E),
        lambda d: sympy.Float("0.1", 40),
    ],
)
def test_a_key_holds_a_formula_exactly(weight):
    d = sympy.Symbol("d", nonnegative=True)
    _, arguments = _identity.read(_identity.key_for("Sampler", {"weight": sympy.Lambda(d, weight(d))}))
    assert arguments["weight"](d) == weight(d)


def test_keys_are_equal_just_where_the_content_is():
    class sin(sympy.Function):  # not SymPy's, though it has that name
        pass

    assert lab.Sampler(lambda x: 1 - x, 1.0, ("wrap", "wrap"), name="other")._key == WRAPPING._key
    assert pickle.loads(pickle.dumps(SMALL_BLOCKS))._key == SMALL_BLOCKS._key
    others = [(lambda d: 1 - d, 1), (lambda d: 1 - d, 0.5, "wrap"), (lambda d: 1 - d**2, 1, "wrap")]
    assert len({WRAPPING._key, *(lab.Sampler(*arguments)._key for arguments in others)}) == 4
    assert lab.Sampler(lambda d: sin(d), 1)._key.startswith("local:")


def key_with(weight):
    text = json.dumps(["Sampler", {"weight": weight, "radius": 1}])
    return route.PORTABLE + base64.urlsafe_b64encode(zlib.compress(text.encode())).decode()


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("variant1", "0.1.0 hold only a number"),
        (WRAPPING._key[:-12], "cannot be rebuilt"),
        (key_with("1 - d"), "expected a function"),
        (key_with({"$formula": [1, ["Rational", "1 + 1", 2]]}), "cannot hold"),
        (key_with({"$formula": [1, ["sympify", ["Symbol", 0]]]}), "cannot hold"),
        (key_with({"$formula": [1, ["sin", "1 + 1"]]}), "cannot hold"),
    ],
    ids=range(6),
)
def test_an_old_or_damaged_key_is_refused_and_its_text_is_not_evaluated(key, message):
    with pytest.raises(ValueError, match=message):
        pool_on(key)


def test_the_innermost_sampler_wins_however_blocks_repeat():
    with WRAPPING, lab.Sampler(lambda d: 1 - d, 1), rtkernels.backend("reference"):
        assert not pool(ONES, OUTSIDE).any()
        with WRAPPING:
            assert pool(ONES, OUTSIDE).all()


def to_onnx(function, inputs, dynamo):
    if dynamo:
        stored = torch.onnx.export(Model(function).eval(), inputs, verbose=False).model_proto
        return onnxruntime.InferenceSession(stored.SerializeToString())
    torch.onnx.export(Model(function), inputs, file := io.BytesIO(), dynamo=False)
    return onnxruntime.InferenceSession(file.getvalue())


def run_onnx(session, *inputs):
    feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), inputs, strict=True)}
    return torch.from_numpy(session.run(None, feed)[0])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_never_gets_the_built_in_operator_in_their_place(dynamo):
    for scope in (WRAPPING, SMALL_BLOCKS):
        with scope, pytest.raises(RuntimeError, match="ONNX would get the built-in"):
            to_onnx(pool, (ONES, OUTSIDE), dynamo)
    with pytest.raises(RuntimeError, match="ONNX would get the built-in"):
        to_onnx(lambda *inputs: WRAPPING.sample(*inputs), (ONES, torch.zeros(1, 2, 1, 1, 1)), dynamo)
    with lab.Variant("ms_deform_attn"):  # which leaves this operator alone
        assert not run_onnx(to_onnx(pool, (ONES, OUTSIDE), dynamo), ONES, OUTSIDE).any()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_a_sampler_reaches_onnx_by_its_reference(dynamo):
    def attend(value, locations, weights):
        return WRAPPING.ms_deform_attn(value, [(3, 4)], locations, weights)

    def inputs():
        return torch.randn(1, 12, 1, 2), 3 * torch.randn(1, 5, 1, 1, 2, 2), torch.rand(1, 5, 1, 1, 2)

    with rtkernels.backend("reference"):
        session = to_onnx(attend, inputs(), dynamo)
    others = inputs()
    torch.testing.assert_close(run_onnx(session, *others), attend(*others))


@pytest.mark.parametrize("name", [name for name, record in records().items() if record.kernels.passes])
def test_the_reference_refuses_a_variant_of_its_own_operator(name):
    for case in records()[name].examples:
        call = case.call()
        with (
            rtkernels.backend("reference"),
            pytest.raises(RuntimeError, match="a Variant changes the kernels"),
        ):
            call.run(lab.Variant(call.function))


def test_the_reference_runs_beside_a_variant_of_another_operator():
    with lab.Variant("ms_deform_attn"), WRAPPING, rtkernels.backend("reference"):
        assert (pool(ONES, OUTSIDE) == 1).all()


def test_a_kernel_pickles_after_it_has_run():
    fill, out = lab.Kernel("__global__ void fill(int* out) { *out += N; }", macros={"N": 3}), np.zeros(1, "i")
    fill(out, threads=1)
    pickle.loads(pickle.dumps(fill))(out, threads=1)
    assert out[0] == 6
