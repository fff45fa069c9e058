"""An extension written for torch 1.0: its devices, errors, static objects, and strays."""

import gc
import multiprocessing
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import rtkernels
from rtkernels.runtime.errors import KernelFault


@pytest.mark.parametrize("count", [0, 1, 130])
def test_a_source_that_insists_on_cuda(old, place, count, capsys):
    x, y = torch.randn(count, device=place), torch.empty(count, device=place)
    assert old.scale(x, y, 3) == 1
    assert torch.equal(y, x * 3) and capsys.readouterr() == ("", "")


@pytest.mark.posix  # its source takes `long` for int64, as many do
def test_one_argument_on_each_device(old, place):
    x, keep = torch.randn(100, device=place), torch.zeros(100, dtype=torch.long)
    assert torch.equal(keep[: old.indices_above(x, keep, 0.5)], (x > 0.5).nonzero()[:, 0].cpu())


def test_a_cpu_path_is_taken_unless_kernels_are_to_be_checked(old):
    assert old.which_path(torch.ones(1)) == "loop"
    with rtkernels.backend("emulator"):
        assert old.which_path(torch.ones(1)) == "kernel"


def test_work_that_is_only_for_cuda_is_not_skipped(old):
    old.doubled_if_cuda(x := torch.ones(3))
    assert x.tolist() == [2, 2, 2]


def test_the_error_is_that_of_the_attempt_that_got_furthest(old, place):
    x = torch.ones(3, 2, device=place)
    with pytest.raises(RuntimeError, match=r"^y must be contiguous$"):
        old.scale(x, x.t(), 1)


def test_static_objects_are_made_in_order(old):
    assert old.registered() == [1, 2, 3, 4]


FAILURES = {
    "check": (RuntimeError, r"^x has sizes \[2, 3\] and type Float$"),
    "throw": (ValueError, "^no throw 3$"),
    "exit": (RuntimeError, r"^giving up on 5 \(the extension called exit\(2\)\)$"),
    "assert": (RuntimeError, r"old.cpp:\d+: the assertion `x.dim\(\) == 7` failed"),
    "dtype": (RuntimeError, "^expected scalar type Int but found Float$"),
    "axis": (IndexError, r"range of \[-2, 1\], but got 4"),
    "torch": (RuntimeError, r"shape '\[7, 7\]' is invalid"),
    "stray": (KernelFault, r"old.cpp:\d+: out-of-bounds write"),
    "copy": (KernelFault, "976 past the end of tensor argument 1"),
}


@pytest.mark.parametrize("how", FAILURES)
def test_a_failure_is_a_runtime_error_and_leaks_nothing(old, place, how):
    x, extension = torch.ones(2, 3, device=place), old.fail.overloads[0].function.extension
    old.fail(x, "not at all")
    held, allocated, alive = len(extension.held.records), len(extension.memory.for_kernels), weakref.ref(x)
    with pytest.raises(FAILURES[how][0], match=FAILURES[how][1]) as caught:
        old.fail(x, how)
    assert isinstance(caught.value, RuntimeError)
    assert (len(extension.held.records), len(extension.memory.for_kernels)) == (held, allocated)
    del x, caught
    gc.collect()
    assert alive() is None


def test_what_a_failed_call_stored_in_a_static_stays(old):
    with pytest.raises(RuntimeError, match="remembered"):
        old.fail(torch.full((2,), 6.0), "remember")
    assert old.fail(torch.ones(1), "").tolist() == [3, 3]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((1, torch.ones(1), 2), "arg0 is 1; expected Tensor"),
        ((torch.ones(1), None, 2), "arg1 is None; expected Tensor"),
        ((torch.ones(1), torch.ones(1), "2"), "arg2 is a str; expected float"),
        ((torch.ones(1), torch.ones(1)), "arg2 is missing"),
        ((torch.ones(1, device="meta"), torch.ones(1), 2), "on meta; expected a tensor on the CPU or"),
        ((torch.ones(1).to_sparse(), torch.ones(1), 2), "expected a dense tensor"),
    ],
)
def test_wrong_arguments(old, arguments, words):
    with pytest.raises(TypeError, match=words):
        old.scale(*arguments)


def test_a_stray_write_changes_nothing(old):
    x = torch.zeros(8)
    with pytest.raises(KernelFault, match=r"overrun_kernel at old_kernels.cu:29: out-of-bounds write"):
        old.overrun(x[:4], 0, 4)
    assert not x.any()


def test_a_stray_read_gives_zero_and_warns_once(old):
    x = torch.full((8,), 5.0)
    with pytest.warns(RuntimeWarning, match="old_kernels.cu:29 reads outside") as warned:
        old.overrun(x[:4], 4, 0)
        old.overrun(x[:4], 5, 1)
    assert x[:3].tolist() == [1, 1, 5] and len(warned) == 1


def test_the_emulator_finds_a_race(old):
    with rtkernels.backend("emulator"), pytest.raises(KernelFault, match=r"old_kernels.cu:36.*barrier"):
        old.racy_reverse(torch.ones(64))


def _scaled(old, factor):
    old.scale(torch.ones(500), y := torch.empty(500), factor)
    return y.sum().item()


def test_threads(old):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: _scaled(old, n), range(200))) == [500 * n for n in range(200)]


@pytest.mark.posix
def test_a_child_forked_while_another_thread_is_in_a_call(old):
    lock = old.scale.overloads[0].function.extension.lock
    child = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(_scaled(old, 2) != 1000))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lock.acquire).result()
        child.start()
        pool.submit(lock.release).result()
    child.join(60)
    assert child.exitcode == 0


def test_torch_compile_stays_out(old):
    def model(x):
        old.scale(x + 1, y := torch.empty_like(x), 2)
        return y - 1

    assert torch.compile(model, backend="eager")(torch.ones(3)).tolist() == [3, 3, 3]
