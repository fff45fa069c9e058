import copy

from torch import nn

from rfdetr.models.ops.modules.ms_deform_attn import MSDeformAttn


class ModelContext:
    def __init__(self, model):
        self.model, self.inference_model = model, None


class RFDETR:
    def __init__(self, merged):
        self.model = ModelContext(nn.Sequential(MSDeformAttn(merged)))

    def prepare(self, convert=copy.deepcopy):
        self.model.inference_model = convert(self.model.model)

    def predict(self, x):
        return (self.model.inference_model or self.model.model)(x)
