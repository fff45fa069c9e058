import pytest
import tiny_transformers
from model_checks import operator_calls

from rtkernels.cli.suites import models
from rtkernels.tune.timing import relative_error


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("family", ["deformable_detr", "mask2former"])
def test_contenders_agree_every_time_and_only_one_is_patched(family, training, monkeypatch):
    monkeypatch.setattr(models, "HEIGHT", 64)
    monkeypatch.setattr(models, "WIDTH", 96)
    contest = models.compare(tiny_transformers.build(family), training)
    expected = contest.contenders["transformers"]()
    for name, run in contest.contenders.items():
        with operator_calls() as calls:
            assert relative_error(run(), expected) < 1e-4
        assert bool(calls["rtkernels::ms_deform_attn"]) == (name == "rtkernels")
