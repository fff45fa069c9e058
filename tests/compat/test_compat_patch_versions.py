"""What happens when a later release changes its sampling code. The tests edit transformers' source."""

import importlib
import inspect
import types

import pytest
import torch
from model_checks import operator_calls
from tiny_transformers import FAMILIES

from rtkernels.compat import patch
from rtkernels.compat._patching.files import files_patched, patch_file

pytestmark = pytest.mark.filterwarnings("error:rtkernels")

FUNCTION = "multi_scale_deformable_attention"
LAYER = "Mask2FormerPixelDecoderEncoderMultiscaleDeformableAttention"
LAST_PARAMETER = "    attention_weights: Tensor,\n"
LAST_ARGUMENT = "sampling_locations, attention_weights)"


def later_release(*edits):
    real = importlib.import_module("transformers.models.mask2former.modeling_mask2former")
    source = "\n".join(inspect.getsource(getattr(real, name)) for name in (FUNCTION, LAYER))
    for old, new in edits:
        assert old in source
        source = source.replace(old, new)
    file = types.ModuleType(real.__name__)
    vars(file).update({name: x for name, x in vars(real).items() if name not in (FUNCTION, LAYER)})
    exec(source, vars(file))
    return file


def with_parameter(parameter, argument=""):
    return (
        (LAST_PARAMETER, f"{LAST_PARAMETER}    {parameter},\n"),
        (LAST_ARGUMENT, f"sampling_locations, attention_weights, {argument})"),
    )


def layer_and_inputs(file):
    inputs = {
        "hidden_states": torch.randn(2, 3, 32),
        "encoder_hidden_states": torch.randn(2, 26, 32),
        "reference_points": torch.rand(2, 3, 2, 2),
        "spatial_shapes_list": [(4, 5), (2, 3)],
    }
    layer = getattr(file, LAYER)(32, 2, 2, 4)
    return layer, inputs, layer(**inputs)


@pytest.mark.parametrize(
    ("parameter", "argument"),
    [
        ("scale=1.0", ""),
        ("scale=1.0", "1.0"),
        ("*, mode='zeros'", "mode='zeros'"),
        ("read=torch.sin", "read=torch.sin"),
        ("**kwargs", ""),
    ],
)
def test_a_new_parameter_at_its_default_is_harmless(parameter, argument):
    layer, inputs, expected = layer_and_inputs(later_release(*with_parameter(parameter, argument)))
    assert not patch(layer).skipped
    with operator_calls() as calls:
        torch.testing.assert_close(layer(**inputs), expected)
    assert calls["rtkernels::ms_deform_attn"] == 1


@pytest.mark.parametrize(
    ("parameter", "argument", "named"),
    [
        ("scale=1.0", "2.0", "scale"),
        ("scale=1.0", "scale=torch.ones(3)", "scale"),
        ("**kwargs", "scale=2.0", "scale"),
        ("*args", "2.0", r"\*args"),
    ],
)
def test_another_value_runs_the_packages_code_and_is_reported(parameter, argument, named):
    layer, inputs, expected = layer_and_inputs(later_release(*with_parameter(parameter, argument)))
    patch(layer)
    with pytest.warns(UserWarning, match=f"with this value of {named}"), operator_calls() as calls:
        torch.testing.assert_close(layer(**inputs), expected, rtol=0, atol=0)
    assert not calls["rtkernels::ms_deform_attn"]


CHANGES = {
    "a required parameter": with_parameter("scale", "2.0"),
    "a required keyword": with_parameter("*, scale", "scale=2.0"),
    "a renamed parameter": [("value_spatial_shapes", "sizes")],
    "a renamed function": [(FUNCTION, "sample_levels")],
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_cannot_be_served_is_reported(change):
    file = later_release(*CHANGES[change])
    layer, inputs, expected = layer_and_inputs(file)
    model = torch.nn.ModuleDict({"served": layer_and_inputs(later_release())[0], "changed": layer})
    with pytest.warns(UserWarning, match="cannot serve these layers of ModuleDict.*: changed"):
        handle = patch(model)
    assert (handle.replaced, handle.skipped) == (("served",), ("changed",))
    with pytest.warns(UserWarning, match=f"cannot serve .*{LAYER}"):
        patch_file(file)
    torch.testing.assert_close(layer(**inputs), expected, rtol=0, atol=0)


def test_no_file_of_this_release_is_reported():
    folders = {family.split("-")[0] for family in FAMILIES}
    files = [importlib.import_module(f"transformers.models.{name}.modeling_{name}") for name in folders]
    with files_patched(files):
        for file in files:
            patch_file(file)
