"""Deformable convolution against torchvision, and what the conformance suite cannot know of it."""

import math

import oracle
import pytest
import torch
import torchvision

import rtkernels
from rtkernels.ops.deform_conv import cuda
from rtkernels.ops.deform_conv.record import RECORD, DeformConv
from rtkernels.runtime import emulator, route
from rtkernels.runtime.cpu import threads as cpu_threads
from rtkernels.runtime.cuda import nvrtc
from rtkernels.torch import bridge
from rtkernels.verify import verifier

FINITE = [x for x in RECORD.cases if x.placement in ("inside", "borders") and x.images and x.height]


@pytest.mark.parametrize("case", FINITE, ids=range(len(FINITE)))
def test_the_reference_is_torchvisions(case):
    """The record's cases then hold the kernels to the reference. They put samples at exactly -1."""
    call = case.call().map(torch.Tensor.double)
    oracle.assert_close(verifier.oracle(call), verifier.results(call, torchvision.ops.deform_conv2d))


def test_the_slope_at_minus_one_is_the_first_pixel(device):
    offset = torch.tensor([-1.0, 0], device=device).view(1, 2, 1, 1).requires_grad_()
    rtkernels.deform_conv2d(offset.new_full((1, 1, 1, 1), 3), offset, offset.new_ones(1, 1, 1, 1)).backward()
    assert offset.grad.flatten().tolist() == [3, 0]


@pytest.mark.parametrize("channels_last", [False, True])
def test_the_layout_is_the_inputs(device, channels_last):
    found = verifier.results(DeformConv(channels_last=channels_last).call().on(device))
    assert [x.stride(1) == 1 for x in found[:4]] == [channels_last] * 4


@pytest.mark.parametrize("deterministic", [False, True])
def test_columns_go_in_tiles_that_cross_images(deterministic):
    case = DeformConv(images=3, deterministic=deterministic, groups=2, channels_last=not deterministic)
    with route.choose(variant=route.register(route.Overrides(tuning={"deform_conv_tile_kib": 7}))):
        assert verifier.Verifier("emulator", repeats=True).run(case) is None
        with rtkernels.backend("emulator"), emulator.dry_run() as launches:
            case.call().run()
    assert len(launches) == 5


@pytest.mark.parametrize("where", ["emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_are_multiplied_as_halves_and_summed_in_float32(monkeypatch, where, dtype):
    """Here no sample needs rounding, so all five gradients must be as close as with float32 columns."""
    factors, multiply = set(), bridge.TorchHost.multiply

    def noting(host, out, left, right, accumulate=False):
        factors.add((out.dtype, left.dtype, right.dtype))
        multiply(host, out, left, right, accumulate)

    monkeypatch.setattr(bridge.TorchHost, "multiply", noting)
    case = DeformConv(dtype=dtype, placement="borders", groups=2, images=3, adapt=in_eighths, tolerance=1e-5)
    with route.choose(variant=route.register(route.Overrides(tuning={"deform_conv_tile_kib": 7}))):
        assert verifier.Verifier(where, repeats=True).run(case) is None
    name = str(dtype).removeprefix("torch.")
    factor = (
        name
        if bridge.TorchHost("cuda:0" if where == "cuda" else "cpu", "auto").multiplies_halves(name)
        else "float32"
    )
    assert factors == {("float32", factor, factor)} and (
        where == "cuda" or torch.__version__ < "2.8" or factor == name
    )


def in_eighths(call):
    """With offsets in halves, every sample is then a small multiple of 1/8."""
    return call.map(lambda x: x.round(), (0,)).map(lambda x: (2 * x).round() / 2, (7,))


def test_any_thread_count_gives_the_same_bits(monkeypatch, threads):
    monkeypatch.setattr(cpu_threads, "_WORK_PER_WORKER", 1)
    call, found = DeformConv(channels=128, filters=128, groups=2, height=37, width=29).call(), []
    for count in (1, 2, 7):
        threads(count)
        found.append(verifier.results(call))
    oracle.assert_close(found[0], verifier.oracle(call))
    oracle.assert_identical(found[1] + found[2], found[0] * 2)


@pytest.mark.parametrize("modulated", [False, True])
def test_second_and_forward_mode_derivatives(modulated):
    steps = {"kernel": (2, 3), "stride": (2, 1), "padding": (0, 2), "dilation": (1, 2)}
    call = DeformConv(dtype=torch.float64, groups=2, offset_groups=4, modulated=modulated, **steps).call()

    def convolve(*leaves):
        given = iter(leaves)
        return call.map(lambda _: next(given)).run()

    leaves = call.tracked().tensors()
    assert torch.autograd.gradcheck(convolve, leaves, fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(convolve, leaves, fast_mode=True)


def test_only_the_inputs_are_kept_for_backward():
    call, kept = DeformConv().call().tracked(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        call.run()
    assert [x.data_ptr() for x in kept] == [x.data_ptr() for x in call.tensors()]


def test_an_infinite_gradient_reaches_only_its_own_reads(device):
    call = DeformConv().call().map(torch.Tensor.double)
    incoming = torch.ones(2, 6, 5, 7)
    incoming[1, 2, 0, 0] = math.inf

    def convolve(input):
        return rtkernels.deform_conv2d(input, *call.on(input.device).args[1:])

    found = oracle.with_gradients(convolve, [call.args[0].to(device)], incoming)[1].cpu()
    assert torch.equal(
        found.isfinite(), oracle.expected_from(convolve, call.args[:1], incoming)[1].isfinite()
    )


@pytest.mark.parametrize("bias", [False, True])
def test_the_module_is_torchvisions(bias):
    layers = []
    for home in (rtkernels, torchvision.ops):
        torch.manual_seed(0)
        layers.append(home.DeformConv2d(8, 6, (3, 3), padding=1, groups=2, bias=bias))
    torch.testing.assert_close(layers[0].state_dict(), layers[1].state_dict())
    layers[1].reset_parameters()
    layers[0].load_state_dict(layers[1].state_dict())
    input, offset, *_, mask = DeformConv().call().args
    torch.testing.assert_close(*[layer(input, offset, mask) for layer in layers])


@pytest.mark.parametrize(
    ("position", "given", "error", "words"),
    [
        (1, torch.zeros(2, 18, 5, 8), ValueError, r"offset has shape .* \[2, 18, 5, 7\]"),
        (1, torch.zeros(2, 54, 5, 7), ValueError, "G divides C = 8"),
        (1, torch.zeros(2, 9, 5, 7), ValueError, "offset has shape"),
        (2, torch.zeros(6, 3, 3, 3), ValueError, "weight has shape"),
        (2, torch.zeros(6, 2, 3, 3), ValueError, "groups dividing O"),
        (2, torch.zeros(6, 0, 3, 3), ValueError, "no empty axis"),
        (3, torch.zeros(5), ValueError, "bias has shape"),
        (4, 0, ValueError, "stride is"),
        (4, 1.5, TypeError, "stride is 1.5"),
        (5, (1, -1), ValueError, "padding is"),
        (5, "same", TypeError, "padding is 'same'"),
        (5, 2**40, ValueError, "the limit is"),
        (6, 9, ValueError, "room for a kernel"),
        (7, torch.zeros(2, 18, 5, 7), ValueError, "mask has shape"),
    ],
)
def test_wrong_arguments_are_named(position, given, error, words):
    arguments = list(DeformConv().call().args)
    arguments[position] = given
    with pytest.raises(error, match=words):
        rtkernels.deform_conv2d(*arguments)


FORMS = {
    "usual": (cuda.Form(256, 256, 1, 1, "float32"), ("float32",) * 4),
    "halves in groups": (
        cuda.Form(256, 256, 32, 2, "float32"),
        ("bfloat16", "float16", "float32", "bfloat16"),
    ),
    "odd doubles": (cuda.Form(15, 9, 3, 5, "float64"), ("float64",) * 4),
}
KERNELS = [("usual", sink, x) for sink in ("", "SINK_ATOMIC") for x in nvrtc.ARCHITECTURES]
KERNELS += [(name, sink, 90) for name in [*FORMS][1:] for sink in ("", "SINK_ATOMIC")]
KERNELS += [("usual", sink, 80) for sink in ("SINK_MEASURE", "SINK_FIXED_POINT")]


@pytest.mark.parametrize(("name", "sink", "architecture"), KERNELS)
def test_nvrtc_compiles_to_registers(name, sink, architecture):
    report = nvrtc.compile_for(cuda.plan(*FORMS[name], 16, route.BUILT_IN, sink).kernel, architecture)
    assert (report.spill_bytes, report.stack_bytes) == (0, 0)
