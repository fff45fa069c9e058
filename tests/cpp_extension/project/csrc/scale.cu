#include "scale.h"

__global__ void scale_kernel(float* x) { x[threadIdx.x] = FACTOR * x[threadIdx.x] + OFFSET; }

torch::Tensor scale(torch::Tensor x) {
  TORCH_CHECK(x.is_cuda(), "x must be a CUDA tensor");
  auto y = x.clone();
  scale_kernel<<<1, y.numel()>>>(y.data_ptr<float>());
  return y;
}
