// What cuda_fp16.h and cuda_bf16.h share. Each operation is done in float or double, and rounded once.
#pragma once

namespace emulator {

// The nearer float with an odd last bit, unless x is one: rounding that again is like rounding x itself.
inline float round_to_odd(double x) {
  const unsigned word = __float_as_uint(float(x));
  if (float(x) == x || x != x) return x;
  return __uint_as_float(word - (fabs(float(x)) > fabs(x)) | 1);
}

template <class Format> struct Half {
  unsigned short bits;
  Half() = default;
  INLINED Half(float x) : bits(Format::narrow(x)) {}
  INLINED Half(double x) : Half(round_to_odd(x)) {}
  template <class Integer, class = decltype(Integer() % 1)> INLINED Half(Integer x) : Half(double(x)) {}
  INLINED operator float() const { return Format::widen(bits); }
};

template <class Format> struct __align__(4) Halves {
  Half<Format> x, y;
  Halves() = default;
  INLINED Halves(Half<Format> low, Half<Format> high) : x(low), y(high) {}
};

// Rounds down, or up. The neighbours of a half are one step away in its bits.
template <class H> H directed(double x, bool up) {
  H near = x;
  if (up ? float(near) < x : float(near) > x) near.bits += up == bool(near.bits >> 15) ? -1 : 1;
  return near;
}

// Out of range, a conversion saturates. NaN gives 0, or for 64 bits the top bit alone.
template <class Integer> Integer saturated(float whole) {
  constexpr Integer top = Integer(1ull << 8 * sizeof(Integer) - 1), least = top < 0 ? top : 0, most = ~least;
  if (whole != whole) return sizeof(Integer) == 8 ? top : 0;
  return whole <= least ? least : whole >= most ? most : Integer(whole);
}

// +0 counts as more than -0, and a NaN gives way to a number.
inline float larger(float a, float b) { return a == b ? (__builtin_signbit(a) ? b : a) : fmaxf(a, b); }
inline float smaller(float a, float b) { return -larger(-a, -b); }

#define HALF_OPERATOR(op)                                                                                     \
  template <class F> inline Half<F> operator op(Half<F> a, Half<F> b) { return float(a) op float(b); }        \
  template <class F> inline Halves<F> operator op(Halves<F> a, Halves<F> b) { return {a.x op b.x, a.y op b.y}; } \
  template <class F> INLINED Half<F>& operator op##=(Half<F>& a, typename Same<Half<F>>::type b) {            \
    return a = a op b;                                                                                        \
  }                                                                                                           \
  template <class F> INLINED Halves<F>& operator op##=(Halves<F>& a, Halves<F> b) { return a = a op b; }
HALF_OPERATOR(+) HALF_OPERATOR(-) HALF_OPERATOR(*) HALF_OPERATOR(/)
template <class F> inline Half<F> operator-(Half<F> a) { return -float(a); }
template <class F> inline Halves<F> operator-(Halves<F> a) { return {-a.x, -a.y}; }
#define HALVES_ORDER(op) \
  template <class F> inline bool operator op(Halves<F> a, Halves<F> b) { return a.x op b.x && a.y op b.y; }
HALVES_ORDER(==) HALVES_ORDER(!=) HALVES_ORDER(<) HALVES_ORDER(<=) HALVES_ORDER(>) HALVES_ORDER(>=)

}  // namespace emulator

// In these, H is the half type and H2 its pair. Each defines a function of one and its twin for two.
#define HALF_UNARY(H, H2, one, two, result)                \
  inline H one(H half) { const float a = half; return result; } \
  inline H2 two(H2 a) { return {one(a.x), one(a.y)}; }
#define HALF_BINARY(H, H2, one, two, result)                                   \
  inline H one(H first, H second) { const float a = first, b = second; return result; } \
  inline H2 two(H2 a, H2 b) { return {one(a.x, b.x), one(a.y, b.y)}; }
#define HALF_FUSED(H, H2, suffix, result)                                                       \
  inline H __hfma##suffix(H a, H b, H c) { const double sum = double(a) * double(b) + double(c); return result; } \
  inline H2 __hfma2##suffix(H2 a, H2 b, H2 c) { return {__hfma##suffix(a.x, b.x, c.x), __hfma##suffix(a.y, b.y, c.y)}; }
#define HALF_ARITHMETIC(H, H2, name, op)                 \
  HALF_BINARY(H, H2, name, name##2, a op b)              \
  HALF_BINARY(H, H2, name##_rn, name##2_rn, a op b)      \
  HALF_BINARY(H, H2, name##_sat, name##2_sat, __saturatef(a op b))
#define HALF_TEST(H, H2, name, result)                                                                \
  inline bool __h##name(H first, H second) { const float a = first, b = second; return result; }      \
  inline H2 __h##name##2(H2 a, H2 b) { return {float(__h##name(a.x, b.x)), float(__h##name(a.y, b.y))}; } \
  inline bool __hb##name##2(H2 a, H2 b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); }        \
  inline unsigned __h##name##2_mask(H2 a, H2 b) { return __h##name(a.x, b.x) * 0xFFFFu | __h##name(a.y, b.y) * 0xFFFF0000u; }
#define HALF_COMPARISON(H, H2, name, op)                   \
  HALF_TEST(H, H2, name, a == a && b == b && a op b)       \
  HALF_TEST(H, H2, name##u, a != a || b != b || a op b)
#define HALF_MATH(H, H2, name, result) HALF_UNARY(H, H2, h##name, h2##name, result)
#define HALF_FROM(H, word, name, T)                                                     \
  inline H __##name##2##word##_rn(T x) { return x; }                                    \
  inline H __##name##2##word##_rd(T x) { return emulator::directed<H>(x, false); }      \
  inline H __##name##2##word##_ru(T x) { return emulator::directed<H>(x, true); }       \
  inline H __##name##2##word##_rz(T x) { return emulator::directed<H>(x, x < 0); }
#define HALF_INTEGER(H, word, name, T)                                                  \
  HALF_FROM(H, word, name, T)                                                           \
  inline T __##word##2##name##_rn(H x) { return emulator::saturated<T>(rintf(x)); }     \
  inline T __##word##2##name##_rd(H x) { return emulator::saturated<T>(floorf(x)); }    \
  inline T __##word##2##name##_ru(H x) { return emulator::saturated<T>(ceilf(x)); }     \
  inline T __##word##2##name##_rz(H x) { return emulator::saturated<T>(truncf(x)); }

// `word` is how the conversions' names spell the type.
#define HALF_INTRINSICS(H, H2, word)                                                                       \
  HALF_ARITHMETIC(H, H2, __hadd, +) HALF_ARITHMETIC(H, H2, __hsub, -) HALF_ARITHMETIC(H, H2, __hmul, *)    \
  HALF_BINARY(H, H2, __hdiv, __h2div, a / b)                                                               \
  HALF_BINARY(H, H2, __hmax, __hmax2, emulator::larger(a, b))                                              \
  HALF_BINARY(H, H2, __hmin, __hmin2, emulator::smaller(a, b))                                             \
  HALF_BINARY(H, H2, __hmax_nan, __hmax2_nan, a != a || b != b ? a + b : emulator::larger(a, b))           \
  HALF_BINARY(H, H2, __hmin_nan, __hmin2_nan, a != a || b != b ? a + b : emulator::smaller(a, b))          \
  HALF_FUSED(H, H2, , sum) HALF_FUSED(H, H2, _sat, fmin(fmax(sum, 0.0), 1.0))                              \
  HALF_FUSED(H, H2, _relu, sum < 0 ? 0 : sum)                                                              \
  HALF_UNARY(H, H2, __hneg, __hneg2, -a) HALF_UNARY(H, H2, __habs, __habs2, fabsf(a))                      \
  HALF_COMPARISON(H, H2, eq, ==) HALF_COMPARISON(H, H2, ne, !=) HALF_COMPARISON(H, H2, lt, <)              \
  HALF_COMPARISON(H, H2, le, <=) HALF_COMPARISON(H, H2, gt, >) HALF_COMPARISON(H, H2, ge, >=)              \
  HALF_MATH(H, H2, ceil, ceilf(a)) HALF_MATH(H, H2, floor, floorf(a)) HALF_MATH(H, H2, rint, rintf(a))     \
  HALF_MATH(H, H2, trunc, truncf(a)) HALF_MATH(H, H2, sqrt, sqrtf(a)) HALF_MATH(H, H2, rsqrt, rsqrtf(a))   \
  HALF_MATH(H, H2, rcp, 1 / a) HALF_MATH(H, H2, sin, sinf(a)) HALF_MATH(H, H2, cos, cosf(a))               \
  HALF_MATH(H, H2, exp, expf(a)) HALF_MATH(H, H2, exp2, exp2f(a)) HALF_MATH(H, H2, exp10, powf(10, a))     \
  HALF_MATH(H, H2, log, logf(a)) HALF_MATH(H, H2, log2, log2f(a)) HALF_MATH(H, H2, log10, log10f(a))       \
  HALF_MATH(H, H2, tanh, tanhf(a))                                                                         \
  HALF_FROM(H, word, float, float) HALF_INTEGER(H, word, short, short)                                     \
  HALF_INTEGER(H, word, ushort, unsigned short) HALF_INTEGER(H, word, int, int)                            \
  HALF_INTEGER(H, word, uint, unsigned) HALF_INTEGER(H, word, ll, long long)                               \
  HALF_INTEGER(H, word, ull, unsigned long long)                                                           \
  inline bool __hisnan(H a) { return isnan(float(a)); }                                                    \
  inline H2 __hisnan2(H2 a) { return {float(__hisnan(a.x)), float(__hisnan(a.y))}; }                       \
  inline int __hisinf(H a) { return __builtin_isinf_sign(float(a)); }                                      \
  inline float __##word##2float(H a) { return a; }                                                         \
  inline H __float2##word(float a) { return a; }                                                           \
  inline H __double2##word(double a) { return a; }                                                         \
  inline short __##word##_as_short(H a) { return a.bits; }                                                 \
  inline unsigned short __##word##_as_ushort(H a) { return a.bits; }                                       \
  inline H __short_as_##word(short a) { return same_bits<H>(a); }                                          \
  inline H __ushort_as_##word(unsigned short a) { return same_bits<H>(a); }                                \
  inline H2 make_##word##2(H a, H b) { return {a, b}; }                                                    \
  inline H2 __halves2##word##2(H a, H b) { return {a, b}; }                                                \
  inline H2 __##word##2##word##2(H a) { return {a, a}; }                                                   \
  inline H2 __float2##word##2_rn(float a) { return {a, a}; }                                               \
  inline H2 __floats2##word##2_rn(float a, float b) { return {a, b}; }                                     \
  inline H2 __float22##word##2_rn(float2 a) { return {a.x, a.y}; }                                         \
  inline float2 __##word##22float2(H2 a) { return {a.x, a.y}; }                                            \
  inline float __low2float(H2 a) { return a.x; }                                                           \
  inline float __high2float(H2 a) { return a.y; }                                                          \
  inline H __low2##word(H2 a) { return a.x; }                                                              \
  inline H __high2##word(H2 a) { return a.y; }                                                             \
  inline H2 __low2##word##2(H2 a) { return {a.x, a.x}; }                                                   \
  inline H2 __high2##word##2(H2 a) { return {a.y, a.y}; }                                                  \
  inline H2 __lows2##word##2(H2 a, H2 b) { return {a.x, b.x}; }                                            \
  inline H2 __highs2##word##2(H2 a, H2 b) { return {a.y, b.y}; }                                           \
  inline H2 __lowhigh2highlow(H2 a) { return {a.y, a.x}; }
