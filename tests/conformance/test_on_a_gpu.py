"""What only hardware can show."""

from dataclasses import replace

import pytest
import torch
from example_calls import assert_right, every_example, forward_only, of_known_size

from rtkernels.verify.calls import listed

pytestmark = pytest.mark.gpu


def warmed_up(call):
    """Forward and backward on the call's own memory, made often enough that the next is a replay."""
    run = call.runner(backward=True)
    run(), run()
    torch.cuda.synchronize()
    return lambda: [x.detach() for x in listed(run())]


def refill(call, source):
    for tensor, fresh in zip(call.tensors(), source.tensors(), strict=True):
        tensor.copy_(fresh)


@every_example
def test_a_side_stream(case):
    call, late, stream = case.call().on("cuda"), replace(case, seed=1).call().on("cuda"), torch.cuda.Stream()
    run = warmed_up(call)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a launch on any other stream would overtake the copy
        refill(call, late)
        found = run()
    stream.synchronize()
    assert_right(late, found)


@of_known_size
@pytest.mark.parametrize("fixed_point", [False, True])
def test_graph_capture(request, case, fixed_point):
    if fixed_point:
        request.getfixturevalue("deterministic")
    call, graph = case.call().on("cuda"), torch.cuda.CUDAGraph()
    run = warmed_up(call)
    with torch.cuda.graph(graph):
        found = run()
    refill(call, replace(case, seed=1).call())
    graph.replay()
    assert_right(call, found)


@of_known_size
def test_nothing_waits_for_the_device(case):
    """A wait by any library, CuPy included, would outlast the sleep."""
    run = warmed_up(case.call().on("cuda"))
    torch.cuda._sleep(2_000_000_000)
    (awake := torch.cuda.Event()).record()
    run()
    assert not awake.query()
    torch.cuda.synchronize()


@every_example
def test_a_second_device(case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    call = case.call().on("cuda:1")
    found = warmed_up(call)()
    assert torch.cuda.current_device() == 0 and all(x.device == call.tensors()[0].device for x in found)
    assert_right(call, found)
    with pytest.raises(ValueError, match="is on cuda:0; expected it on cuda:1"):
        call.on("cuda:0").map(lambda x: x.to("cuda:1"), (0,)).run()


@every_example
def test_cupy_arrays(case):
    import cupy

    call = forward_only(case.call())
    with cupy.cuda.Stream(non_blocking=True):
        arrays = call.map(lambda x: cupy.asfortranarray(cupy.asarray(x.numpy())), (0,))
        found = listed(arrays.map(lambda x: cupy.asarray(x.numpy()), ints=True).run())
        assert all(isinstance(x, cupy.ndarray) for x in found)
        assert_right(call, [torch.from_numpy(x.get()) for x in found])


@every_example
def test_inputs_on_two_kinds_of_device(case):
    with pytest.raises(ValueError, match="is on cpu; expected it on cuda:0"):
        case.call().map(torch.Tensor.cuda, (0,)).run()
