// NMS, step 1, for many boxes: merges every FAN runs into one. One thread moves one score. See nms_order.cuh.
#include "nms_order.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    nms_merge(const long long* keys, const long long* indices, long long count, long long run,
              long long* merged_keys, long long* merged_indices) {
  const long long place = thread_in_grid();
  if (place >= count) return;
  const long long merged = merged_place(keys, count, run, place);
  merged_keys[merged] = keys[place], merged_indices[merged] = indices[place];
}
