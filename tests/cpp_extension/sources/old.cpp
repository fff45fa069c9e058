#include <torch/extension.h>
#include <vector>
#include "old.h"

extern THCState* state;

int scale(at::Tensor x, at::Tensor y, float factor) {
  CHECK_INPUT(x);
  CHECK_INPUT(y);
  scale_launcher(x.data<float>(), y.data<float>(), x.numel(), factor);
  return 1;
}

// Wants `x` on the GPU and `keep` on the CPU.
int indices_above(at::Tensor x, at::Tensor keep, float threshold) {
  CHECK_INPUT(x);
  AT_ASSERTM(!keep.is_cuda(), "keep belongs on the CPU");
  int count = x.size(0), kept = 0;
  at::Tensor flags = above_cuda(x, threshold);
  unsigned char on_host[count];
  memset(on_host, 7, sizeof(on_host));
  THCudaCheck(cudaMemcpy(on_host, flags.data<uint8_t>(), sizeof(on_host), cudaMemcpyDeviceToHost));
  for (int i = 0; i < count; ++i)
    if (on_host[i]) keep.data<long>()[kept++] = i;
  return kept;
}

std::string which_path(at::Tensor x) {
#ifdef __CUDACC__
  return "a .cpp file is not CUDA";
#endif
  return x.type().is_cuda() ? "kernel" : "loop";
}

void doubled_if_cuda(at::Tensor x) {
  if (x.is_cuda()) scale(x, x, 2);
}

// A registry that fills itself before `main`, as mmcv's does.
struct Registry {
  std::vector<int> numbers;
  static Registry& instance() {
    static Registry only;
    return only;
  }
};
#define REGISTER(name, value)                                         \
  struct name##_adder {                                               \
    name##_adder() { Registry::instance().numbers.push_back(value); } \
  };                                                                  \
  static name##_adder name##_at_start;
REGISTER(first, 1);
REGISTER(second, 2);
void emplaces_from_two(std::vector<std::pair<int, int>>& pairs) { pairs.emplace_back(1, 2); }
static const std::vector<int> later = {
    3, 4};
at::Tensor remembered;

std::vector<int> registered() {
  std::vector<int> all = Registry::instance().numbers;
  all.insert(all.end(), later.begin(), later.end());
  return all;
}

at::Tensor fail(at::Tensor x, const std::string& how) {
  static std::vector<double> table(1000, 0.5);
  at::Tensor scratch = x.clone(), before = remembered;
  float* more;
  cudaMalloc(&more, 1 << 20);
  if (how == "remember") remembered = x, AT_ERROR("remembered");
  if (how == "check") AT_CHECK(x.dim() == 7, "x has sizes ", x.sizes(), " and type ", x.scalar_type());
  if (how == "throw") throw std::invalid_argument("no " + how + " " + std::to_string(3));
  if (how == "exit") printf("giving up on %d\n", 5), exit(2);
  if (how == "assert") assert(x.dim() == 7);
  if (how == "dtype") x.data<int>();
  if (how == "axis") x.size(4);
  if (how == "torch") x.view({7, 7});
  if (how == "stray") x.data<float>()[x.numel()] = 1;
  if (how == "copy") cudaMemcpy(x.data_ptr(), more, 1000, cudaMemcpyDeviceToDevice);
  try {
    cudaFree(more);
  } catch (const std::exception& error) {
    std::cerr << error.what();
    throw;
  }
  return before.defined() ? before * table[999] : before;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("scale", &scale, "y = x * factor");
  m.def("indices_above", &indices_above);
  m.def("which_path", &which_path);
  m.def("doubled_if_cuda", &doubled_if_cuda);
  m.def("registered", &registered);
  m.def("fail", &fail);
  m.def("overrun", &overrun);
  m.def("racy_reverse", &racy_reverse);
}
