// The gradient of aligned IoU of quadrilaterals. One thread takes one pair.
#include "polygon.cuh"

// The ratio changes by (by_shared * d intersection + by_area * d own area) / whole.
template <class T>
DEVICE void store_gradient(const T* rows, long long pair, const Quadrilateral& own, const Quadrilateral& other,
                           const Overlap& found, double by_shared, double by_area, double incoming, T* gradient) {
  Point given[4], slopes[4] = {};
  add_corner_gradients(own, by_area, other, by_shared, slopes);
  read_points<4>(rows, pair, given);
  Tangles(given).untangle(slopes);
#pragma unroll
  for (int i = 0; i < 8; ++i)
    gradient[pair * 8 + i] = convert<T>(found.ratio > 0 ? (i % 2 ? slopes[i / 2].y : slopes[i / 2].x) / found.whole * incoming : 0);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    polygon_iou_backward(const FIRST_T* first, const SECOND_T* second, long long count, bool over_first,
                         const FIRST_T* grad_output, FIRST_T* first_gradient, SECOND_T* second_gradient) {
  const long long pair = thread_in_grid();
  if (pair >= count) return;
  const Quadrilateral a = read_quadrilateral(first, pair), b = read_quadrilateral(second, pair);
  const Overlap found = overlap(a, b, over_first);
  const double incoming = widen(grad_output[pair]), by_shared = over_first ? 1 : 1 + found.ratio;
  store_gradient(first, pair, a, b, found, by_shared, -found.ratio, incoming, first_gradient);
  store_gradient(second, pair, b, a, found, by_shared, over_first ? 0 : -found.ratio, incoming, second_gradient);
}
