// The generalised IoU of each set's hull with its quadrilateral, after its gradient by the set's 18 numbers.
// One thread takes one pair.
#include "polygon_hull.cuh"

// Hands each corner's slope to the first point that lies there.
template <int N>
DEVICE void add_to_points(const Polygon<N>& hull, const Point (&slopes)[N], const Point* points, Point* gradient) {
#pragma unroll
  for (int corner = 0; corner < N; ++corner) {
    int owner = 0;
    while (owner < SET && rise(hull.at[corner] - points[owner]) != 0) ++owner;
    if (owner < SET) gradient[owner].x += slopes[corner].x, gradient[owner].y += slopes[corner].y;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    polygon_set_giou(const FIRST_T* sets, const SECOND_T* targets, long long count, FIRST_T* results) {
  const long long pair = thread_in_grid();
  if (pair >= count) return;
  Point points[SET + 4], gradient[SET] = {};
  const bool sound = read_points<SET>(sets, pair, points) & read_points<4>(targets, pair, points + SET);
  const Quadrilateral target = read_quadrilateral(targets, pair);
  const Polygon<SET> hull = hull_of<SET>(points, sound);
  const double shared = intersection(hull, target), both = hull.area() + (target.area() - shared);

  const Polygon<SET + 4> cover = hull_of<SET + 4>(points, sound);
  const double per_union = both > 0 ? 1 / both : 0, per_cover = cover.area() > 0 ? 1 / cover.area() : 0;
  const double iou = shared * per_union, filled = both * per_cover, by_union = per_cover - iou * per_union;
  Point cover_slopes[SET + 4] = {}, hull_slopes[SET] = {};
  add_corner_gradients(cover, -filled * per_cover, target, 0, cover_slopes);
  add_to_points(cover, cover_slopes, points, gradient);
  add_corner_gradients(hull, by_union, target, shared > 0 ? per_union - by_union : 0, hull_slopes);
  add_to_points(hull, hull_slopes, points, gradient);

  results += pair * (2 * SET + 1);
  const auto store = [&](int column, double x) { results[column] = convert<FIRST_T>(sound ? x : not_a_number()); };
  for (int i = 0; i < SET; ++i) store(2 * i, gradient[i].x), store(2 * i + 1, gradient[i].y);
  store(2 * SET, iou + filled - 1);
}
