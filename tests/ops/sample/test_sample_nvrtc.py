"""`sample`'s kernels under the real compiler."""

import pytest

from rtkernels.ops.sample import cuda
from rtkernels.ops.sample.strided import Form
from rtkernels.ops.sampling.cuda import ATOMIC, FIXED_POINT, MEASURE
from rtkernels.ops.sampling.filters import CUBIC, LINEAR, NEAREST
from rtkernels.runtime.cuda import nvrtc
from rtkernels.runtime.route import BUILT_IN


def form(channels, filter, borders, dtype="float32", points="float32"):
    real = "float64" if dtype == "float64" else "float32"
    return Form(channels, filter, tuple(borders.split()), dtype, (points, points, real), real, False)


FORMS = {
    "dcnv3": (form(16, LINEAR, "zeros zeros"), 90, ATOMIC),
    "volume": (form(32, LINEAR, "wrap reflect clamp", "bfloat16", "bfloat16"), 80, FIXED_POINT),
    "cubic warp": (form(3, CUBIC, "reflect reflect", "float16"), 75, ATOMIC),
    "cubic volume": (form(32, CUBIC, "zeros zeros zeros"), 90, ATOMIC),
    "line": (form(71, NEAREST, "wrap", "float64", "float64"), 120, MEASURE),
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("kernel", ["gather", "scatter", "project"])
def test_compiles_to_registers(name, kernel):
    chosen, architecture, sink = FORMS[name]
    plan = cuda.plan(f"sample_{kernel}", chosen, 16, BUILT_IN, sink if kernel == "scatter" else None)
    report = nvrtc.compile_for(plan.kernel, architecture)
    assert (report.spill_bytes, report.stack_bytes) == (0, 0)
    if name == "dcnv3":
        assert ".v4." in report.ptx, "no 16-byte loads or atomics"


def test_correlates_form_of_the_projection_compiles_to_registers():
    plan = cuda.plan("sample_project", form(64, NEAREST, "zeros zeros"), 16, BUILT_IN, correlates=True)
    report = nvrtc.compile_for(plan.kernel, 90)
    assert (report.spill_bytes, report.stack_bytes) == (0, 0)
