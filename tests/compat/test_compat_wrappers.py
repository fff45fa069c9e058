"""`patch` and `rtkernels run` on ultralytics and rfdetr, as look_alikes/ has them."""

import copy
import importlib
import io
import sys
from pathlib import Path

import pytest
import torch
from commands import RTKERNELS, execute, write
from model_checks import operator_calls

from rtkernels.compat import patch

HERE = Path(__file__).parent
WRAPPERS = {"ultralytics": "RTDETR", "rfdetr": "RFDETR"}
X = torch.linspace(-90, 90, 2 * 26 * 8).sin().view(2, 26, 8)


@pytest.fixture(params=WRAPPERS)
def build(request, monkeypatch):
    monkeypatch.syspath_prepend(HERE / "look_alikes")
    yield getattr(importlib.import_module(request.param), WRAPPERS[request.param])
    for name in [name for name in sys.modules if name.partition(".")[0] in WRAPPERS]:
        del sys.modules[name]


def on_rtkernels(wrapper):
    with operator_calls() as calls:
        wrapper.predict(X)
    return calls["rtkernels::ms_deform_attn"] > 0


def result_and_gradient(wrapper):
    result = wrapper.predict(x := X.clone().requires_grad_())
    return result, *torch.autograd.grad(result.square().sum(), x)


@pytest.mark.parametrize("merged", [False, True])
def test_results_are_equal_and_other_models_untouched(build, merged):
    wrapper = build(merged)
    other, expected = copy.deepcopy(wrapper), result_and_gradient(wrapper)
    with patch(wrapper) as handle:
        assert handle.replaced in [("model.0",), ("model.model.0",)]
        assert on_rtkernels(wrapper) and not on_rtkernels(other)
        torch.testing.assert_close(result_and_gradient(wrapper), expected)
        with pytest.warns(UserWarning, match="already runs on rtkernels"):
            patch(wrapper).undo()
        assert on_rtkernels(wrapper)
    assert not on_rtkernels(wrapper)


@pytest.mark.parametrize("copied_first", [False, True])
def test_patch_and_undo_reach_the_copy_that_predicts(build, copied_first):
    wrapper = build(True)
    if copied_first:
        wrapper.prepare()
    with patch(wrapper):
        if not copied_first:
            wrapper.prepare()
        assert on_rtkernels(wrapper)
    assert not on_rtkernels(wrapper)


def test_copies_and_pickles_stay_patched(build):
    wrapper, file = build(True), io.BytesIO()
    wrapper.prepare()
    with patch(wrapper):
        twin = copy.deepcopy(wrapper)
        torch.save(wrapper, file)
    for other in (twin, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert on_rtkernels(other)
        torch.testing.assert_close(other.predict(X), wrapper.predict(X))


@pytest.mark.parametrize("build", ["rfdetr"], indirect=True)
def test_a_copy_that_is_already_traced_is_named(build):
    wrapper = build(True)
    wrapper.prepare(lambda _: torch.jit.trace(torch.nn.Linear(8, 8), X))
    with pytest.warns(UserWarning, match="inference_model, which is traced: patch first"):
        assert patch(wrapper)


def test_rtkernels_run_serves_both_and_their_pickles_do_not_need_us(tmp_path):
    script = """
        import pickle, rfdetr, ultralytics
        from test_compat_wrappers import on_rtkernels

        for wrapper in (rfdetr.RFDETR(False), ultralytics.RTDETR(True)):
            assert on_rtkernels(wrapper) and b"rtkernels" not in pickle.dumps(wrapper)
    """
    write(tmp_path, {"script.py": script})
    execute(RTKERNELS, "run", tmp_path / "script.py", path=[HERE / "look_alikes", HERE, HERE.parent])
