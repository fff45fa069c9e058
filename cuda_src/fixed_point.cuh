// Sums that do not depend on the order of their terms: integers, with one scale for each row of channels.
// A row's scale bounds its largest term, and `headroom` bits are left free for the number of terms.
#include "common.cuh"

constexpr int LIMBS = sizeof(real) / 4;  // 64-bit words in a sum

// The two lowest bits of a sum stay out of the addition, and mark terms that were not finite.
constexpr unsigned long long PLUS_INFINITY = 1, MINUS_INFINITY = 2, NOT_A_NUMBER = 3;
constexpr int FLAG_BITS = 2, SUM_BITS = 62 - FLAG_BITS;

// A positive number, increasing with x, such that x < 2^(scale - SCALE_BIAS).
constexpr int SCALE_BIAS = sizeof(real) == 4 ? 127 : 1023;
DEVICE int scale_of(float x) { return (__float_as_int(x) >> 23) + 1; }
DEVICE int scale_of(double x) { return int(__double_as_longlong(x) >> 52) + 1; }

// A term is stored as term * 2^shift.
DEVICE int shift_for(int scale, int headroom) { return SUM_BITS - headroom - (scale - SCALE_BIAS); }

// x * 2^exponent, in two steps since the factor itself may not fit.
DEVICE float power_of_two(float, int exponent) { return __int_as_float((exponent + 127) << 23); }
DEVICE double power_of_two(double, int exponent) { return __longlong_as_double((long long)(exponent + 1023) << 52); }
DEVICE real shifted(real x, int exponent) {
  return x * power_of_two(x, exponent / 2) * power_of_two(x, exponent - exponent / 2);
}

// The maximum settles after a few terms, so most threads only look.
DEVICE void raise_scale(int* row_scale, int scale) {
  if (scale > __ldcg(row_scale)) atomicMax(row_scale, scale);
}

struct FixedSum {
  long long limbs[LIMBS] = {};

  DEVICE void add(real shifted_term, int headroom) {
    limbs[0] += llrint(shifted_term);
    if (LIMBS == 2) limbs[LIMBS - 1] += llrint(shifted(shifted_term - rint(shifted_term), SUM_BITS - headroom));
  }

  DEVICE void add_to(long long* total) const {
#pragma unroll
    for (int limb = 0; limb < LIMBS; ++limb)
      atomicAdd(reinterpret_cast<unsigned long long*>(total + limb), (unsigned long long)limbs[limb] << FLAG_BITS);
  }

  static DEVICE void mark(long long* total, real not_finite) {
    const unsigned long long flags = not_finite > 0 ? PLUS_INFINITY : not_finite < 0 ? MINUS_INFINITY : NOT_A_NUMBER;
    auto* word = reinterpret_cast<unsigned long long*>(total);
    if (flags & ~__ldcg(word)) atomicOr(word, flags);
  }

  static DEVICE real value_of(const long long* total, int scale, int headroom) {
    const unsigned long long flags = total[0] & NOT_A_NUMBER;
    real sum = total[0] >> FLAG_BITS;
    if (LIMBS == 2) sum += shifted(real(total[LIMBS - 1] >> FLAG_BITS), headroom - SUM_BITS);
    sum = shifted(sum, -shift_for(scale, headroom));
    return !flags ? sum : flags == PLUS_INFINITY ? infinity() : flags == MINUS_INFINITY ? -infinity() : not_a_number();
  }
};
