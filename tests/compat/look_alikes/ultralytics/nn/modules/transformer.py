from plain_layer import LEVELS, Layer, attend


def multi_scale_deformable_attn_pytorch(value, value_spatial_shapes, sampling_locations, attention_weights):
    locations = sampling_locations.flatten(3, -2)
    return attend(value, value_spatial_shapes, locations, attention_weights.flatten(3))


class MSDeformAttn(Layer):
    def forward(self, x):
        value, locations, weights = self.inputs(x)
        return multi_scale_deformable_attn_pytorch(
            value, LEVELS, locations, weights.view(locations.shape[:-1])
        )
