// out[i, k] = the sum over j of parts[i, j, k]. One thread makes one sum, in a fixed order.
#include "common.cuh"

extern "C" __global__ void sum_middle_axis(const REAL_T* parts, OUT_T* out, int middle, int inner, long long count) {
  const long long index = thread_in_grid();
  if (index >= count) return;
  parts += index / inner * middle * inner + index % inner;
  real sum = 0;
  for (int j = 0; j < middle; ++j) sum += parts[(long long)j * inner];
  out[index] = convert<OUT_T>(sum);
}
