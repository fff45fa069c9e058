#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/extension.h>

#include <ATen/cuda/Atomic.cuh>

using torch::autograd::AutogradContext, torch::autograd::variable_list;

template <class T> __global__ void histogram_kernel(const long* bins, const T* weights, T* out, int count) {
  if (int i = blockIdx.x * blockDim.x + threadIdx.x; i < count) gpuAtomicAdd(out + bins[i], weights[i] * 2);
}

at::Tensor histogram(const at::Tensor& bins, const at::Tensor& weights, int64_t size) {
  const at::cuda::OptionalCUDAGuard guard(device_of(bins));
  auto out = weights.new_zeros({size});
  AT_DISPATCH_ALL_TYPES_AND2(at::kHalf, at::kBFloat16, weights.scalar_type(), "histogram", [&] {
    histogram_kernel<<<at::ceil_div<int>(bins.numel(), 32), 32>>>(
        bins.const_data_ptr<int64_t>(), weights.const_data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), bins.numel());
  });
  C10_CUDA_KERNEL_LAUNCH_CHECK();
  return out;
}

struct Histogram : torch::autograd::Function<Histogram> {
  static at::Tensor forward(AutogradContext* context, at::Tensor bins, int64_t size, at::Tensor weights) {
    context->save_for_backward({bins});
    context->saved_data["factor"] = 2;
    return histogram(bins, weights, size);
  }
  static variable_list backward(AutogradContext* context, variable_list gradients) {
    auto bins = context->get_saved_variables()[0];
    return {at::Tensor(), at::Tensor(), gradients[0].index({bins}) * context->saved_data["factor"].toInt()};
  }
};

TORCH_LIBRARY_IMPL(fixture, CUDA, m) { m.impl("histogram", &histogram); }
TORCH_LIBRARY(fixture, m) { m.def("histogram(Tensor bins, Tensor weights, int size=4) -> Tensor"); }
static auto registry = torch::RegisterOperators().op(
    "fixture::differentiable", +[](at::Tensor bins, at::Tensor weights) { return Histogram::apply(bins, 4, weights); });

__constant__ float coefficients[3];
__device__ int launches;
struct Span {
  float* items;
  int count;
  Span(float* items, int count) : items(items), count(count) {}
  Span(const Span& other) : items(other.items), count(other.count) {}
};

__global__ void polynomial_kernel(char unused, Span x) {
  extern __shared__ float staged[];
  for (int i = threadIdx.x; i < x.count; i += blockDim.x) staged[15000 + i] = x.items[i];
  __syncthreads();
  for (int i = threadIdx.x; i < x.count; i += blockDim.x) {
    float at = staged[15000 + x.count - 1 - i];
    x.items[i] = coefficients[0] + at * (coefficients[1] + at * coefficients[2]);
  }
}
__global__ void count_kernel(int by) { launches += by; }

std::pair<at::Tensor, int> reversed_polynomial(at::Tensor x, std::vector<float> given) {
  int count = x.numel(), one = 1, most = 0, total;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, x.get_device()));
  TORCH_CHECK(most >= 64000 && at::cuda::getCurrentDeviceProperties()->warpSize == 32);
  float* copy;
  cudaMalloc(&copy, count * sizeof(float));
  cudaMemset(copy, 0, count * sizeof(float));
  cudaMemcpyAsync(copy, x.data_ptr(), (count - 1) * sizeof(float), cudaMemcpyDeviceToDevice);
  cudaMemcpyToSymbol(coefficients, given.data(), sizeof coefficients);
  cudaFuncSetAttribute(polynomial_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 64000);
  polynomial_kernel<<<1, 64, 64000>>>('a', Span(copy, count));
  void* arguments[] = {&one};
  cudaLaunchKernel((void*)count_kernel, 1, 1, arguments, 0, 0);
  cudaMemcpyFromSymbol(&total, launches, sizeof total);
  auto result = torch::from_blob(copy, {count}, x.options()).clone();
  cudaFree(copy);
  return {result, total};
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("reversed_polynomial", reversed_polynomial);
  m.def("too_wide", [] { count_kernel<<<1, 2000>>>(0); });
}
