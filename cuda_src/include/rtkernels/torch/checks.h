// TORCH_CHECK and its relatives, present and past.
#pragma once
#include <rtkernels/torch/tensor.h>

#include <exception>

namespace at {
RTKERNELS_ERROR(Error, std::runtime_error, "")

template <class... A> std::string str(const A&... parts) {
  std::ostringstream message;
  return (void)(message << ... << parts), message.str();
}

template <class... A> [[noreturn]] __noinline__ void fail_with(const char* kind, A... parts) {
  rtkernels::raise(kind, str(parts...).c_str());
}
template <class... A> [[noreturn]] void fail(const char* kind, const char* otherwise, const A&... parts) {
  if constexpr (sizeof...(A)) fail_with<rtkernels::Passed<A>...>(kind, parts...);
  else rtkernels::raise(kind, otherwise);
}
template <class... A> __noinline__ void warn(const A&... parts) { rtkernels::ask("warn", str(parts...)); }

using CheckedFrom = const char*;
struct TensorArg {
  Tensor tensor;
  const char* name;
  int pos;
  TensorArg(const Tensor& tensor, const char* name, int pos) : tensor(tensor), name(name), pos(pos) {}
  const Tensor* operator->() const { return &tensor; }
  const Tensor& operator*() const { return tensor; }
};
void checkAllSameGPU(CheckedFrom function, ArrayRef<TensorArg> tensors);
void checkAllSameType(CheckedFrom function, ArrayRef<TensorArg> tensors);
void checkAllContiguous(CheckedFrom function, ArrayRef<TensorArg> tensors);
void checkScalarType(CheckedFrom function, const TensorArg& tensor, ScalarType type);
void checkDim(CheckedFrom function, const TensorArg& tensor, int64_t rank);
void checkSize(CheckedFrom function, const TensorArg& tensor, IntArrayRef sizes);
inline void checkSameGPU(CheckedFrom f, const TensorArg& a, const TensorArg& b) { checkAllSameGPU(f, {a, b}); }
inline void checkSameType(CheckedFrom f, const TensorArg& a, const TensorArg& b) { checkAllSameType(f, {a, b}); }
inline void checkContiguous(CheckedFrom function, const TensorArg& tensor) { checkAllContiguous(function, tensor); }
}  // namespace at

// An `if` with no `else`, as in torch, since sources leave out the semicolon after it.
#define RTKERNELS_CHECK(kind, holds, ...) \
  if (!(holds)) { at::fail(kind, "Expected " #holds " to be true, but got false.", ##__VA_ARGS__); }
#define TORCH_CHECK(holds, ...) RTKERNELS_CHECK("", holds, ##__VA_ARGS__)
#define TORCH_CHECK_VALUE(holds, ...) RTKERNELS_CHECK("ValueError", holds, ##__VA_ARGS__)
#define TORCH_CHECK_TYPE(holds, ...) RTKERNELS_CHECK("TypeError", holds, ##__VA_ARGS__)
#define TORCH_CHECK_INDEX(holds, ...) RTKERNELS_CHECK("IndexError", holds, ##__VA_ARGS__)
#define TORCH_CHECK_NOT_IMPLEMENTED TORCH_CHECK
#define TORCH_INTERNAL_ASSERT TORCH_CHECK
#define TORCH_INTERNAL_ASSERT_DEBUG_ONLY(...)
#define TORCH_CHECK_EQ(a, b) TORCH_CHECK((a) == (b))
#define TORCH_CHECK_NE(a, b) TORCH_CHECK((a) != (b))
#define TORCH_CHECK_LT(a, b) TORCH_CHECK((a) < (b))
#define TORCH_CHECK_LE(a, b) TORCH_CHECK((a) <= (b))
#define TORCH_CHECK_GT(a, b) TORCH_CHECK((a) > (b))
#define TORCH_CHECK_GE(a, b) TORCH_CHECK((a) >= (b))
#define CHECK(holds) TORCH_CHECK(holds)
#define CHECK_EQ TORCH_CHECK_EQ
#define CHECK_NE TORCH_CHECK_NE
#define CHECK_LT TORCH_CHECK_LT
#define CHECK_LE TORCH_CHECK_LE
#define CHECK_GT TORCH_CHECK_GT
#define CHECK_GE TORCH_CHECK_GE
#define AT_CHECK TORCH_CHECK
#define AT_ASSERT(...) do { TORCH_CHECK(__VA_ARGS__) } while (false)
#define AT_ASSERTM AT_ASSERT
#define AT_ERROR(...) at::fail("", "", __VA_ARGS__)
#define AT_INDEX_ERROR(...) at::fail("IndexError", "", __VA_ARGS__)
#define C10_THROW_ERROR(kind, message) at::fail(#kind, "", message)
#define TORCH_WARN(...) at::warn(__VA_ARGS__);
#define TORCH_WARN_ONCE TORCH_WARN
#define AT_WARN TORCH_WARN
#define THArgCheck(holds, position, ...) do { if (!(holds)) THError(__VA_ARGS__); } while (false)
#define THAssert AT_ASSERT
template <class... A> [[noreturn]] void THError(const char* format, A... values) {
  rtkernels::raise("", rtkernels::formatted(format, {rtkernels::printable(values)...}).c_str());
}

#define C10_CUDA_CHECK(call) \
  do { if (cudaError_t(call) != cudaSuccess) AT_ERROR("CUDA error in " #call); } while (false)
#define AT_CUDA_CHECK C10_CUDA_CHECK
#define THCudaCheck C10_CUDA_CHECK
#define C10_CUDA_KERNEL_LAUNCH_CHECK() (void)0
#define CUDA_KERNEL_ASSERT(holds) if (!(holds)) { assert(false && #holds); }
