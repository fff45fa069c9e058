"""A block covers the threads that work for it, and no others."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch
from oracle import assert_close, attend, attention_inputs

import rtkernels
from rtkernels import lab

WIDE = lab.Sampler(lambda d: 1 - abs(d) / 2, radius=2)
INPUTS = attention_inputs()


def call():
    return [attend(*INPUTS)]


@pytest.fixture(scope="module")
def plain():
    return call()


@pytest.fixture(scope="module")
def wide(plain):
    with WIDE:
        assert not torch.allclose(call()[0], plain[0], atol=1e-2)
        return call()


def in_a_thread(function, go=None):
    future = Future()

    def run():
        try:
            assert not go or go.wait(60)
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run).start()
    return future


def test_a_thread_started_inside_and_its_own_threads(wide):
    with WIDE:
        assert_close(in_a_thread(call).result(), wide)
        assert_close(in_a_thread(lambda: in_a_thread(call).result()).result(), wide)


def test_a_thread_started_before_is_left_alone(plain):
    other = in_a_thread(call, go := threading.Event())
    with WIDE:
        go.set()
        assert_close(other.result(), plain)


@pytest.mark.parametrize("warm", [False, True])
def test_an_executors_task_takes_the_block_that_it_was_submitted_in(plain, wide, warm):
    with ThreadPoolExecutor(1) as pool:
        if warm:
            pool.submit(call).result()
        with WIDE:
            late = pool.submit(lambda go: go.wait(60) and call(), go=(go := threading.Event()))
        go.set()
        assert_close(late.result(), wide)
        assert_close(pool.submit(call).result(), plain)


@pytest.mark.parametrize("convert", [torch.clone, torch.Tensor.numpy])
def test_a_thread_that_outlives_its_block_refuses(convert):
    with WIDE:
        late = in_a_thread(lambda: attend(*map(convert, INPUTS)), go := threading.Event())
    go.set()
    with pytest.raises(RuntimeError, match="that has ended"):
        late.result()


def test_an_inner_block_ends_nothing_for_the_threads_of_the_outer(wide):
    with WIDE:
        other = in_a_thread(call, go := threading.Event())
        with WIDE, rtkernels.backend("reference"):
            pass
        go.set()
        assert_close(other.result(), wide)
