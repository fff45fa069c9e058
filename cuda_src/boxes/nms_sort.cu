// NMS, step 1: the boxes in order of score, ready for clipping. One thread takes one box and counts those that
// beat it. That is quadratic, as NMS is, but takes one launch and no scratch, and is stable.
#include "box_tile.cuh"

// Integers in the order of the numbers, with NaN on top and both zeros equal.
DEVICE long long key(long long x) { return x; }
DEVICE long long key(double x) {
  constexpr long long LARGEST = 0x7fffffffffffffff;
  const long long size = __double_as_longlong(x) & LARGEST;
  return x != x ? LARGEST : x < 0 ? -size : size;
}

extern "C" __global__ void __launch_bounds__(THREADS)
    nms_sort(const BOX_T* dets, const SCORE_T* scores, const LABEL_T* given_labels, long long count, bool clockwise,
             bool unbounded, double* boxes, float* bounds, long long* labels, long long* order) {
  __shared__ long long keys[THREADS];
  const auto score_key = [&](long long index) { return index < count ? key(exactly(widen(scores[index]))) : 0; };
  const long long index = thread_in_grid(), own = score_key(index);
  int rank = 0;
  for (long long first = 0; first < count; first += THREADS) {
    keys[threadIdx.x] = score_key(first + threadIdx.x);
    __syncthreads();
    const int others = min(count - first, (long long)THREADS), earlier = min(index - first, (long long)THREADS);
    for (int other = 0; other < others; ++other) rank += other < earlier ? keys[other] >= own : keys[other] > own;
    __syncthreads();
  }
  if (index >= count) return;
#ifdef CORNERS
  const Shape box = reinterpret_cast<Shape*>(boxes)[rank] = read_polygon<CORNERS>(dets, index);
#else
  const Box box = read_box(dets, index, clockwise);
  reinterpret_cast<Box*>(boxes)[rank] = box;
#endif
  reinterpret_cast<Bounds*>(bounds)[rank] = unbounded ? Bounds{-infinity(), -infinity(), infinity(), infinity()} : bounds_of(box);
  labels[rank] = given_labels ? key(given_labels[index]) : 0;
  order[rank] = index;
}
