"""The box kernels under the real compiler."""

import re

import pytest

from rtkernels.ops.boxes.cuda import plan, sorting
from rtkernels.runtime.cuda import nvrtc
from rtkernels.runtime.route import BUILT_IN

READ_BOXES = ("box_iou_pairwise", "box_iou_aligned", "box_iou_backward", "nms_sort")
CASES = [
    (name, architecture, "float32")
    for name in (*READ_BOXES, "nms_runs", "nms_merge", "nms_mask", "nms_sweep", "nms_suppress")
    for architecture in nvrtc.ARCHITECTURES
]
CASES += zip(READ_BOXES, nvrtc.ARCHITECTURES, ("float16", "float64", "bfloat16", "float16"), strict=True)


@pytest.mark.parametrize(("name", "architecture", "dtype"), CASES)
def test_compiles_without_spills(name, architecture, dtype):
    dtypes = dict.fromkeys(["FIRST_T", "SECOND_T", "BOX_T", "SCORE_T"], dtype)
    report = nvrtc.compile_for(
        plan(name, BUILT_IN, sorting(), LABEL_T="int64", **dtypes).kernel, architecture
    )
    assert report.spill_bytes == 0
    # CUDA's own sine has a 40-byte array, used only for angles past 2^31.
    assert report.stack_bytes <= (40 if name in READ_BOXES else 0)
    if name not in (*READ_BOXES, "nms_runs"):  # these scale subnormal inputs
        # Fused products would round differently from the CPU's. Only scaling by 4 or 1/2 is exact either way.
        assert "fma.rn.f64" not in report.ptx
        factors = re.findall(r"mul\.f64\s+\S+ \S+ (\S+);", report.ptx)
        assert set(factors) <= {"0d4010000000000000", "0d3FE0000000000000"}
