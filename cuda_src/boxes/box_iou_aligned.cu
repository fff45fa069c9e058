// The IoU of each box with its partner. One thread takes one pair.
#include "box.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    box_iou_aligned(const FIRST_T* first, const SECOND_T* second, long long count, bool over_first, bool clockwise,
                    FIRST_T* ious) {
  const long long pair = thread_in_grid();
  if (pair >= count) return;
  ious[pair] = convert<FIRST_T>(overlap(read_box(first, pair, clockwise), read_box(second, pair, clockwise), over_first).ratio);
}
