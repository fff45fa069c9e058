// The CUDA language and device library, as far as the emulator has them.
// The headers that a kernel can include are in include/. None is a system header, which keeps a build under a second.
#pragma once
#include "interface.h"

#define __global__
#define __device__
#define __host__
#define __constant__ const
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __grid_constant__
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static  // one block runs at a time
#define UNCHECKED __attribute__((no_sanitize("thread"), noinline))
#define INLINED __attribute__((always_inline)) inline

typedef __SIZE_TYPE__ size_t;
extern "C" int printf(const char*, ...);
#define assert(condition) ((condition) ? void() : emulator_trap("assertion failed: " #condition))
INLINED void __trap() { emulator_trap("__trap()"); }

// Byte by byte, unless it is one load and store, since the C library's would go unchecked.
INLINED void* checked_memcpy(void* to, const void* from, size_t size) {
  for (size_t i = 0; i < size; ++i) static_cast<char*>(to)[i] = static_cast<const char*>(from)[i];
  return to;
}
INLINED void* checked_memset(void* to, int byte, size_t size) {
  for (size_t i = 0; i < size; ++i) static_cast<char*>(to)[i] = byte;
  return to;
}
#define memcpy(to, from, size) \
  (__builtin_constant_p(size) && (size) <= 16 && !((size) & (size) - 1) ? __builtin_memcpy(to, from, size) \
                                                                        : checked_memcpy(to, from, size))
#define memset checked_memset

#define threadIdx (emulator_place()->thread)
#define blockIdx (emulator_place()->block)
#define blockDim (emulator_place()->block_size)
#define gridDim (emulator_place()->grid_size)
constexpr int warpSize = 32;

template <class To, class From> INLINED To same_bits(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}

// ---- Vector types
#define VECTORS(name, T)                                                        \
  struct __align__(2 * sizeof(T)) name##2 { T x, y; };                          \
  struct name##3 { T x, y, z; };                                                \
  struct __align__(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; }                    \
  inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }            \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float) VECTORS(double, double) VECTORS(int, int) VECTORS(uint, unsigned)
VECTORS(char, signed char) VECTORS(uchar, unsigned char) VECTORS(short, short) VECTORS(ushort, unsigned short)
VECTORS(longlong, long long) VECTORS(ulonglong, unsigned long long)

// ---- Mathematics
#define UNARY(name)                                                \
  inline float name##f(float x) { return __builtin_##name##f(x); } \
  inline float name(float x) { return __builtin_##name##f(x); }    \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name)                                                           \
  inline float name##f(float x, float y) { return __builtin_##name##f(x, y); } \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); }    \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
UNARY(fabs) UNARY(floor) UNARY(ceil) UNARY(trunc) UNARY(rint) UNARY(round) UNARY(sqrt) UNARY(cbrt)
UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p) UNARY(erf) UNARY(erfc)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(asin) UNARY(acos) UNARY(atan) UNARY(sinh) UNARY(cosh) UNARY(tanh)
BINARY(fmin) BINARY(fmax) BINARY(fmod) BINARY(remainder) BINARY(pow) BINARY(atan2) BINARY(hypot) BINARY(copysign)
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
inline float ldexpf(float x, int e) { return __builtin_ldexpf(x, e); }
inline double ldexp(double x, int e) { return __builtin_ldexp(x, e); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __tanf(float x) { return tanf(x); }
inline float __powf(float x, float y) { return powf(x, y); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline int __float2int_rz(float x) { return x != x ? 0 : x >= 0x1p31f ? 0x7FFFFFFF : int(fmaxf(x, -0x1p31f)); }
inline int __float2int_rd(float x) { return __float2int_rz(floorf(x)); }
inline int __float2int_ru(float x) { return __float2int_rz(ceilf(x)); }
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
template <class T> void sincos(T x, T* s, T* c) { *s = sin(x), *c = cos(x); }
inline void sincosf(float x, float* s, float* c) { sincos(x, s, c); }
inline void __sincosf(float x, float* s, float* c) { sincos(x, s, c); }
inline void sincospi(double x, double* s, double* c) { sincos(remainder(x, 2.0) * 3.14159265358979323846, s, c); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> T abs(T x) { return x < 0 ? -x : x; }
template <class A, class B> auto min(A a, B b) -> decltype(a + b) { return b < a || a != a ? b : a; }
template <class A, class B> auto max(A a, B b) -> decltype(a + b) { return b > a || a != a ? b : a; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline float __int_as_float(int x) { return same_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline int __float_as_int(float x) { return same_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return same_bits<double>(x); }
inline long long __double_as_longlong(double x) { return same_bits<long long>(x); }
inline long long llrint(double x) { return __builtin_llrint(x); }
inline long long llrint(float x) { return __builtin_llrintf(x); }

// ---- Barriers and warp operations
INLINED void __syncthreads() { emulator_block_barrier(0); }
INLINED int __syncthreads_count(int vote) { return emulator_block_barrier(vote != 0); }
INLINED int __syncthreads_or(int vote) { return emulator_block_barrier(vote != 0) != 0; }
INLINED int __syncthreads_and(int vote) { return emulator_block_barrier(vote == 0) == 0; }
INLINED void __syncwarp(unsigned mask = ~0u) { emulator_warp_exchange(mask, 0, true); }
inline void __threadfence() {}
inline void __threadfence_block() {}

UNCHECKED inline int lane_in_warp() {
  return (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
}
UNCHECKED inline unsigned long long word_of(const unsigned long long* words, int lane) { return words[lane]; }
template <class T> INLINED T from_lane(unsigned mask, T value, int lane) {
  union { unsigned long long word; T value; } both = {0};
  both.value = value;
  both.word = word_of(emulator_warp_exchange(mask, both.word, false), lane);
  return both.value;
}
template <class T> INLINED T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  return from_lane(mask, value, lane_in_warp() & -width | source & width - 1);
}
template <class T> INLINED T __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  const int lane = lane_in_warp();
  return from_lane(mask, value, (lane ^ flip) / width > lane / width ? lane : lane ^ flip);
}
template <class T> INLINED T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int lane = lane_in_warp();
  return from_lane(mask, value, lane % width + delta < width ? lane + delta : lane);
}
template <class T> INLINED T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  const int lane = lane_in_warp();
  return from_lane(mask, value, lane % width >= delta ? lane - delta : lane);
}
INLINED unsigned __ballot_sync(unsigned mask, int vote) {
  const unsigned long long* words = emulator_warp_exchange(mask, vote != 0, false);
  unsigned votes = 0;
  for (int lane = 0; lane < 32; ++lane) votes |= unsigned(word_of(words, lane) == 1) << lane;
  return votes & mask;
}
INLINED int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
INLINED int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

#include "collectives.h"

// ---- Atomics and cached loads
template <class T> struct Same { typedef T type; };
template <class T> UNCHECKED T peek(const T* at) { return *at; }
template <class T> UNCHECKED void poke(T* at, T value) { *at = value; }
#define ATOMIC(name, result)                                           \
  template <class T> INLINED T name(T* at, typename Same<T>::type x) { \
    emulator_atomic_access(at, sizeof(T), true);                       \
    const T old = peek(at);                                            \
    poke<T>(at, result);                                               \
    return old;                                                        \
  }
ATOMIC(atomicAdd, old + x) ATOMIC(atomicSub, old - x) ATOMIC(atomicExch, x)
ATOMIC(atomicMin, min(old, x)) ATOMIC(atomicMax, max(old, x))
ATOMIC(atomicAnd, old & x) ATOMIC(atomicOr, old | x) ATOMIC(atomicXor, old ^ x)
template <class T> INLINED T atomicCAS(T* at, typename Same<T>::type expected, typename Same<T>::type x) {
  emulator_atomic_access(at, sizeof(T), true);
  const T old = peek(at);
  if (old == expected) poke(at, x);
  return old;
}
#if __CUDA_ARCH__ >= 900
inline float2 operator+(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
inline float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
#endif
inline size_t __cvta_generic_to_global(const void* at) { return size_t(at); }
inline void* __cvta_global_to_generic(size_t at) { return reinterpret_cast<void*>(at); }
template <class T> INLINED T __ldg(const T* at) { return *at; }
template <class T> INLINED T __ldcs(const T* at) { return *at; }
template <class T> INLINED void __stcs(T* at, typename Same<T>::type x) { *at = x; }
template <class T> INLINED void __stcg(T* at, typename Same<T>::type x) { *at = x; }
// Reads past L1, which is how a kernel looks at a word that others update atomically.
template <class T> INLINED T __ldcg(const T* at) { return emulator_atomic_access(at, sizeof(T), false), peek(at); }

// ---- The entry points of a kernel library
template <size_t...> struct Indices {};
template <class... P, size_t... I> INLINED void unpack(void (*kernel)(P...), void** arguments, Indices<I...>) {
  kernel(peek(static_cast<const P*>(peek(arguments + I)))...);
}
template <class... P> INLINED void call(void (*kernel)(P...), void** arguments) {
  unpack(kernel, arguments, Indices<__integer_pack(sizeof...(P))...>());
}
template <class... P> UNCHECKED int size_of_parameter(void (*)(P...), int index) {
  int size = 0, position = 0;
  ((size = position++ == index ? sizeof(P) : size), ...);
  return size;
}
#define EXPORTED extern "C" __attribute__((visibility("default")))
#define EXPORT_KERNEL(entry)                                             \
  EXPORTED void run_thread(void** arguments) { call(entry, arguments); } \
  EXPORTED int parameter_size(int index) { return size_of_parameter(entry, index); }
