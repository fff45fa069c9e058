"""What only hardware can show."""

import pytest
import torch
from oracle import (
    LEVELS,
    assert_close,
    attend,
    attend_fused,
    attention_inputs,
    expected_from,
    fused_inputs,
    pool,
    roi_inputs,
    with_gradients,
)

import rtkernels

pytestmark = pytest.mark.gpu
OPERATORS = {
    "attention": (attend, attention_inputs),
    "fused": (attend_fused, fused_inputs),
    "roi": (pool, roi_inputs),
}
operators = pytest.mark.parametrize(("function", "make"), OPERATORS.values(), ids=OPERATORS)


@operators
def test_a_side_stream(function, make):
    inputs, stream = make("cuda"), torch.cuda.Stream()
    gradient = torch.randn_like(function(*inputs))
    for _ in range(2):  # so that the call under test is a replay
        with_gradients(function, inputs, gradient)
    late = torch.zeros_like(inputs[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)  # a launch on any other stream would overtake the copy
        found = with_gradients(function, [late.copy_(inputs[0]), *inputs[1:]], gradient)
    stream.synchronize()
    assert_close(found, expected_from(function, inputs, gradient))


@operators
@pytest.mark.parametrize("fixed_point", [False, True])
def test_graph_capture(request, function, make, fixed_point):
    if fixed_point:
        request.getfixturevalue("deterministic")
    inputs, graph = make("cuda"), torch.cuda.CUDAGraph()
    gradient = torch.randn_like(function(*inputs))
    with_gradients(function, inputs, gradient)
    with torch.cuda.graph(graph):
        found = with_gradients(function, inputs, gradient)
    for captured, fresh in zip(inputs, make("cuda"), strict=True):
        captured.copy_(fresh)
    graph.replay()
    assert_close(found, expected_from(function, inputs, gradient))


def test_nothing_waits_for_the_device():
    """A wait by any library, CuPy included, would outlast the sleep."""
    (features, rois), inputs = roi_inputs("cuda"), attention_inputs("cuda")
    shapes = torch.tensor(LEVELS, device="cuda")
    features.requires_grad_(), inputs[0].requires_grad_()

    def step():
        pooled = rtkernels.multi_level_roi_align_rotated([features] * 2, rois, 2, [1, 0.5])
        (attend(*inputs, shapes).sum() + attend(*inputs).sum() + pooled.sum()).backward()

    step(), step()
    torch.cuda._sleep(4_000_000_000)
    (awake := torch.cuda.Event()).record()
    step()
    assert not awake.query()
    torch.cuda.synchronize()


@operators
def test_a_second_device(function, make):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs a second GPU")
    inputs = make("cuda:1")
    found = with_gradients(function, inputs)
    assert torch.cuda.current_device() == 0 and all(x.device == inputs[0].device for x in found)
    assert_close(found, expected_from(function, inputs))
    with pytest.raises(ValueError, match="is on cuda:0; expected it on cuda:1"):
        function(*inputs[:-1], inputs[-1].to("cuda:0"))


@operators
def test_cupy_arrays(function, make):
    import cupy

    inputs = make()
    with cupy.cuda.Stream(non_blocking=True):
        arrays = [cupy.asarray(x.numpy()) for x in inputs]
        found = function(cupy.asfortranarray(arrays[0]), *arrays[1:])
        assert isinstance(found, cupy.ndarray)
        assert_close([torch.from_numpy(found.get())], [function(*inputs)])


@operators
def test_inputs_on_two_kinds_of_device(function, make):
    inputs = make("cuda")
    with pytest.raises(ValueError, match="is on cpu; expected it on cuda:0"):
        function(*inputs[:-1], inputs[-1].cpu())
