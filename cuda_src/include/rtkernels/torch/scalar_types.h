// torch's element types, and the AT_DISPATCH macros that turn one into a C++ type.
#pragma once
#include <rtkernels/host/wire.h>

#include <limits>

namespace at {
// CUDA's own half types are slow to compile, so they are here only if the source names them.
struct from_bits_t {};
struct alignas(2) Half {
  unsigned short x;
  Half() = default;
  constexpr Half(unsigned short bits, from_bits_t) : x(bits) {}
  static constexpr from_bits_t from_bits() { return {}; }
  Half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(x) : "f"(value)); }
  operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(x));
    return value;
  }
#ifdef __CUDA_FP16_H__
  Half(const __half& value) : x(__half_as_ushort(value)) {}
  operator __half() const { return __ushort_as_half(x); }
#endif
  rtkernels::Value to_value() const { return float(*this); }
};

struct alignas(2) BFloat16 {
  unsigned short x;
  BFloat16() = default;
  constexpr BFloat16(unsigned short bits, from_bits_t) : x(bits) {}
  static constexpr from_bits_t from_bits() { return {}; }
  BFloat16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(x) : "f"(value));
#else
    unsigned bits = __float_as_uint(value);
    x = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  }
  operator float() const { return __uint_as_float(unsigned(x) << 16); }
#ifdef __CUDA_BF16_H__
  BFloat16(const __nv_bfloat16& value) : x(__bfloat16_as_ushort(value)) {}
  explicit operator __nv_bfloat16() const { return __ushort_as_bfloat16(x); }
#endif
  rtkernels::Value to_value() const { return float(*this); }
};

// As in torch, the result is a half unless one side is a float or a double.
template <class T> constexpr bool is_reduced_floating_point_v = std::__is_one_of<T, Half, BFloat16>;
template <class H, class N> using half_with = std::conditional_t<std::is_floating_point_v<N>, N, H>;
template <class H, class N>
using if_half_with = std::enable_if_t<is_reduced_floating_point_v<H> && std::is_arithmetic_v<N>, half_with<H, N>>;
#define RTKERNELS_HALF_OPERATOR(H, op)                                            \
  inline H operator op(const H& a, const H& b) { return float(a) op float(b); }   \
  inline H& operator op##=(H& a, const H& b) { return a = a op b; }
#define RTKERNELS_HALF_OPERATORS(op)                                                                       \
  RTKERNELS_HALF_OPERATOR(Half, op) RTKERNELS_HALF_OPERATOR(BFloat16, op)                                  \
  template <class H, class N> if_half_with<H, N> operator op(H a, N b) { return half_with<H, N>(a) op half_with<H, N>(b); } \
  template <class H, class N> if_half_with<H, N> operator op(N a, H b) { return half_with<H, N>(a) op half_with<H, N>(b); }
RTKERNELS_HALF_OPERATORS(+) RTKERNELS_HALF_OPERATORS(-) RTKERNELS_HALF_OPERATORS(*) RTKERNELS_HALF_OPERATORS(/)
#undef RTKERNELS_HALF_OPERATORS
#undef RTKERNELS_HALF_OPERATOR
inline Half operator-(const Half& a) { return -float(a); }
inline BFloat16 operator-(const BFloat16& a) { return -float(a); }

template <class T> struct complex;

// The numbers are torch's, and tensors.py has the same list.
#define RTKERNELS_SCALAR_TYPES(X)                                                                               \
  X(uint8_t, Byte, 0, 1) X(int8_t, Char, 1, 1) X(int16_t, Short, 2, 2) X(int, Int, 3, 4) X(int64_t, Long, 4, 8) \
  X(at::Half, Half, 5, 2) X(float, Float, 6, 4) X(double, Double, 7, 8) X(complex<at::Half>, ComplexHalf, 8, 4) \
  X(complex<float>, ComplexFloat, 9, 8) X(complex<double>, ComplexDouble, 10, 16) X(bool, Bool, 11, 1)          \
  X(at::BFloat16, BFloat16, 15, 2) X(uint16_t, UInt16, 27, 2) X(uint32_t, UInt32, 28, 4) X(uint64_t, UInt64, 29, 8)

#define X(T, name, number, bytes) name = number,
enum class ScalarType : int8_t { RTKERNELS_SCALAR_TYPES(X) Float8_e5m2 = 23, Float8_e4m3fn = 24, Undefined = 46 };
#undef X
constexpr rtkernels::Tag wire_tag(ScalarType) { return rtkernels::DTYPE; }

template <class T> struct CppTypeToScalarType;
namespace impl {
template <ScalarType> struct ScalarTypeToCPPType;
template <ScalarType S> using ScalarTypeToCPPTypeT = typename ScalarTypeToCPPType<S>::type;
}  // namespace impl
#define X(T, name, number, bytes)                                                                        \
  constexpr ScalarType k##name = ScalarType::name;                                                       \
  template <> struct CppTypeToScalarType<T> : std::integral_constant<ScalarType, ScalarType::name> {};   \
  template <> struct impl::ScalarTypeToCPPType<ScalarType::name> { using type = T; };
RTKERNELS_SCALAR_TYPES(X)
#undef X
template <class T> struct CppTypeToScalarType<const T> : CppTypeToScalarType<T> {};
// `long` and `long long` each name a tensor's element, whichever of them int64_t is.
using other_long = std::conditional_t<std::is_same_v<int64_t, long>, long long, long>;
template <> struct CppTypeToScalarType<other_long>
    : CppTypeToScalarType<std::conditional_t<sizeof(other_long) == 8, int64_t, int>> {};
constexpr ScalarType kUInt8 = kByte, kInt8 = kChar, kInt16 = kShort, kInt32 = kInt, kInt64 = kLong;
constexpr ScalarType kFloat16 = kHalf, kFloat32 = kFloat, kFloat64 = kDouble, kU8 = kByte, kI8 = kChar, kI16 = kShort;
constexpr ScalarType kI32 = kInt, kI64 = kLong, kF16 = kHalf, kF32 = kFloat, kF64 = kDouble;
constexpr ScalarType kFloat8_e5m2 = ScalarType::Float8_e5m2, kFloat8_e4m3fn = ScalarType::Float8_e4m3fn;
using Dtype = ScalarType;

const char* toString(ScalarType type);
size_t elementSize(ScalarType type);
constexpr bool isReducedFloatingType(ScalarType type) { return type == kHalf || type == kBFloat16; }
constexpr bool isFloatingType(ScalarType t) { return t == kFloat || t == kDouble || isReducedFloatingType(t); }
constexpr bool isComplexType(ScalarType type) { return type >= kComplexHalf && type <= kComplexDouble; }
constexpr bool isIntegralType(ScalarType t, bool with_bool = false) { return t <= kLong || (with_bool && t == kBool); }
constexpr ScalarType toOpMathType(ScalarType type) { return isReducedFloatingType(type) ? kFloat : type; }

template <class T> using opmath_type = std::conditional_t<is_reduced_floating_point_v<T>, float, T>;
template <class T, bool ON_GPU>
using acc_type = std::conditional_t<std::is_integral_v<T> && !std::is_same_v<T, bool>, int64_t,
                                    std::conditional_t<!ON_GPU && std::is_same_v<T, float>, double, opmath_type<T>>>;

[[noreturn]] void not_dispatched(const char* name, ScalarType type);
}  // namespace at

namespace std {
#define RTKERNELS_HALF_LIMITS(H, bits, largest, smallest, step, infinite)                                     \
  template <> struct numeric_limits<at::H> {                                                                  \
    static constexpr bool is_specialized = true, is_signed = true, is_integer = false, has_infinity = true;   \
    static constexpr int digits = bits;                                                                       \
    static constexpr at::H max() { return {largest, {}}; }                                                    \
    static constexpr at::H lowest() { return {largest | 0x8000, {}}; }                                        \
    static constexpr at::H min() { return {smallest, {}}; }                                                   \
    static constexpr at::H epsilon() { return {step, {}}; }                                                   \
    static constexpr at::H infinity() { return {infinite, {}}; }                                              \
    static constexpr at::H quiet_NaN() { return {0x7fff, {}}; }                                               \
  };
RTKERNELS_HALF_LIMITS(Half, 11, 0x7bff, 0x0400, 0x1400, 0x7c00)
RTKERNELS_HALF_LIMITS(BFloat16, 8, 0x7f7f, 0x0080, 0x3c00, 0x7f80)
#undef RTKERNELS_HALF_LIMITS
}  // namespace std

namespace detail {
inline at::ScalarType scalar_type(at::ScalarType type) { return type; }
}

#define AT_DISPATCH_SWITCH(TYPE, NAME, ...)         \
  [&] {                                             \
    const at::ScalarType dispatched_type = TYPE;    \
    switch (dispatched_type) {                      \
      __VA_ARGS__                                   \
      default: at::not_dispatched(NAME, dispatched_type); \
    }                                               \
  }()
#define AT_PRIVATE_CASE_TYPE_USING_HINT(TYPE, ALIAS, ...)   \
  case TYPE: {                                              \
    using ALIAS = at::impl::ScalarTypeToCPPTypeT<TYPE>;     \
    return __VA_ARGS__();                                   \
  }
#define AT_DISPATCH_CASE(TYPE, ...) AT_PRIVATE_CASE_TYPE_USING_HINT(TYPE, scalar_t, __VA_ARGS__)
#define AT_DISPATCH_INDEX_TYPES(TYPE, NAME, ...)                                                \
  AT_DISPATCH_SWITCH(TYPE, NAME, AT_PRIVATE_CASE_TYPE_USING_HINT(at::kInt, index_t, __VA_ARGS__) \
                                 AT_PRIVATE_CASE_TYPE_USING_HINT(at::kLong, index_t, __VA_ARGS__))
// The rest of the family, such as AT_DISPATCH_ALL_TYPES_AND2, is made from its names by cpp_extension/declarations.py.
