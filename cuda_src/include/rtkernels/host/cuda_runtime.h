// CUDA's runtime, on torch's allocator and current stream. Every call succeeds or raises a Python error.
//
// NVRTC declares some of these names for kernels that launch kernels, so ours take their place through macros.
#pragma once
#include <rtkernels/host/wire.h>

#define CUDA_VERSION CUDART_VERSION

namespace rtkernels::cudart {
enum Kind { ON_DEVICE, PINNED };
void* allocate(size_t bytes, Kind kind);
template <class T, class... Stream> cudaError_t Malloc(T** pointer, size_t bytes, Stream...) {
  return *pointer = (T*)allocate(bytes, ON_DEVICE), cudaSuccess;
}
// Managed memory is pinned memory here, which both sides can reach.
template <class T> cudaError_t MallocHost(T** pointer, size_t bytes, unsigned = 0) {
  return *pointer = (T*)allocate(bytes, PINNED), cudaSuccess;
}
cudaError_t Free(void* pointer, cudaStream_t = 0);
cudaError_t Memcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind = cudaMemcpyDefault, cudaStream_t = 0);
cudaError_t Memcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height,
                     cudaMemcpyKind = cudaMemcpyDefault, cudaStream_t = 0);
cudaError_t Memset(void* to, int byte, size_t bytes, cudaStream_t = 0);
cudaError_t MemGetInfo(size_t* free, size_t* total);

int64_t checked(const void* pointer, size_t bytes);  // the address, as Python may be given it
char* on_device(const void* variable);
template <class T> cudaError_t GetSymbolAddress(void** address, const T& symbol) {
  return *address = on_device((const void*)&symbol), cudaSuccess;
}
template <class T, class... Rest>
cudaError_t MemcpyToSymbol(const T& symbol, const void* from, size_t bytes, size_t offset = 0, Rest...) {
  return Memcpy(on_device((const void*)&symbol) + offset, from, bytes);
}
template <class T, class... Rest>
cudaError_t MemcpyFromSymbol(void* to, const T& symbol, size_t bytes, size_t offset = 0, Rest...) {
  return Memcpy(to, on_device((const void*)&symbol) + offset, bytes);
}

cudaError_t launch(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes);
template <class T>
cudaError_t LaunchKernel(T* kernel, dim3 grid, dim3 block, void** arguments, size_t shared = 0, cudaStream_t = 0) {
  return launch((const void*)kernel, grid, block, arguments, shared);
}

// For a launch that NVRTC refuses, since an argument has a copy constructor. Its bytes are copied, as under nvcc.
template <class... P> auto launcher(void (*kernel)(P...), dim3 grid, dim3 block, size_t shared = 0, cudaStream_t = 0) {
  return [=](P... arguments) {
    void* places[] = {(void*)&arguments...};
    launch((const void*)kernel, grid, block, places, shared);
  };
}

cudaError_t GetDevice(int* device);
cudaError_t GetDeviceCount(int* count);
cudaError_t DeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaDeviceProp* properties();
inline cudaError_t GetDeviceProperties(cudaDeviceProp* result, int) { return *result = *properties(), cudaSuccess; }
inline cudaError_t GetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
// These two only steer a launch's shape, so they answer with what any kernel can do.
template <class T> cudaError_t MaxActiveBlocks(int* blocks, T, int, size_t, unsigned = 0) {
  return *blocks = 1, cudaSuccess;
}
template <class T> cudaError_t MaxPotentialBlockSize(int* grid, int* block, T, size_t = 0, int most = 0) {
  return *grid = properties()->multiProcessorCount, *block = most && most < 256 ? most : 256, cudaSuccess;
}

cudaError_t Synchronize(const void* stream_or_event = nullptr);
template <class... Flags> cudaError_t StreamCreate(cudaStream_t* stream, Flags...) { return *stream = 0, cudaSuccess; }
cudaError_t EventCreate(cudaEvent_t* event, unsigned flags = 0);
cudaError_t EventRecord(cudaEvent_t event, cudaStream_t = 0);
cudaError_t EventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end);
cudaError_t EventDestroy(cudaEvent_t event);

inline const char* GetErrorString(cudaError_t error) { return error == cudaSuccess ? "no error" : "unknown error"; }
template <class... A> cudaError_t succeed(const A&...) { return cudaSuccess; }
}  // namespace rtkernels::cudart

#define cudaMalloc rtkernels::cudart::Malloc
#define cudaMallocAsync rtkernels::cudart::Malloc
#define cudaMallocHost rtkernels::cudart::MallocHost
#define cudaMallocManaged rtkernels::cudart::MallocHost
#define cudaHostAlloc rtkernels::cudart::MallocHost
#define cudaFree rtkernels::cudart::Free
#define cudaFreeAsync rtkernels::cudart::Free
#define cudaFreeHost rtkernels::cudart::Free
#define cudaMemcpy rtkernels::cudart::Memcpy
#define cudaMemcpyAsync rtkernels::cudart::Memcpy
#define cudaMemcpy2D rtkernels::cudart::Memcpy2D
#define cudaMemcpy2DAsync rtkernels::cudart::Memcpy2D
#define cudaMemset rtkernels::cudart::Memset
#define cudaMemsetAsync rtkernels::cudart::Memset
#define cudaMemGetInfo rtkernels::cudart::MemGetInfo
#define cudaGetSymbolAddress rtkernels::cudart::GetSymbolAddress
#define cudaMemcpyToSymbol rtkernels::cudart::MemcpyToSymbol
#define cudaMemcpyToSymbolAsync rtkernels::cudart::MemcpyToSymbol
#define cudaMemcpyFromSymbol rtkernels::cudart::MemcpyFromSymbol
#define cudaMemcpyFromSymbolAsync rtkernels::cudart::MemcpyFromSymbol
#define cudaLaunchKernel rtkernels::cudart::LaunchKernel
#define cudaGetDevice rtkernels::cudart::GetDevice
#define cudaGetDeviceCount rtkernels::cudart::GetDeviceCount
#define cudaDeviceGetAttribute rtkernels::cudart::DeviceGetAttribute
#define cudaGetDeviceProperties rtkernels::cudart::GetDeviceProperties
#define cudaRuntimeGetVersion rtkernels::cudart::GetVersion
#define cudaDriverGetVersion rtkernels::cudart::GetVersion
#define cudaOccupancyMaxActiveBlocksPerMultiprocessor rtkernels::cudart::MaxActiveBlocks
#define cudaOccupancyMaxPotentialBlockSize rtkernels::cudart::MaxPotentialBlockSize
#define cudaDeviceSynchronize rtkernels::cudart::Synchronize
#define cudaThreadSynchronize rtkernels::cudart::Synchronize
#define cudaStreamSynchronize rtkernels::cudart::Synchronize
#define cudaEventSynchronize rtkernels::cudart::Synchronize
#define cudaStreamCreate rtkernels::cudart::StreamCreate
#define cudaStreamCreateWithFlags rtkernels::cudart::StreamCreate
#define cudaStreamCreateWithPriority rtkernels::cudart::StreamCreate
#define cudaEventCreate rtkernels::cudart::EventCreate
#define cudaEventCreateWithFlags rtkernels::cudart::EventCreate
#define cudaEventRecord rtkernels::cudart::EventRecord
#define cudaEventElapsedTime rtkernels::cudart::EventElapsedTime
#define cudaEventDestroy rtkernels::cudart::EventDestroy
#define cudaGetErrorString rtkernels::cudart::GetErrorString
#define cudaGetErrorName rtkernels::cudart::GetErrorString

// Nothing is left to do for these. Errors were raised already, there is one stream, the device is the tensors', and
// a launch asks for as much shared memory as it needs.
#define cudaGetLastError rtkernels::cudart::succeed
#define cudaPeekAtLastError rtkernels::cudart::succeed
#define cudaSetDevice rtkernels::cudart::succeed
#define cudaStreamDestroy rtkernels::cudart::succeed
#define cudaStreamWaitEvent rtkernels::cudart::succeed
#define cudaMemPrefetchAsync rtkernels::cudart::succeed
#define cudaDeviceSetLimit rtkernels::cudart::succeed
#define cudaDeviceSetCacheConfig rtkernels::cudart::succeed
#define cudaFuncSetAttribute rtkernels::cudart::succeed
#define cudaFuncSetCacheConfig rtkernels::cudart::succeed
#define cudaFuncSetSharedMemConfig rtkernels::cudart::succeed
