// at::cuda::detail, with which kernels walk a tensor of any strides.
#pragma once
#include <rtkernels/torch/cuda.h>

#define CUDA_KERNEL_LOOP(i, count) CUDA_KERNEL_LOOP_TYPE(i, count, int)

namespace at::cuda::detail {
template <class T, class Index> struct TensorInfo {
  T* data = nullptr;
  Index sizes[25], strides[25];
  int dims = 0;
  bool isContiguous() const { return dims == 1 && strides[0] == 1; }
};

template <class T, class Index> TensorInfo<T, Index> getTensorInfo(const Tensor& tensor) {
  TensorInfo<T, Index> info;
  if (tensor.dim() > 25) rtkernels::raise("", "a TensorInfo holds at most 25 axes");
  info.data = tensor.data_ptr<T>(), info.dims = tensor.dim();
  for (int axis = 0; axis < info.dims; ++axis)
    info.sizes[axis] = tensor.size(axis), info.strides[axis] = tensor.stride(axis);
  return info;
}

// Where an element lies, from its place in the order of a contiguous tensor. A RANK of -1 means any.
template <class T, class Index, int RANK> struct IndexToOffset {
  static Index get(Index place, const TensorInfo<T, Index>& info) {
    Index offset = 0;
    for (int axis = (RANK < 0 ? info.dims : RANK) - 1; axis > 0; place /= info.sizes[axis--])
      offset += place % info.sizes[axis] * info.strides[axis];
    return offset + place * info.strides[0];
  }
};

inline bool canUse32BitIndexMath(const Tensor& tensor, int64_t most = INT_MAX) {
  int64_t last = 0;
  for (int axis = 0; axis < tensor.dim(); ++axis) last += (tensor.size(axis) - 1) * tensor.stride(axis);
  return tensor.numel() < most && last < most;
}

constexpr int CUDA_NUM_THREADS = 1024;
inline int GET_BLOCKS(int64_t count, int64_t threads = CUDA_NUM_THREADS) { return (count + threads - 1) / threads; }
}  // namespace at::cuda::detail

namespace at::native {
using cuda::detail::canUse32BitIndexMath;
}
