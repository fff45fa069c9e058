#include "old.h"

namespace {
__global__ void scale_kernel(const float* x, float* y, int count, float factor) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) y[i] = x[i] * factor;
}
}  // namespace

__host__ void scale_launcher(const float* x, float* y, int count, float factor) {
  scale_kernel<<<THCCeilDiv(count, N), N>>>(x, y, count, factor);
}

template <class T> __global__ void above_kernel(at::PackedTensorAccessor<T, 1, at::RestrictPtrTraits, size_t> x,
                                                uint8_t* flags, T threshold) {
  for (int i = threadIdx.x; i < x.size(0); i += N) flags[i] = x[i] > threshold;
}

at::Tensor above_cuda(const at::Tensor& x, float threshold) {
  auto flags = at::empty({x.size(0)}, x.type().toScalarType(at::kByte));
  AT_DISPATCH_FLOATING_TYPES(x.type(), "above", ([&] {
    above_kernel<scalar_t><<<1, N, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.packed_accessor<scalar_t, 1, at::RestrictPtrTraits, size_t>(), flags.data<uint8_t>(), threshold);
  }));
  return flags;
}

__global__ void overrun_kernel(float* x, int read_at, int write_at) {
  x[write_at] = x[read_at] + 1;
}
void overrun(at::Tensor x, int read_at, int write_at) { overrun_kernel<<<1, 1>>>(x.data<float>(), read_at, write_at); }

__global__ void reverse_kernel(const float* x, float* y) {
  __shared__ float row[N];
  row[threadIdx.x] = x[threadIdx.x];
  y[threadIdx.x] = row[N - 1 - threadIdx.x];
}
at::Tensor racy_reverse(at::Tensor x) {
  auto y = at::empty_like(x);
  reverse_kernel<<<1, N>>>(x.data<float>(), y.data<float>());
  return y;
}
