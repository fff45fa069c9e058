"""What every operator promises in eager use, whatever it computes."""

import contextlib
import inspect
import itertools
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from example_calls import (
    assert_close,
    assert_right,
    every_case,
    every_example,
    forward_only,
    of_known_size,
    one_per_operator,
    resized,
    result_dtype,
)
from oracle import assert_identical

import rtkernels
from rtkernels.runtime import emulator, route
from rtkernels.runtime.cpu import threads as cpu_threads
from rtkernels.verify.calls import incoming_gradient, listed
from rtkernels.verify.verifier import Verifier, misaligned, oracle, results


@every_case
def test_the_records_cases(backend, case):
    failure = Verifier(backend).run(case)
    assert failure is None, str(failure)


@one_per_operator
def test_the_cuda_kernels_in_the_lanes_of_vectors(case):
    with route.choose(route.TRANSLATOR):
        found = results(call := case.call())
    assert_right(call, found)


@every_example
def test_repeated_calls_follow_their_inputs(device, case):
    calls = [replace(case, seed=seed).call().on(device) for seed in range(4)]
    # Compared only at the end, since a later call must not write into an earlier one's results.
    for call, found in [(call, results(call)) for call in calls]:
        assert_right(call, found)


@one_per_operator
@pytest.mark.parametrize(
    "dtypes", ["float64", "float16", "bfloat16 float32 float32", "float16 float64 bfloat16"]
)
def test_results_have_their_inputs_dtypes(device, case, dtypes):
    dtypes = itertools.cycle(dtypes.split())
    call = case.call().on(device).map(lambda x: x.to(getattr(torch, next(dtypes))))
    found, leaves = assert_right(call), call.tensors(call.differentiable)
    assert found[0].dtype == result_dtype(call)
    assert [x.dtype for x in found[len(found) - len(leaves) :]] == [x.dtype for x in leaves]


@one_per_operator
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast_rounds_nothing(device, case, dtype):
    call = case.call().on(device, dtype)
    with torch.autocast(device, torch.bfloat16):
        found = results(call)
    assert assert_right(call, found)[0].dtype == result_dtype(call)


def with_gaps(x):
    return torch.stack([x, x * math.nan if x.is_floating_point() else -1 - x], -1)[..., 0]


def reversed_axes(x):
    axes = list(reversed(range(x.dim())))
    return x.permute(axes).contiguous().permute(axes)


def broadcast(x):
    return x[:1].expand_as(x)


def with_incoming(call, disguise):
    call = call.tracked()
    outputs, leaves = listed(call.run()), call.tensors(call.differentiable)
    gradients = leaves and torch.autograd.grad(outputs[0], leaves, disguise(incoming_gradient(outputs[0])))
    return [x.detach() for x in (*outputs, *gradients)]


@every_example
@pytest.mark.parametrize("disguise", [misaligned, with_gaps, reversed_axes])
def test_any_strides_and_alignment(device, case, disguise):
    plain = case.call().on(device)
    call = plain.map(disguise, ints=True)
    assert_right(plain, with_incoming(call, disguise))
    assert_identical(call.tensors(), plain.tensors())


@every_example
def test_broadcast_inputs_and_gradients(device, case):
    def one_number(gradient):
        return gradient.new_ones(()).expand_as(gradient)

    call = case.call().on(device).map(broadcast, (0,))
    with rtkernels.backend("reference"):
        expected = with_incoming(call.on("cpu").map(torch.Tensor.double), one_number)
    assert_close(with_incoming(call, one_number), expected)


@every_example
@pytest.mark.parametrize("zeros", [(0,), (0,) * 9], ids=["no rows", "nothing at all"])
def test_empty_inputs(device, case, zeros):
    call = resized(case, *zeros).call().on(device)
    found = assert_right(call)
    assert not found[0].numel() and not any(x.any() for x in found)


@every_example
def test_a_nan_reaches_only_the_results_that_read_it(device, case):
    call = forward_only(case.call())
    values = call.tensors()[0]
    values[tuple(side // 2 for side in values.shape)] = math.nan
    for found, expected in zip(results(call.on(device)), oracle(call), strict=True):
        assert torch.equal(found.isnan(), expected.isnan())
        assert_close(found.nan_to_num(), expected.nan_to_num())


@every_example
@pytest.mark.parametrize("name", ["auto", "emulator", "reference"])
def test_a_wrong_rank_dtype_or_device_is_named(case, name):
    call = case.call()
    names = list(inspect.signature(getattr(rtkernels, call.function)).parameters)
    for key in [key for key in call.arguments if call.tensors([key])]:
        spoilers = [(lambda x: x[(None,) * 4], ValueError), (lambda x: x.cfloat(), TypeError)]
        for spoil, error in spoilers + [(lambda x: x.to("meta"), ValueError)] * (key != 0):
            argument = key if isinstance(key, str) else names[key]
            with rtkernels.backend(name), pytest.raises(error, match=f"{argument}.*expected"):
                call.map(spoil, [key], ints=True).run()


@every_example
@pytest.mark.parametrize("name", ["auto", "emulator"])
def test_numpy_arrays_give_numpy_arrays(case, name):
    def awkward(x):
        array = (
            np.flip(np.flip(x.numpy()).copy())
            if next(turn) % 2
            else x.numpy().astype(x.numpy().dtype.newbyteorder())
        )
        array.flags.writeable = False
        return array

    call, turn = forward_only(case.call()), itertools.count(1)
    for convert in (torch.Tensor.numpy, awkward):
        with rtkernels.backend(name):
            found = listed(call.map(convert, ints=True).run())
        assert all(type(x) is np.ndarray and x.flags.writeable for x in found)
        assert_right(call, [*map(torch.from_numpy, found)])


@one_per_operator
def test_numpy_bfloat16(case):
    call = case.call()
    arrays = call.map(lambda x: x.numpy().astype(ml_dtypes.bfloat16), (0,)).map(torch.Tensor.numpy, ints=True)
    found, expected = listed(arrays.run())[0], listed(call.on("cpu", torch.bfloat16).run())[0]
    assert f"torch.{found.dtype}" == str(expected.dtype)
    assert np.array_equal(found.astype(np.float32), expected.float().numpy())


@of_known_size
def test_meta_tensors(case):
    found, expected = case.call().on("meta").run(), case.call().run()
    assert (found.shape, found.stride()) == (expected.shape, expected.stride())


@every_example
def test_threads_at_once(case):
    calls = [replace(case, seed=seed).call() for seed in range(2)] * 6
    with ThreadPoolExecutor(4) as pool:
        for found, call in zip(pool.map(results, calls), calls, strict=True):
            assert_identical(found, results(call))


@every_example
def test_deterministic_mode_gives_the_same_bits(monkeypatch, deterministic, threads, backend, device, case):
    """On the CPU for any thread count; elsewhere in any order of blocks."""
    monkeypatch.setattr(cpu_threads, "_WORK_PER_WORKER", 1)  # split as a large call would be
    call, found = resized(case, 70).call().on(device), []
    for count, order in ((1, 0), (2, 1), (3, 7), (64, 7))[: 4 if backend == "cpu" else 3]:
        with contextlib.nullcontext(threads(count)) if backend == "cpu" else emulator.settings(order=order):
            found.append(results(call))
    assert_right(call, found[0])
    for other in found[1:]:
        assert_identical(other, found[0])
