// One thread scales one element.
#include "common.cuh"

extern "C" __global__ void scale(const VALUE_T* input, double factor, VALUE_T* out, long long count) {
  const long long index = thread_in_grid();
  if (index < count) out[index] = convert<VALUE_T>(convert<real>(input[index]) * factor);
}
