#pragma once
#include "halves.h"

namespace emulator {
struct Float16 {
  static unsigned short narrow(float x) {
    const unsigned sign = __float_as_uint(x) >> 16 & 0x8000, size = __float_as_uint(fabsf(x));
    if (x != x) return 0x7FFF;
    if (fabsf(x) >= 65520.f) return sign | 0x7C00;
    if (fabsf(x) < 0x1p-14f) return sign | unsigned(rintf(fabsf(x) * 0x1p24f));
    return sign | (size - (112u << 23) + 0xFFF + (size >> 13 & 1)) >> 13;
  }
  static float widen(unsigned short bits) {
    const unsigned size = bits & 0x7FFF;
    const float x = size >= 0x7C00 ? __uint_as_float(0x7F800000 | size << 13) : __uint_as_float(size << 13) * 0x1p112f;
    return bits >> 15 ? -x : x;
  }
};
}  // namespace emulator

typedef emulator::Half<emulator::Float16> __half, half;
typedef emulator::Halves<emulator::Float16> __half2, half2;
HALF_INTRINSICS(__half, __half2, half)
