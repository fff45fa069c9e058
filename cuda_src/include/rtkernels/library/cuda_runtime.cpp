// Launches, device memory, and what a device says of itself.
#include <rtkernels/library/shared.h>
#include <rtkernels/torch/casters.h>

using namespace rtkernels;

// NVRTC turns kernel<<<...>>>(...) into a call of the first, stores into its buffer, and a call of the second.
#undef __cudaCDP2GetParameterBufferV2
#undef __cudaCDP2LaunchDeviceV2
extern "C" void* __cudaCDP2GetParameterBufferV2(void* kernel, dim3 grid, dim3 block, unsigned shared_bytes) {
  Launch& launch = shared->launches[shared->open_launches++];
  launch.kernel = int64_t(kernel), launch.shared_bytes = shared_bytes;
  launch.grid[0] = grid.x, launch.grid[1] = grid.y, launch.grid[2] = grid.z;
  launch.block[0] = block.x, launch.block[1] = block.y, launch.block[2] = block.z;
  return launch.parameters;
}
extern "C" cudaError_t __cudaCDP2LaunchDeviceV2(void*, cudaStream_t) {
  return --shared->open_launches, rtkernels_launch(), cudaSuccess;
}

namespace rtkernels::cudart {
cudaError_t launch(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared_bytes) {
  auto layout = ask<std::vector<int64_t>>("parameter_layout", int64_t(kernel));  // offsets and sizes, in turn
  char* buffer = (char*)__cudaCDP2GetParameterBufferV2((void*)kernel, grid, block, shared_bytes);
#pragma unroll 1
  for (size_t i = 0; i < layout.size(); i += 2)
      memcpy(buffer + layout[i], arguments[i / 2], layout[i + 1]);
  return __cudaCDP2LaunchDeviceV2(buffer, 0);
}

// Python checks tensors and allocations. It does not know the stack or variables, so reading those checks them.
__noinline__ int64_t checked(const void* pointer, size_t bytes) {
  if (bytes && !ask<bool>("knows_address", int64_t(pointer))) {
#pragma unroll 1
    for (size_t at = 0; at < bytes; at += 16) (void)((const volatile char*)pointer)[at];
    (void)((const volatile char*)pointer)[bytes - 1];
  }
  return int64_t(pointer);
}

void* allocate(size_t bytes, Kind kind) { return (void*)ask<int64_t>("allocate", bytes, kind == PINNED); }
cudaError_t Free(void* pointer, cudaStream_t) { return ask("release", int64_t(pointer)), cudaSuccess; }
cudaError_t Memcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  return Memcpy2D(to, bytes, from, bytes, bytes, 1);
}
__noinline__ cudaError_t Memcpy2D(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                                  size_t height, cudaMemcpyKind, cudaStream_t) {
  if (!width || !height) return cudaSuccess;
  int64_t target = checked(to, (height - 1) * to_pitch + width),
          source = checked(from, (height - 1) * from_pitch + width);
  return ask("copy_rows", target, to_pitch, source, from_pitch, width, height), cudaSuccess;
}
cudaError_t Memset(void* to, int byte, size_t bytes, cudaStream_t) {
  return ask("fill_bytes", checked(to, bytes), byte & 255, bytes), cudaSuccess;
}
cudaError_t MemGetInfo(size_t* free, size_t* total) {
  return std::tie(*free, *total) = ask<std::tuple<size_t, size_t>>("memory_sizes"), cudaSuccess;
}
char* on_device(const void* variable) { return (char*)ask<int64_t>("variable_on_device", int64_t(variable)); }

cudaError_t GetDevice(int* device) { return *device = ask<int>("device_index"), cudaSuccess; }
cudaError_t GetDeviceCount(int* count) { return *count = ask<int>("device_count"), cudaSuccess; }
static __noinline__ int attribute(cudaDeviceAttr which) { return ask<int>("device_attribute", int(which)); }
cudaError_t DeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return *value = attribute(which), cudaSuccess; }

cudaDeviceProp* properties() {
  static cudaDeviceProp* known[128];  // the CPU's, and then each GPU's
  cudaDeviceProp*& p = known[ask<int>("device_number")];
  if (p) return p;
  p = (cudaDeviceProp*)calloc(1, sizeof(cudaDeviceProp));
  print(p->name, sizeof p->name, ask<std::string>("device_name"));
  size_t free;
  MemGetInfo(&free, &p->totalGlobalMem);
  for (int axis = 0; axis < 3; ++axis) {
    p->maxThreadsDim[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxBlockDimX + axis));
    p->maxGridSize[axis] = attribute(cudaDeviceAttr(cudaDevAttrMaxGridDimX + axis));
  }
  p->major = attribute(cudaDevAttrComputeCapabilityMajor);
  p->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  p->warpSize = attribute(cudaDevAttrWarpSize);
  p->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  p->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  p->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  p->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  p->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  p->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  p->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  p->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  p->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  p->totalConstMem = attribute(cudaDevAttrTotalConstantMemory);
  p->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  return p;
}

cudaError_t Synchronize(const void*) { return ask("synchronize"), cudaSuccess; }

// An event is the time at which the work before it had finished, or -1 if it is only for ordering streams.
cudaError_t EventCreate(cudaEvent_t* event, unsigned flags) {
  return *event = (cudaEvent_t) new int64_t(flags & cudaEventDisableTiming ? -1 : 0), cudaSuccess;
}
cudaError_t EventRecord(cudaEvent_t event, cudaStream_t) {
  if (*(int64_t*)event >= 0) Synchronize(), *(int64_t*)event = ask<int64_t>("nanoseconds");
  return cudaSuccess;
}
cudaError_t EventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return *milliseconds = (*(int64_t*)end - *(int64_t*)start) / 1e6, cudaSuccess;
}
cudaError_t EventDestroy(cudaEvent_t event) { return delete (int64_t*)event, cudaSuccess; }
}  // namespace rtkernels::cudart
