"""Verifies the CPU kernels of every operator, and names the vectors that they got."""

from rtkernels.ops.attention.record import Attention
from rtkernels.ops.roi_align.record import RoIAlign
from rtkernels.ops.sample.record.sample import Sample
from rtkernels.runtime.cpu.vectors import VECTORS
from rtkernels.verify.records import records
from rtkernels.verify.verifier import Verifier

# Packed planes, samples that do not fill their vectors, and rows longer than any block of registers.
cases = [
    Attention(queries=60, channels=268, points=(9, 9), placement="borders"),
    RoIAlign(boxes=9, channels=300, channels_last=True, placement="borders"),
    RoIAlign(boxes=9, channels=64, channels_last=False, placement="borders"),
    Sample(rows=300, groups=1, channels=3, points=1, space=(30, 40)),
]
for record in records().values():
    cases += record.examples[:1]
failure = Verifier("cpu").first_failure(cases)
print(failure or VECTORS.name)
