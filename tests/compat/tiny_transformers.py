"""A tiny model of every transformers family with deformable attention."""

import torch
import transformers
from torch.utils._pytree import tree_leaves

from rtkernels.cli.suites.models import disturb_attention

SIZE = 64
STAGES = ["stage2", "stage3", "stage4"]


def _resnet(stages=STAGES):
    return transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8, 16, 16], depths=[1] * 4, out_features=stages
    )


def _swin(stages):
    return transformers.SwinConfig(
        embed_dim=8, depths=[1] * 4, num_heads=[1] * 4, window_size=2, image_size=SIZE, out_features=stages
    )


def _hgnet(stages=STAGES):
    return transformers.HGNetV2Config(
        hidden_sizes=[16] * 4,
        stem_channels=[3, 8, 8],
        stage_in_channels=[8, 16, 16, 16],
        stage_mid_channels=[8] * 4,
        stage_out_channels=[16] * 4,
        stage_num_blocks=[1] * 4,
        stage_numb_of_layers=[1] * 4,
        out_features=stages,
    )


# Every family has two heads of 16 channels, so that few kernels are compiled.
_DETR = {
    "d_model": 32,
    "num_queries": 6,
    "encoder_layers": 1,
    "decoder_layers": 2,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
}
_REAL_TIME = _DETR | {
    "encoder_hidden_dim": 32,
    "encoder_in_channels": [16] * 3,
    "decoder_in_channels": [32] * 3,
}
_LIGHT = {
    "d_model": 32,
    "num_queries": 6,
    "decoder_layers": 2,
    "decoder_ffn_dim": 32,
    "decoder_self_attention_heads": 2,
    "decoder_cross_attention_heads": 2,
    "group_detr": 1,
    "c2f_num_blocks": 1,
}
_VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": SIZE,
    "patch_size": 8,
}
_SEGMENTER = {
    "hidden_dim": 32,
    "num_queries": 6,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "encoder_feedforward_dim": 32,
    "dim_feedforward": 32,
    "num_attention_heads": 2,
}
_TEXT = {
    "vocab_size": 128,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def _grounding():
    text = transformers.BertConfig(**_TEXT)
    return _DETR | {"backbone_config": _swin(STAGES), "text_config": text, "max_text_len": 8}


def _omdet():
    return {
        "backbone_config": _swin(STAGES),
        "text_config": transformers.CLIPTextConfig(**_TEXT, bos_token_id=0, eos_token_id=2),
        "apply_layernorm_after_vision_backbone": False,
        "image_size": SIZE,
        "text_projection_in_dim": 16,
        "text_projection_out_dim": 16,
        "task_encoder_hidden_dim": 16,
        "class_embed_dim": 16,
        "num_queries": 6,
        "d_model": 32,
        "vision_features_channels": [32] * 3,
        "encoder_in_channels": [16, 32, 64],
        "encoder_attention_heads": 2,
        "encoder_dim_feedforward": 32,
        "decoder_hidden_dim": 32,
        "decoder_num_heads": 2,
        "decoder_num_layers": 2,
        "decoder_dim_feedforward": 32,
    }


def _hybrid(**changes):
    return lambda: _REAL_TIME | {"backbone_config": _hgnet()} | changes


def _layout(**changes):
    return lambda: _REAL_TIME | {"backbone_config": _hgnet(["stage1", *STAGES])} | changes


# name: (class, its configuration's arguments, layers with deformable attention)
FAMILIES = {
    "deformable_detr": (
        "DeformableDetrForObjectDetection",
        lambda: _DETR | {"backbone_config": _resnet()},
        3,
    ),
    "grounding_dino": ("GroundingDinoForObjectDetection", _grounding, 3),
    "mm_grounding_dino": ("MMGroundingDinoForObjectDetection", _grounding, 3),
    "omdet_turbo": ("OmDetTurboForObjectDetection", _omdet, 2),
    "rt_detr": ("RTDetrForObjectDetection", _hybrid(), 2),
    "lw_detr": (
        "LwDetrForObjectDetection",
        lambda: (
            _LIGHT
            | {
                "backbone_config": transformers.LwDetrViTConfig(
                    **_VIT, window_block_indices=[0], num_windows=4, out_indices=[1, 2]
                ),
                "projector_scale_factors": [1.0],
            }
        ),
        2,
    ),
    "rf_detr": (
        "RfDetrForObjectDetection",
        lambda: (
            _LIGHT
            | {"backbone_config": transformers.RfDetrDinov2Config(**_VIT, num_windows=2, out_indices=[1, 2])}
        ),
        2,
    ),
    "pp_doclayout_v2": ("PPDocLayoutV2Model", _hybrid(), 2),
    "pp_doclayout_v3": (
        "PPDocLayoutV3ForObjectDetection",
        _layout(x4_feat_dim=16, mask_feature_channels=[8, 8]),
        2,
    ),
    "pp_doclayout_v4": ("PPDocLayoutV4ForObjectDetection", _hybrid(), 2),
    "mask2former": (
        "Mask2FormerForUniversalSegmentation",
        lambda: (
            _SEGMENTER
            | {"backbone_config": _resnet(["stage1", *STAGES]), "feature_size": 32, "mask_feature_size": 32}
        ),
        2,
    ),
    "oneformer": (
        "OneFormerForUniversalSegmentation",
        lambda: (
            _SEGMENTER
            | {
                "backbone_config": _swin(["stage1", *STAGES]),
                "conv_dim": 32,
                "mask_dim": 32,
                "task_seq_len": 4,
            }
        ),
        2,
    ),
    "rt_detr_v2": ("RTDetrV2ForObjectDetection", _hybrid(), 2),
    "rt_detr_v2-discrete": ("RTDetrV2ForObjectDetection", _hybrid(decoder_method="discrete"), 2),
    "d_fine": ("DFineForObjectDetection", _hybrid(decoder_n_points=[3, 6, 3]), 2),
    "deimv2": ("Deimv2ForObjectDetection", _hybrid(decoder_n_points=[3, 6, 3]), 2),
}

# One family for each place where transformers keeps its sampling code.
FORMS = ["deformable_detr", "mask2former", "rt_detr_v2", "d_fine"]


def build(family):
    name, arguments, _ = FAMILIES[family]
    model_class = getattr(transformers, name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**arguments())).eval()
    disturb_attention(model)
    with torch.no_grad():
        # Many heads start at zero too, and would hide the attention from the outputs.
        for parameter in model.parameters():
            if not parameter.any():
                parameter.normal_(std=0.05)
    return model


def inputs(family):
    width = SIZE if family in ("lw_detr", "rf_detr", "omdet_turbo") else SIZE + 32
    pixels = torch.randn(2, 3, SIZE, width, generator=torch.Generator().manual_seed(1))
    words = torch.tensor([[101, 7, 8, 102]] * 2)
    others = {}
    if "grounding" in family:
        others = {"input_ids": words}
    elif family == "oneformer":
        others = {"task_inputs": words % 3}
    elif family == "omdet_turbo":
        others = {
            "classes_input_ids": words,
            "classes_attention_mask": torch.ones_like(words),
            "tasks_input_ids": words,
            "tasks_attention_mask": torch.ones_like(words),
            "classes_structure": torch.tensor([1, 1]),
        }
    return dict(pixel_values=pixels, **others)


def outputs(model, family):
    result = model(**inputs(family))
    return [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf) and leaf.is_floating_point()]


def attention_layer(family):
    """One whole attention layer, and the arguments that the model gives it."""
    model = build(family)
    layer = next(layer for layer in model.modules() if hasattr(layer, "sampling_offsets"))
    seen = []
    with (
        layer.register_forward_pre_hook(lambda _, *call: seen.append(call), with_kwargs=True),
        torch.no_grad(),
    ):
        outputs(model, family)
    return layer, *seen[0]
