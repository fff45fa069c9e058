// The IoU of each quadrilateral with its partner. One thread takes one pair.
#include "polygon.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    polygon_iou_aligned(const FIRST_T* first, const SECOND_T* second, long long count, bool over_first, FIRST_T* ious) {
  const long long pair = thread_in_grid();
  if (pair >= count) return;
  ious[pair] = convert<FIRST_T>(overlap(read_quadrilateral(first, pair), read_quadrilateral(second, pair), over_first).ratio);
}
