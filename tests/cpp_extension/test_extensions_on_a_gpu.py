"""The GPU's side: what is cut out and assembled for it, and, with a card, where the kernels run."""

import pytest
import torch

from rtkernels.cpp_extension import machine_code


def kernels_of(function):
    linked = function.overloads[0].function.extension.program.linked
    return linked, [linked.names[each] for each in linked.functions if each.is_kernel]


def test_every_kernel_assembles_without_the_host_code(old, modern):
    for function in (old.scale, modern.too_wide):
        linked, kernels = kernels_of(function)
        assert len(kernels) >= 5
        for kernel in kernels:
            text = machine_code.cut(linked, kernel)
            assert text.count(".entry") == 1 and "rtkernels_" not in text
            image = machine_code.assembled(text, 90)
            assert image.startswith(b"\x7fELF") and kernel.encode() in image


def test_kernels_that_use_one_variable_share_a_module(modern):
    linked, kernels = kernels_of(modern.too_wide)
    text = machine_code.cut(linked, "launches")
    assert [kernel for kernel in kernels if kernel in text] == ["_Z12count_kerneli"]
    assert text == machine_code.cut(linked, "_Z12count_kerneli")


@pytest.mark.gpu
def test_a_launch_on_the_default_stream_is_captured_from_torchs_current_one(old):
    x, y, graph = torch.ones(100, device="cuda"), torch.zeros(100, device="cuda"), torch.cuda.CUDAGraph()
    old.scale(x, y, 2)
    with torch.cuda.graph(graph):
        old.scale(x, y, 3)
    x.fill_(5)
    graph.replay()
    assert y.tolist() == [15] * 100


@pytest.mark.gpu
def test_a_source_with_no_guard_runs_on_its_tensors_gpu(old):
    x = torch.ones(100, device=f"cuda:{torch.cuda.device_count() - 1}")
    assert old.indices_above(x, torch.zeros(100, dtype=torch.long), 0.5) == 100
    assert torch.cuda.current_device() == 0


@pytest.mark.gpu
def test_a_kernel_is_not_given_the_cpus_memory(modern):
    bins = torch.zeros(3, dtype=torch.long, device="cuda")
    with pytest.raises(RuntimeError, match=r"histogram_kernel runs on cuda:0, and .* is on cpu"):
        torch.ops.fixture.histogram(bins, torch.ones(3))
