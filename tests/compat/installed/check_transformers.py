import pytest
import tiny_transformers
from model_checks import operator_calls

from rtkernels.compat import patch


@pytest.mark.parametrize("family", ["deformable_detr", "mask2former", "rt_detr_v2", "d_fine"])
def test_models_are_on_rtkernels_without_a_patch(family):
    model = tiny_transformers.build(family)
    with operator_calls() as calls:
        model(**tiny_transformers.inputs(family))
    assert calls["rtkernels::ms_deform_attn"] == tiny_transformers.FAMILIES[family][2]
    with pytest.warns(UserWarning, match="already runs on rtkernels"):
        assert not patch(model)
