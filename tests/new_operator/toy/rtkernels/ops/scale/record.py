from dataclasses import dataclass

import torch

from rtkernels.verify.cases import Case
from rtkernels.verify.record import Kernels, Record


@dataclass(frozen=True, kw_only=True)
class Scaling(Case):
    varying = ("rows",)
    rows: int = 5

    def build(self, random):
        return RECORD.call("scale", torch.randn(self.rows, 3, generator=random).to(self.dtype), 1.5)


RECORD = Record(
    name="scale",
    functions={"scale": ("input",)},
    cases=[Scaling(quick=True), Scaling(rows=99)],
    examples=[Scaling()],
    kernels=Kernels(package="scale", passes=("forward",), files="scale.cu"),
)
