// at::cuda, torch's helpers for kernels, and what is left of THC.
#pragma once
#include <rtkernels/torch/tensor.h>

#define C10_HOST_DEVICE
#define C10_DEVICE
#define C10_HOST
#define C10_WARP_SIZE 32
#define C10_LAUNCH_BOUNDS_1(threads) __launch_bounds__(threads)
#define C10_LAUNCH_BOUNDS_2(threads, blocks) __launch_bounds__(threads, blocks)
#define C10_ALWAYS_INLINE __forceinline__
#define C10_RESTRICT __restrict__
#define C10_LIKELY(holds) (holds)
#define C10_UNLIKELY(holds) (holds)
#define C10_UNUSED [[maybe_unused]]
#define C10_NOINLINE __noinline__
#define C10_EXPORT
#define C10_IMPORT
#define TORCH_API

#define CUDA_KERNEL_LOOP_TYPE(i, count, Index)                                                        \
  for (int64_t wide_##i = int64_t(blockIdx.x) * blockDim.x + threadIdx.x; wide_##i < (count);         \
       wide_##i += int64_t(blockDim.x) * gridDim.x)                                                   \
    if (Index i = wide_##i; true)

struct THCState;
inline void* THCudaMalloc(THCState*, size_t n) { return rtkernels::cudart::allocate(n, rtkernels::cudart::ON_DEVICE); }
inline void THCudaFree(THCState*, void* pointer) { cudaFree(pointer); }
inline cudaStream_t THCState_getCurrentStream(THCState*) { return 0; }
template <class T> constexpr T THCCeilDiv(T a, T b) { return (a + b - 1) / b; }
template <class T> constexpr T THCRoundUp(T a, T b) { return THCCeilDiv(a, b) * b; }

namespace at {
template <class T> constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }
template <class T> constexpr T round_up(T a, T b) { return ceil_div(a, b) * b; }

// A call runs on its tensors' device and on torch's current stream, so guards have nothing to do.
struct DeviceGuard {
  DeviceGuard() {}
  template <class T> explicit DeviceGuard(const T&) {}
  template <class T> void set_device(const T&) {}
  template <class T> void reset_device(const T&) {}
  void set_index(int) {}
};
using OptionalDeviceGuard = DeviceGuard;

struct Context {
  THCState* lazyInitCUDA() const { return nullptr; }
  THCState* getTHCState() const { return nullptr; }
  bool deterministicAlgorithms() const { return rtkernels::ask<bool>("is_deterministic"); }
  void alertNotDeterministic(const char* name) const { rtkernels::ask("alert_not_deterministic", name); }
};
inline Context globalContext() { return {}; }

namespace cuda {
using CUDAGuard = DeviceGuard;
using OptionalCUDAGuard = DeviceGuard;
using CUDAStreamGuard = DeviceGuard;
struct CUDAStream {
  cudaStream_t stream() const { return 0; }
  operator cudaStream_t() const { return 0; }
  void synchronize() const { cudaDeviceSynchronize(); }
};
inline CUDAStream getCurrentCUDAStream(int = -1) { return {}; }
inline CUDAStream getDefaultCUDAStream(int = -1) { return {}; }
inline CUDAStream getStreamFromPool(bool = false, int = -1) { return {}; }
inline void setCurrentCUDAStream(CUDAStream) {}
inline void stream_synchronize(cudaStream_t) { cudaDeviceSynchronize(); }
inline void synchronize(int = -1) { cudaDeviceSynchronize(); }
inline void device_synchronize() { cudaDeviceSynchronize(); }
inline bool is_available() { return true; }
inline int current_device() {
  int index;
  return cudaGetDevice(&index), index;
}
inline int device_count() {
  int count;
  return cudaGetDeviceCount(&count), count;
}
inline void set_device(int) {}
inline cudaError_t SetDevice(int) { return cudaSuccess; }
inline cudaError_t MaybeSetDevice(int) { return cudaSuccess; }
inline cudaError_t GetDevice(DeviceIndex* index) { return *index = current_device(), cudaSuccess; }
inline cudaDeviceProp* getCurrentDeviceProperties() { return rtkernels::cudart::properties(); }
inline cudaDeviceProp* getDeviceProperties(int) { return rtkernels::cudart::properties(); }
inline int warp_size() { return 32; }
template <class T> constexpr T ATenCeilDiv(T a, T b) { return (a + b - 1) / b; }

namespace CUDACachingAllocator {
inline void* raw_alloc(size_t bytes) { return THCudaMalloc(nullptr, bytes); }
inline void raw_delete(void* pointer) { cudaFree(pointer); }
inline void emptyCache() {}
}  // namespace CUDACachingAllocator
namespace compat {
using ::abs, ::ceil, ::copysign, ::exp, ::floor, ::log, ::log1p, ::max, ::min, ::pow, ::sqrt, ::tan, ::tanh;
}
}  // namespace cuda
}  // namespace at

namespace rtkernels {
// Replaces *place by change(*place), through the aligned word that holds it. Gives the old value.
template <class T, class Change> T atomically(T* place, Change change) {
  using Word = std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>;
  size_t offset = size_t(place) % sizeof(Word);
  Word *word = (Word*)((char*)place - offset), seen = *word, expected;
  T old;
  do {
    Word part = (expected = seen) >> 8 * offset, mask = ~Word(0) >> 8 * (sizeof(Word) - sizeof(T));
    memcpy(&old, &part, sizeof(T));
    T changed = change(old);
    memcpy(&part, &changed, sizeof(T));
    seen = atomicCAS(word, expected, (expected & ~(mask << 8 * offset)) | (part & mask) << 8 * offset);
  } while (seen != expected);
  return old;
}
template <class T> using Same = std::type_identity_t<T>;
template <class T> using if_half = std::enable_if_t<at::is_reduced_floating_point_v<T>, T>;
}  // namespace rtkernels

// These are templates so that a source's own overloads win.
template <class T> T gpuAtomicAdd(T* place, rtkernels::Same<T> value) {
  if constexpr (std::is_same_v<T, at::Half>) {
    asm volatile("atom.add.noftz.f16 %0, [%1], %0;" : "+h"(value.x) : "l"(place) : "memory");
    return value;
  } else if constexpr (sizeof(T) < 4) {
    return rtkernels::atomically(place, [=](T old) { return T(old + value); });
  } else if constexpr (std::is_integral_v<T>) {
    return atomicAdd((std::conditional_t<sizeof(T) == 8, unsigned long long, unsigned>*)place, value);
  } else {
    return atomicAdd(place, value);
  }
}
template <class T> void gpuAtomicAddNoReturn(T* place, rtkernels::Same<T> value) { gpuAtomicAdd(place, value); }
template <class T, class = std::enable_if_t<std::__is_one_of<T, at::Half, at::BFloat16, bool, int8_t, uint8_t, int16_t,
                                                             long, long long>>>
T atomicAdd(T* place, rtkernels::Same<T> value) { return gpuAtomicAdd(place, value); }
template <class T> T gpuAtomicMul(T* place, rtkernels::Same<T> value) {
  return rtkernels::atomically(place, [=](T old) { return T(old * value); });
}
template <class T> T gpuAtomicMax(T* place, rtkernels::Same<T> value) {
  return rtkernels::atomically(place, [=](T old) { return old != old || old > value ? old : value; });
}
template <class T> T gpuAtomicMin(T* place, rtkernels::Same<T> value) {
  return rtkernels::atomically(place, [=](T old) { return old != old || old < value ? old : value; });
}
namespace at::native {
template <class T, class Index> void fastAtomicAdd(T* items, Index i, Index, rtkernels::Same<T> value, bool) {
  gpuAtomicAdd(items + i, value);
}
}  // namespace at::native

template <class T> rtkernels::if_half<T> __ldg(const T* place) { return T(__ldg(&place->x), T::from_bits()); }
#define RTKERNELS_SHUFFLE(name, macro)                                                                   \
  template <class T> rtkernels::if_half<T> name(unsigned mask, T value, int lane, int width = 32) {      \
    return T(name(mask, int(value.x), lane, width), T::from_bits());                                     \
  }                                                                                                      \
  template <class T> T macro(T value, int lane, int width = 32, unsigned mask = ~0u) {                   \
    return name(mask, value, lane, width);                                                               \
  }
RTKERNELS_SHUFFLE(__shfl_sync, WARP_SHFL) RTKERNELS_SHUFFLE(__shfl_xor_sync, WARP_SHFL_XOR)
RTKERNELS_SHUFFLE(__shfl_up_sync, WARP_SHFL_UP) RTKERNELS_SHUFFLE(__shfl_down_sync, WARP_SHFL_DOWN)
#undef RTKERNELS_SHUFFLE
inline unsigned WARP_BALLOT(int holds, unsigned mask = ~0u) { return __ballot_sync(mask, holds); }
