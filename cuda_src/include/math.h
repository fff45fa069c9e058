// NVRTC has the functions for float and double. This adds the constants, std::, and integer or mixed arguments.
#pragma once
#include <limits>

#ifndef INFINITY
#define INFINITY rtkernels::float_from_bits(0x7f800000)
#endif
#ifndef NAN
#define NAN rtkernels::float_from_bits(0x7fc00000)
#endif
#define HUGE_VALF rtkernels::float_from_bits(0x7f800000)
#define HUGE_VAL double(HUGE_VALF)
#define MAXFLOAT 0x1.fffffep127f
#ifndef M_PI
#define M_PI 3.14159265358979323846
#endif
#define M_PI_2 1.57079632679489661923
#define M_PI_4 0.78539816339744830962
#define M_1_PI 0.31830988618379067154
#define M_2_PI 0.63661977236758134308
#define M_2_SQRTPI 1.12837916709551257390
#define M_E 2.7182818284590452354
#define M_LOG2E 1.4426950408889634074
#define M_LOG10E 0.43429448190325182765
#define M_LN2 0.69314718055994530942
#define M_LN10 2.30258509299404568402
#define M_SQRT2 1.41421356237309504880
#define M_SQRT1_2 0.70710678118654752440

using float_t = float;
using double_t = double;

namespace rtkernels {
template <class T> using if_integer = std::enable_if_t<std::is_integral_v<T>, int>;
template <class A, class B>
using if_mixed = std::enable_if_t<
    std::is_arithmetic_v<A> && std::is_arithmetic_v<B> && (std::is_integral_v<A> || !std::is_same_v<A, B>), int>;
}  // namespace rtkernels

#define RTKERNELS_OF_INTEGER(f)                                                              \
  template <class T, rtkernels::if_integer<T> = 0> auto f(T x) { return f(double(x)); }      \
  namespace std { using ::f; }
#define RTKERNELS_ONE(name) RTKERNELS_OF_INTEGER(name) namespace std { using ::name##f; }
#define RTKERNELS_TWO(name)                                                                  \
  template <class A, class B, rtkernels::if_mixed<A, B> = 0> double name(A a, B b) {         \
    return name(double(a), double(b));                                                       \
  }                                                                                          \
  namespace std { using ::name, ::name##f; }
RTKERNELS_ONE(sqrt) RTKERNELS_ONE(cbrt) RTKERNELS_ONE(fabs) RTKERNELS_ONE(erf) RTKERNELS_ONE(erfc)
RTKERNELS_ONE(exp) RTKERNELS_ONE(exp2) RTKERNELS_ONE(expm1) RTKERNELS_ONE(lgamma) RTKERNELS_ONE(tgamma)
RTKERNELS_ONE(log) RTKERNELS_ONE(log2) RTKERNELS_ONE(log10) RTKERNELS_ONE(log1p) RTKERNELS_ONE(logb)
RTKERNELS_ONE(sin) RTKERNELS_ONE(cos) RTKERNELS_ONE(tan) RTKERNELS_ONE(asin) RTKERNELS_ONE(acos)
RTKERNELS_ONE(atan) RTKERNELS_ONE(sinh) RTKERNELS_ONE(cosh) RTKERNELS_ONE(tanh) RTKERNELS_ONE(asinh)
RTKERNELS_ONE(acosh) RTKERNELS_ONE(atanh) RTKERNELS_ONE(floor) RTKERNELS_ONE(ceil) RTKERNELS_ONE(trunc)
RTKERNELS_ONE(round) RTKERNELS_ONE(lround) RTKERNELS_ONE(llround) RTKERNELS_ONE(rint) RTKERNELS_ONE(lrint)
RTKERNELS_ONE(llrint) RTKERNELS_ONE(nearbyint) RTKERNELS_ONE(ilogb)
RTKERNELS_OF_INTEGER(isnan) RTKERNELS_OF_INTEGER(isinf) RTKERNELS_OF_INTEGER(isfinite)
RTKERNELS_OF_INTEGER(signbit)
RTKERNELS_TWO(pow) RTKERNELS_TWO(atan2) RTKERNELS_TWO(hypot) RTKERNELS_TWO(fmod) RTKERNELS_TWO(remainder)
RTKERNELS_TWO(fmin) RTKERNELS_TWO(fmax) RTKERNELS_TWO(fdim) RTKERNELS_TWO(copysign) RTKERNELS_TWO(nextafter)
#undef RTKERNELS_OF_INTEGER
#undef RTKERNELS_ONE
#undef RTKERNELS_TWO

namespace std {
using ::abs, ::fma, ::fmaf, ::frexp, ::ldexp, ::modf, ::remquo, ::scalbn, ::nan, ::nanf, ::float_t, ::double_t;
}  // namespace std
