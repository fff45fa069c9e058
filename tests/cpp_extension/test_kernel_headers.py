"""The C and C++ headers that kernels include, beside NVIDIA's own."""

import pytest

from rtkernels.runtime.cuda import gpu, nvrtc, toolkit

OURS = "rtkernels/prelude.h cfloat cassert cinttypes array tuple numeric ATen/core/TensorAccessor.h"
NVIDIAS = "cuda_fp16.h cooperative_groups/reduce.h cub/block/block_reduce.cuh cuda/std/tuple complex"
KERNEL = """
using Rows = torch::PackedTensorAccessor32<float, 2, torch::RestrictPtrTraits>;
static_assert(sizeof(Rows) == 24 && sizeof(at::PackedTensorAccessor64<char, 3>) == 56);
template <class T> constexpr bool same_limits() {
  using A = std::numeric_limits<T>;
  using B = cuda::std::numeric_limits<T>;
  return A::min() == B::min() && A::max() == B::max() && A::lowest() == B::lowest() &&
         A::epsilon() == B::epsilon() && A::infinity() == B::infinity() && A::digits == B::digits;
}
static_assert(same_limits<float>() && same_limits<double>() && same_limits<int8_t>() && same_limits<bool>());
static_assert(same_limits<int>() && same_limits<int64_t>() && same_limits<uint64_t>());
extern "C" __global__ void k(Rows x, int i) {
  auto [whole, real] = std::make_tuple(i, x[0][0]);
  x[i][0] = std::max(real, FLT_MIN) + sqrt(whole) + std::pow(real, 2) + fmax(real, M_PI) + (real < INFINITY);
  x[i][1] = std::abs(std::exp(std::complex<float>(real, NAN)));
}
"""


@pytest.mark.parametrize("ours_first", [True, False])
def test_our_headers_agree_with_libcudacxx(ours_first, monkeypatch):
    if ours_first:  # and with CuPy's older copy of it
        folders = [x for x in toolkit.include_folders() if not x.endswith("cccl")]
        monkeypatch.setattr(toolkit, "include_folders", lambda: folders)
    names = f"{OURS} {NVIDIAS}" if ours_first else f"{NVIDIAS} {OURS}"
    source = "".join(f"#include <{name}>\n" for name in names.split()) + KERNEL
    compiled = nvrtc.compile_source(source, "k.cu", nvrtc.KERNEL_OPTIONS)
    assert ".entry k(" in compiled.ptx and not compiled.log


def test_the_gpu_gets_our_headers_and_their_digest():
    options = gpu.compiler_options()
    assert f"-I{toolkit.OWN_HEADERS}" in options and nvrtc.identity()[:16] in "".join(options)
