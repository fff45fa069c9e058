// Sums that do not depend on the order of their terms: integers, with one scale for each row of channels.
// A row's scale bounds its largest term, and `headroom` bits are left free for the number of terms.
#include "common.cuh"

constexpr int LIMBS = sizeof(real) / 4;  // 64-bit words in a sum

// A positive number, increasing with x, such that x < 2^(scale - SCALE_BIAS).
constexpr int SCALE_BIAS = sizeof(real) == 4 ? 125 : 1021;
DEVICE int scale_of(float x) { return (__float_as_int(x) >> 23) + 1; }
DEVICE int scale_of(double x) { return int(__double_as_longlong(x) >> 52) + 1; }

// A term is stored as term * 2^shift.
DEVICE int shift_for(int scale, int headroom) { return 62 - headroom - (scale - SCALE_BIAS); }

// x * 2^exponent, in two steps since the factor itself may not fit.
DEVICE float power_of_two(float, int exponent) { return __int_as_float((exponent + 127) << 23); }
DEVICE double power_of_two(double, int exponent) { return __longlong_as_double((long long)(exponent + 1023) << 52); }
DEVICE real shifted(real x, int exponent) {
  return x * power_of_two(x, exponent / 2) * power_of_two(x, exponent - exponent / 2);
}
