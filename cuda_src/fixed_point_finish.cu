// Turns fixed-point sums back into floats. A thread finishes PER_THREAD elements, a block's width apart.
#include "fixed_point.cuh"

extern "C" __global__ void fixed_point_finish(OUT_T* __restrict__ out, const int* __restrict__ scales,
                                              const long long* __restrict__ fixed, int headroom, long long count) {
#pragma unroll
  for (int turn = 0; turn < PER_THREAD; ++turn) {
    const unsigned long long index = ((unsigned long long)blockIdx.x * PER_THREAD + turn) * blockDim.x + threadIdx.x;
    const unsigned long long read = min(index, count - 1ull);  // no branch, so that the loads overlap
    const real sum = FixedSum::value_of(fixed + read * LIMBS, scales[read / CHANNELS], headroom);
    if (index < count) out[index] = convert<OUT_T>(sum);
  }
}
