// A strided, converting copy for hosts that have none. One thread moves one element.
#include "common.cuh"

extern "C" __global__ void strided_copy(TO_T* to, const FROM_T* from, List<long long, RANK> shape,
                                        List<long long, RANK> to_strides, List<long long, RANK> from_strides,
                                        long long count) {
  long long rest = thread_in_grid();
  if (rest >= count) return;
#pragma unroll
  for (int axis = RANK - 1; axis >= 0; --axis) {
    const long long index = rest % shape.at[axis];
    rest /= shape.at[axis];
    to += index * to_strides.at[axis];
    from += index * from_strides.at[axis];
  }
  *to = convert<TO_T>(*from);
}
