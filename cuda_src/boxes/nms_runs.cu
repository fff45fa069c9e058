// NMS, step 1: a block sorts one run of scores in shared memory, with a bitonic network. See nms_order.cuh.
// The network has `size` places, a power of two up to RUN, and a thread for every two.
#include "nms_order.cuh"

extern "C" __global__ void __launch_bounds__(RUN / 2)
    nms_runs(const SCORE_T* scores, long long count, long long* keys, long long* indices) {
  __shared__ long long held[RUN];
  __shared__ int origins[RUN];
  const int size = 2 * blockDim.x, thread = threadIdx.x;
  const long long first = (long long)blockIdx.x * size;
  for (int place = thread; place < size; place += blockDim.x) {
    held[place] = first + place < count ? key(exactly(widen(scores[first + place]))) : -LARGEST_KEY;
    origins[place] = place;
  }
  __syncthreads();
  for (int length = 2; length <= size; length *= 2) {
    for (int gap = length / 2; gap > 0; gap /= 2) {
      const int low = 2 * thread - (thread & (gap - 1)), high = low + gap;
      const long long low_key = held[low], high_key = held[high];
      const int low_origin = origins[low], high_origin = origins[high];
      const bool falls = low_key > high_key || (low_key == high_key && low_origin < high_origin);
      if (falls == bool(low & length)) {
        held[low] = high_key, held[high] = low_key;
        origins[low] = high_origin, origins[high] = low_origin;
      }
      __syncthreads();
    }
  }
  for (int place = thread; place < size && first + place < count; place += blockDim.x)
    keys[first + place] = held[place], indices[first + place] = first + origins[place];
}
