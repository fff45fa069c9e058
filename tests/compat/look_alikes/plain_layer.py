"""What the two look-alikes share."""

import torch
from torch import nn

import rtkernels

LEVELS = [(5, 4), (3, 2)]


def attend(value, shapes, locations, weights):
    with rtkernels.backend("reference"):
        return rtkernels.ms_deform_attn(value, shapes, locations, weights, points_per_level=[3, 3])


class Layer(nn.Module):
    """Takes [B, 26, 8], and has two heads of three points on each level."""

    def __init__(self, merged):
        super().__init__()
        self.merged, self.project = merged, nn.Linear(8, 2 * 6 * 3)

    def inputs(self, x):
        numbers = self.project(x).unflatten(2, (2, 6, 3))
        locations = torch.sigmoid(numbers[..., :2])
        locations = locations if self.merged else locations.unflatten(3, (2, 3))
        return x.unflatten(2, (2, 4)), locations, numbers[..., 2].softmax(-1)
