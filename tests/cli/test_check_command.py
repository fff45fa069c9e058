"""`rtkernels check`: what it prints, and its exit status."""

import dataclasses
import functools
import sys
import warnings
from unittest import mock

import pytest
import torch

import rtkernels
from rtkernels.cli import main
from rtkernels.ops.attention.record import RECORD, Attention
from rtkernels.runtime.cuda import gpu, nvrtc, toolkit
from rtkernels.verify.verifier import Verifier


@pytest.fixture
def one_case(monkeypatch):
    record = dataclasses.replace(RECORD, cases=[Attention(quick=True)])
    monkeypatch.setattr("rtkernels.cli.check.functions", lambda: {"ms_deform_attn": record})


@pytest.fixture
def no_compiler(monkeypatch):
    def missing():
        raise toolkit.NoCompiler("install NVRTC")

    monkeypatch.setattr(nvrtc, "version", missing)


def test_it_verifies_every_operator_on_each_backend(capsys):
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    for operator in [name for name in rtkernels.__all__ if name.islower() and name != "backend"]:
        assert printed.count(f"  {operator:<31} agrees") == (3 if torch.cuda.is_available() else 2)
    assert "cuda: " in printed and "(0 cases)" not in printed


def test_a_missing_backend_is_a_failure_only_if_it_is_named(monkeypatch, capsys, one_case, no_compiler):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert [main(["check", *named]) for named in ([], ["emulator"], ["cuda"], ["gpu"])] == [0, 1, 1, 1]
    assert "install NVRTC" in capsys.readouterr().out


def test_a_gpu_without_cupy_is_a_failure_with_its_remedy(monkeypatch, capsys, one_case, no_compiler):
    monkeypatch.setattr("rtkernels.verify.backends.has_gpu", lambda: True)
    monkeypatch.setattr("rtkernels.cli.check.has_gpu", lambda: True)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(gpu, "load_cupy", gpu.load_cupy.__wrapped__)
    assert main(["check"]) == 1
    assert "pip install cupy-cuda1" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("module", "forward", "verdict"),
    [
        ("cuda", lambda host, call, out: out.numpy().fill(1), "IS WRONG"),
        ("cuda", lambda *_: 1 / 0, "cannot run"),
        ("cpu", lambda *_: 1 / 0, "cannot run"),
    ],
)
def test_it_fails_for_a_backend_that_is_wrong_or_raises(
    monkeypatch, capsys, one_case, module, forward, verdict
):
    monkeypatch.setattr(f"rtkernels.ops.attention.{module}.forward", forward)
    assert main(["check"]) == 1
    assert verdict in capsys.readouterr().out


def test_a_case_is_planned_twice_and_then_replayed(monkeypatch, one_case):
    from rtkernels.ops.attention import cpu

    public, planned = mock.Mock(wraps=rtkernels.ms_deform_attn), mock.Mock(wraps=cpu.forward)
    monkeypatch.setattr(
        rtkernels, "ms_deform_attn", functools.wraps(rtkernels.ms_deform_attn)(lambda *x: public(*x))
    )
    monkeypatch.setattr(cpu, "forward", planned)
    assert main(["check", "cpu", "cpu"]) == 0
    assert (public.call_count, planned.call_count) == (2 * 4, 2 * 2)  # the first of four is the oracle's


def test_a_replay_that_keeps_the_recorded_calls_array_is_found():
    values = []

    def stale(value, *others):
        values.append(value)
        return rtkernels.ms_deform_attn(values[:2][-1], *others)

    failure = Verifier("cpu", stale, repeats=True).run(Attention())
    assert failure.message.startswith("the output is nan") and "as it was replayed" in failure.message


def test_rocms_devices_are_not_taken_for_nvidias(monkeypatch, capsys, one_case, no_compiler):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "6.2")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert main(["check"]) == 0
    assert "cupy" not in capsys.readouterr().out.lower()


def test_cases_run_without_tf32_and_without_cublas_refusing_them(request, recwarn):
    """Up to 2.9, torch refuses a deterministic product unless CUBLAS_WORKSPACE_CONFIG is set, or warns."""
    matmul, seen = torch.backends.cuda.matmul, []
    name, tf32 = ("fp32_precision", "tf32") if hasattr(matmul, "fp32_precision") else ("allow_tf32", True)
    request.addfinalizer(functools.partial(setattr, matmul, name, getattr(matmul, name)))
    setattr(matmul, name, tf32)

    def attend(*arguments):
        refuses = not torch.is_deterministic_algorithms_warn_only_enabled()
        seen.append((getattr(matmul, name) == tf32, torch.are_deterministic_algorithms_enabled(), refuses))
        warnings.warn("but this operation is not deterministic because it uses CuBLAS and", stacklevel=1)
        return rtkernels.ms_deform_attn(*arguments)

    assert Verifier("cpu", attend).run(Attention(deterministic=True)) is None
    assert seen == [(False, True, False)] and not [x for x in recwarn if "CuBLAS" in str(x.message)]
    assert getattr(matmul, name) == tf32 and not torch.are_deterministic_algorithms_enabled()
