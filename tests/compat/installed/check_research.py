import collections
import importlib
import importlib.machinery
import importlib.util
import math
import sys
from pathlib import Path

import MultiScaleDeformableAttention
import pytest
import torch
from commands import write
from model_checks import operator_calls
from polygons import polygon_ious, random_boxes

import rtkernels


def attention_arguments():
    torch.manual_seed(0)
    value, locations, weights = (
        torch.randn(2, 26, 2, 16),
        torch.rand(2, 3, 2, 2, 4, 2),
        torch.rand(2, 3, 2, 2, 4),
    )
    for tensor in (value, locations, weights):
        tensor.requires_grad_()
    return value, torch.tensor([[4, 5], [2, 3]]), torch.tensor([0, 20]), locations, weights


@pytest.mark.parametrize("name", ["MultiScaleDeformableAttention", "groundingdino._C"])
def test_attention_extension(name):
    extension = importlib.import_module(name)
    value, shapes, _, locations, weights = arguments = attention_arguments()
    with rtkernels.backend("reference"):
        expected = rtkernels.ms_deform_attn(value, shapes, locations, weights)
    output = extension.ms_deform_attn_forward(*arguments, 64)
    assert not output.requires_grad
    torch.testing.assert_close(output, expected)
    incoming = torch.randn(3, 2, 32).transpose(0, 1)
    torch.testing.assert_close(
        extension.ms_deform_attn_backward(*arguments, incoming, 64),
        list(torch.autograd.grad(expected, (value, locations, weights), incoming)),
    )


def test_a_caller_of_the_extension_compiles():
    def doubled(*arguments):
        return 2 * MultiScaleDeformableAttention.ms_deform_attn_forward(*arguments, 64)

    arguments = attention_arguments()
    torch.testing.assert_close(torch.compile(doubled, backend="eager")(*arguments), doubled(*arguments))


def test_a_failure_is_logged_for_callers_that_swallow_it(caplog):
    value, *others = attention_arguments()
    with pytest.raises(ValueError) as failure:
        MultiScaleDeformableAttention.ms_deform_attn_forward(value[:, 1:], *others, 64)
    (record,) = caplog.records
    assert record.levelname == "ERROR" and str(failure.value) in record.message
    assert "MultiScaleDeformableAttention.ms_deform_attn_forward" in record.message


@pytest.fixture
def groundingdino_files(monkeypatch):
    # Its packages' __init__ files import the whole model, and with it timm and supervision.
    import groundingdino

    for package in ("models", "models.GroundingDINO"):
        spec = importlib.machinery.ModuleSpec(f"groundingdino.{package}", None, is_package=True)
        spec.submodule_search_locations = [str(Path(groundingdino.__path__[0], *package.split(".")))]
        monkeypatch.setitem(sys.modules, spec.name, importlib.util.module_from_spec(spec))


def test_groundingdino_encodes_each_phrase_as_bert_does(groundingdino_files):
    from groundingdino.models.GroundingDINO.bertwarper import BertConfig, BertModel, BertModelWarper

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    bert = BertModel(BertConfig(vocab_size=20, initializer_range=0.5, **sizes)).eval()
    wrapper, tokens = BertModelWarper(bert_model=bert), torch.randint(20, (1, 5))
    assert list(wrapper.state_dict()) == list(bert.state_dict())
    apart = torch.block_diag(torch.ones(2, 2), torch.ones(3, 3)).bool()[None]
    found = wrapper(input_ids=tokens, attention_mask=apart, position_ids=torch.tensor([[0, 1, 0, 1, 2]]))
    expected = torch.cat([bert(phrase).last_hidden_state for phrase in tokens.split([2, 3], 1)], 1)
    torch.testing.assert_close(found["last_hidden_state"], expected)
    padded = wrapper(input_ids=tokens, attention_mask=torch.tensor([[1, 1, 0, 0, 0]]))
    torch.testing.assert_close(padded["last_hidden_state"][:, :2], expected[:, :2])


def test_groundingdino_samples_on_our_kernel_on_the_cpu(groundingdino_files):
    ours = importlib.import_module("groundingdino.models.GroundingDINO.ms_deform_attn")
    spec = importlib.util.spec_from_file_location("untouched", ours.__file__)
    untouched = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(untouched)

    value, shapes, starts, *_ = attention_arguments()
    layer = ours.MultiScaleDeformableAttention(32, 2, 2, batch_first=True)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.1)
    call = {"query": value.flatten(2), "reference_points": torch.rand(2, 26, 2, 2), "spatial_shapes": shapes}
    with operator_calls() as calls:
        actual = layer(**call, level_start_index=starts)
    assert calls["aten::grid_sampler"] == 0
    torch.testing.assert_close(actual, untouched.MultiScaleDeformableAttention.forward(layer, **call))


def in_detectron2s_angles(boxes):
    return boxes * torch.tensor([1, 1, 1, 1, -180 / math.pi])


def test_detectron2_iou_and_nms():
    first, second = random_boxes(6, 0), random_boxes(7, 1)
    actual = torch.ops.detectron2.box_iou_rotated(in_detectron2s_angles(first), in_detectron2s_angles(second))
    torch.testing.assert_close(actual, polygon_ious(first, second))

    boxes, scores = random_boxes(40, 2), torch.linspace(0, 1, 40)
    ious, kept = polygon_ious(boxes, boxes), []
    for index in reversed(range(40)):
        if not (ious[index, kept] > 0.3).any():
            kept.append(index)
    assert torch.ops.detectron2.nms_rotated(in_detectron2s_angles(boxes), scores, 0.3).tolist() == kept
    assert torch.ops.detectron2.nms_rotated(boxes[:0], scores[:0], 0.3).shape == (0,)


def test_detectron2_roi_align_turns_counter_clockwise():
    # A box turned a quarter counter-clockwise sees the map turned a quarter clockwise.
    features = torch.arange(24.0).view(1, 1, 4, 6)
    roi = torch.tensor([[0.0, 6, 4, 8, 12, 90]])
    output = torch.ops.detectron2.roi_align_rotated_forward(features, roi, 0.5, 6, 4, 1)
    torch.testing.assert_close(output, features.rot90(-1, (2, 3)))
    gradient = torch.ops.detectron2.roi_align_rotated_backward(output, roi, 0.5, 6, 4, 1, 1, 4, 6, 1)
    torch.testing.assert_close(gradient, features)


def test_detectron2_failures_are_logged(caplog):
    with pytest.raises(ValueError):
        torch.ops.detectron2.box_iou_rotated(torch.zeros(2, 4), torch.zeros(2, 5))
    assert "detectron2.box_iou_rotated failed" in caplog.text


def test_detectron2s_operators_make_way_for_its_library(tmp_path, monkeypatch):
    library = torch.library.Library("detectron2", "FRAGMENT")

    def load(path):
        """What the library does as it loads. From C++, a second definition would abort the process."""
        if "detectron2" in Path(path).read_text():
            library.define("nms_rotated(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
            library.impl("nms_rotated", lambda *_: torch.tensor([-1]), "CompositeImplicitAutograd")

    for content, kept in (("another", 0), ("detectron2 nms_rotated", -1)):
        (tmp_path / "library.so").write_text(content)
        with monkeypatch.context() as loading:
            loading.setattr("ctypes.CDLL", load)
            torch.ops.load_library(str(tmp_path / "library.so"))
        assert torch.ops.detectron2.nms_rotated(torch.ones(1, 5), torch.ones(1), 0.5).item() == kept
    library._destroy()
    rtkernels.compat.install()


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Call it with the files of a made-up project, which can then be imported until the test ends."""
    before = set(sys.modules)
    yield lambda files: (write(tmp_path, files), monkeypatch.syspath_prepend(tmp_path))
    for name in set(sys.modules) - before:
        if (tmp_path / name.partition(".")[0]).exists():
            del sys.modules[name]


def test_detectron2s_fast_evaluator_is_pycocotools(project):
    from pycocotools.cocoeval import COCOeval

    project({"detectron2/evaluation/fast_eval_api.py": "from detectron2 import _C"})
    assert importlib.import_module("detectron2.evaluation.fast_eval_api").COCOeval_opt is COCOeval


def test_deformable_detr_alone_is_told_of_another_torchvision(project):
    import torchvision

    misreading = """
        import torchvision

        def is_old():
            return float(torchvision.__version__[:3]) < 0.7

        assert not is_old() and torchvision.ops.misc
    """
    other, version = "from torchvision import __version__", torchvision.__version__
    project({"detr/util/misc.py": misreading, "other/util/misc.py": other})
    assert not importlib.import_module("detr.util.misc").is_old()
    assert importlib.import_module("other.util.misc").__version__ == torchvision.__version__ == version


def test_a_loan_is_taken_back_from_a_file_that_fails(project):
    name = "vendored.mmrotate.models.detectors.refine_single_stage"
    project({f"{name.replace('.', '/')}.py": "from collections import Sequence\n1 / 0"})
    with pytest.raises(ZeroDivisionError):
        importlib.import_module(name)
    assert not hasattr(collections, "Sequence")
