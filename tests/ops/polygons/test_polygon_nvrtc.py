"""The polygon kernels under the real compiler."""

import pytest

from rtkernels.ops.boxes.cuda import plan, sorting
from rtkernels.ops.polygons.cuda import constants
from rtkernels.runtime.cuda import nvrtc
from rtkernels.runtime.route import BUILT_IN

KERNELS = [
    *(("polygon_iou_pairwise", corners) for corners in (1, 4, 9)),
    *(
        (name, 4)
        for name in ("polygon_iou_aligned", "polygon_iou_backward", "nms_sort", "nms_mask", "nms_suppress")
    ),
    *((name, 9) for name in ("polygon_set_giou", "polygon_set_rectangle")),
]


@pytest.mark.parametrize(("name", "corners"), KERNELS)
@pytest.mark.parametrize(("architecture", "dtype"), [(75, "float16"), (90, "float32"), (120, "float64")])
def test_compiles_without_spills(name, corners, architecture, dtype):
    dtypes = dict.fromkeys(["FIRST_T", "SECOND_T", "BOX_T", "SCORE_T"], dtype)
    kernel = plan(name, BUILT_IN, constants(corners) + sorting(), LABEL_T="int64", **dtypes).kernel
    report = nvrtc.compile_for(kernel, architecture)
    assert report.spill_bytes == 0
    if name.startswith("nms_"):  # fused products would round differently from the CPU's
        assert "fma.rn.f64" not in report.ptx
