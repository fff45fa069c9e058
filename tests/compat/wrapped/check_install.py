"""What `rtkernels run` does. It lasts, so this file comes last."""

import pickle

import pytest
from tiny_wrappers import PACKAGES, build, on_rtkernels

from rtkernels.compat import install

pytestmark = pytest.mark.filterwarnings("error:rtkernels")


@pytest.mark.parametrize("package", PACKAGES)
def test_every_model_is_served_and_its_pickle_does_not_need_us(package):
    install(transformers=True)
    wrapper = build(package)
    assert b"rtkernels" not in pickle.dumps(wrapper)
    assert on_rtkernels(wrapper)


def test_rfdetr_traces_our_operator_for_inference():
    install(transformers=True)
    traced = build("rfdetr").inference()._native_model.model.inference_model
    assert "rtkernels::ms_deform_attn" in str(traced.inlined_graph)
