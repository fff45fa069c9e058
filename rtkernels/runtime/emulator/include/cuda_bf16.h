#pragma once
#include "cuda_fp16.h"  // as CUDA's does

namespace emulator {
struct Bfloat16 {
  static unsigned short narrow(float x) {
    const unsigned word = __float_as_uint(x);
    return x != x ? 0x7FFF : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
  }
  static float widen(unsigned short bits) { return __uint_as_float(unsigned(bits) << 16); }
};
}  // namespace emulator

typedef emulator::Half<emulator::Bfloat16> __nv_bfloat16, nv_bfloat16;
typedef emulator::Halves<emulator::Bfloat16> __nv_bfloat162, nv_bfloat162;
HALF_INTRINSICS(__nv_bfloat16, __nv_bfloat162, bfloat16)
