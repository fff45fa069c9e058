import copy

import torch

from ultralytics.nn.modules.transformer import MSDeformAttn


class Holder:
    def __init__(self, model):
        self.model = model


class AutoBackend(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.backend = Holder(model)


class RTDETR(torch.nn.Module):
    def __init__(self, merged):
        super().__init__()
        self.model, self.predictor = torch.nn.Sequential(MSDeformAttn(merged)), None

    def prepare(self):
        self.predictor = Holder(AutoBackend(copy.deepcopy(self.model)))

    def predict(self, x):
        return (self.predictor.model.backend.model if self.predictor else self.model)(x)
