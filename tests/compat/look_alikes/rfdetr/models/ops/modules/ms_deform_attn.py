import torch
from plain_layer import LEVELS, Layer, attend


def ms_deform_attn_core_pytorch(
    value, value_spatial_shapes, sampling_locations, attention_weights, value_spatial_shapes_hw=None
):
    return attend(
        value.movedim(3, 1), value_spatial_shapes, sampling_locations.flatten(3, -2), attention_weights
    )


class MSDeformAttn(Layer):
    def forward(self, x):
        value, locations, weights = self.inputs(x)
        arguments = value.movedim(1, 3).contiguous(), torch.tensor(LEVELS), locations, weights
        return ms_deform_attn_core_pytorch(
            *arguments, value_spatial_shapes_hw=LEVELS if self.merged else None
        )
