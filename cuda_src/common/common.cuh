// Types and conversions for every kernel. Macros in capitals are defined by the launch code.
#ifdef USES_FLOAT16
#include <cuda_fp16.h>
#endif
#ifdef USES_BFLOAT16
#include <cuda_bf16.h>
#endif

#define DEVICE __device__ __forceinline__

#ifdef REAL_T
using real = REAL_T;  // coordinates and sums: float, or double if any input is
#endif

constexpr unsigned WHOLE_WARP = 0xffffffffu;

// A short array passed by value, which spares a copy to the device.
template <class T, int N> struct List { T at[N]; };

// N elements that are loaded or stored by one instruction.
template <class T, int N> struct alignas(sizeof(T) * N) Pack { T at[N]; };

template <class T> DEVICE T widen(T x) { return x; }
template <class To> struct Narrow {
  template <class From> static DEVICE To from(From x) { return To(x); }
};
#ifdef USES_FLOAT16
DEVICE float widen(__half x) { return __half2float(x); }
template <> struct Narrow<__half> {
  static DEVICE __half from(float x) { return __float2half_rn(x); }
};
#endif
#ifdef USES_BFLOAT16
DEVICE float widen(__nv_bfloat16 x) { return __bfloat162float(x); }
template <> struct Narrow<__nv_bfloat16> {
  static DEVICE __nv_bfloat16 from(float x) { return __float2bfloat16_rn(x); }
};
#endif
template <class To, class From> DEVICE To convert(From x) { return Narrow<To>::from(widen(x)); }

DEVICE float not_a_number() { return __int_as_float(0x7fc00000); }
DEVICE float infinity() { return __int_as_float(0x7f800000); }

DEVICE long long thread_in_grid() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }

// Over each aligned group of WIDTH lanes. Every lane gets the result, with the same bits.
template <int WIDTH, class T> DEVICE T group_sum(T x) {
#pragma unroll
  for (int step = WIDTH / 2; step > 0; step /= 2) x += __shfl_xor_sync(WHOLE_WARP, x, step);
  return x;
}
template <int WIDTH, class T> DEVICE T group_max(T x) {
#pragma unroll
  for (int step = WIDTH / 2; step > 0; step /= 2) x = fmax(x, __shfl_xor_sync(WHOLE_WARP, x, step));
  return x;
}
