"""With a torch that lacks the private names, or with the shortcuts turned off, everything still works."""

import re
from pathlib import Path

import pytest
from commands import execute_python

import rtkernels

WITHOUT_PRIVATE_NAMES = """
        import functools, importlib.util, pathlib, re, sys, torch, torch.onnx, rtkernels
        file, hidden = pathlib.Path(rtkernels.__file__).parent / "torch" / "private.py", []
        for path in re.findall(r'_find\\(\\s*"([\\w.]+)"', file.read_text()):
            parent, _, name = path.rpartition(".")
            owner = functools.reduce(lambda x, part: getattr(x, part, None), parent.split("."), torch)
            if hasattr(owner, name):
                hidden.append((owner, name, getattr(owner, name)))
                delattr(owner, name)
        assert len(hidden) > 9
        spec = importlib.util.spec_from_file_location("rtkernels.torch.private", file)
        spec.loader.exec_module(sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec)))
        for entry in hidden:  # torch itself needs them
            setattr(*entry)
        del torch.onnx.register_custom_op_symbolic
"""
CALLS = """
        import torch, rtkernels.torch
        value, samples = torch.randn(1, 6, 2, 8), (torch.rand(1, 3, 2, 1, 2, 2), torch.rand(1, 3, 2, 1, 2))
        def loss(value):
            return rtkernels.ms_deform_attn(value, [(2, 3)], *samples).square().sum()
        with rtkernels.backend("reference"):
            expected = torch.func.grad(loss)(value)
        torch.testing.assert_close(torch.func.grad(loss)(value), expected)
        for _ in range(3):
            torch.testing.assert_close(torch.autograd.grad(loss(value.requires_grad_()), value)[0], expected)
        assert rtkernels.torch.shortcut.plain_layout("ms_deform_attn", [value]) is None
"""


def test_without_the_private_names():
    execute_python(WITHOUT_PRIVATE_NAMES + CALLS)


def test_one_variable_turns_off_the_shortcut_and_replays():
    execute_python(CALLS + "        assert not rtkernels.torch.replay._replays", RTKERNELS_SHORTCUTS="0")


def test_without_the_exporters_registry_the_error_names_the_other_exporter(monkeypatch):
    from rtkernels.torch import private

    monkeypatch.delattr("torch.onnx._internal.exporter._registration.ONNXRegistry")
    with pytest.raises(RuntimeError, match="dynamo=False"):
        private.teach_onnx_exporter(lambda name: None)


def test_no_other_file_names_a_private_part_of_torch():
    package = Path(rtkernels.__file__).parent
    named = {
        x.name
        for x in package.rglob("*.py")
        if re.search(r"\btorch(?!\.ops)(\.\w+)*\._[a-zA-Z]", x.read_text())
        and x.parent.name != "_cpu_mode"  # its job is to patch torch
    }
    assert named == {"private.py", "untraced.py"}  # the latter only looks whether dynamo is loaded
