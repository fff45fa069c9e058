"""Every operator under torch's checker, compiler, exporter and tracers: right on other inputs too."""

import io
from dataclasses import replace

import pytest
import torch
from example_calls import as_module, assert_right, every_example, forward_only, hardware, resized, through
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

import rtkernels


class RegisteredCalls(TorchFunctionMode):
    def __init__(self):
        self.calls = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "namespace", None) == "rtkernels":
            self.calls.append((function, args, kwargs))
        return function(*args, **(kwargs or {}))


def two_sizes(case, device="cpu"):
    """No count is that of another axis, which a tracer would take for a rule."""
    return [resized(case, *counts).call().on(device) for counts in ((17, 19), (18, 23))]


@hardware
@every_example
def test_opcheck(device, case):
    call = case.call().on(device).tracked()
    with RegisteredCalls() as registered:
        call.run()
    assert registered.calls
    for arguments in registered.calls:
        assert set(torch.library.opcheck(*arguments).values()) == {"SUCCESS"}


@hardware
@every_example
def test_one_compiled_graph_serves_every_size(device, case):
    first, other = two_sizes(case, device)
    torch.compiler.reset()  # or the cases would share one limit on recompiles
    compiled = torch.compile(as_module(first).forward, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_right(first, through(compiled, first))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_right(other, through(compiled, other))


@every_example
@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_export_serves_every_size(case, strict):
    first, other = two_sizes(case)
    shapes = [
        {axis: torch.export.Dim.DYNAMIC for axis, side in enumerate(a.shape) if side != b.shape[axis]}
        for a, b in zip(first.tensors(), other.tensors(), strict=True)
    ]
    program = torch.export.export(
        as_module(first), tuple(first.tensors()), dynamic_shapes=shapes, strict=strict
    )
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    assert_right(other, through(torch.export.load(file).module(), other))


@every_example
def test_fx_keeps_the_operator(case):
    first, other = map(forward_only, two_sizes(case))
    traced = torch.fx.symbolic_trace(as_module(first))
    assert "rtkernels" in traced.code
    assert_right(other, through(traced, other))


@every_example
def test_make_fx_freezes_no_result(case):
    first, other = (forward_only(replace(case, seed=seed).call()) for seed in (0, 1))
    assert_right(other, through(make_fx(as_module(first))(*first.tensors()), other))


@every_example
def test_sizes_may_depend_on_data(case):
    """Each input's rows are picked apart from the others', so that no tracer knows their counts to agree."""
    first, other = map(forward_only, two_sizes(case))
    inner, pairs = as_module(first), list(zip(first.tensors(), other.tensors(), strict=True))
    varying = [[axis for axis in range(a.dim()) if a.shape[axis] != b.shape[axis]] for a, b in pairs]

    class Picking(torch.nn.Module):
        def forward(self, *tensors):
            picked = []
            for x, axes in zip(tensors, varying, strict=True):
                rows = x.new_ones(x.shape[axes[0]]).nonzero()[:, 0] if axes else None
                picked.append(x.index_select(axes[0], rows) if axes else x)
            return inner(*picked)

    program = torch.export.export(Picking(), tuple(first.tensors()))
    assert_right(first, through(program.module(), first))


@every_example
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_of_the_reference_needs_only_libtorch_or_refuses(case):
    first, other = map(forward_only, two_sizes(case))
    try:
        with rtkernels.backend("reference"):
            traced = torch.jit.trace(as_module(first), tuple(first.tensors()), check_trace=False)
    except RuntimeError as error:
        assert f"reference of {first.function} cannot be traced" in str(error)
        return
    assert "rtkernels::" not in str(traced.inlined_graph)
    torch.jit.save(traced, file := io.BytesIO())
    file.seek(0)
    assert_right(other, through(torch.jit.load(file), other))
