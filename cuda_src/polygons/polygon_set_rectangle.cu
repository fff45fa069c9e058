// The smallest rectangle round each set, one of whose sides lies along an edge of the hull. One thread takes one set.
#include "polygon_hull.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    polygon_set_rectangle(const FIRST_T* sets, long long count, FIRST_T* rectangles) {
  const long long index = thread_in_grid();
  if (index >= count) return;
  Point points[SET];
  const bool sound = read_points<SET>(sets, index, points);
  const Polygon<SET> hull = hull_of<SET>(points, sound);

  double least = infinity();
  Point direction = {1, 0};
  Extent best = {};
#pragma unroll
  for (int edge = 0; edge < SET; ++edge) {
    const Point step = hull.after(edge) - hull.at[edge];
    const double length = sqrt(dot(step, step)), x = fabs(step.x) / length, y = fabs(step.y) / length;
    if (!(length > 0)) continue;
    // Turned by quarters into [0, 90) degrees.
    const Point axis = step.y == 0 || sign(step.x) == sign(step.y) ? Point{x, y} : Point{y, x};
    Polygon<SET> turned;
#pragma unroll
    for (int i = 0; i < SET; ++i) turned.at[i] = {dot(axis, hull.at[i] - hull.at[0]), cross(axis, hull.at[i] - hull.at[0])};
    const Extent found = turned.extent();
    const double area = times(found.right - found.left, found.bottom - found.top);
    if (area < least * CLEARLY_LESS) least = area, direction = axis, best = found;
  }

  const auto store = [&](int column, double x) { rectangles[index * 8 + column] = convert<FIRST_T>(sound ? x : not_a_number()); };
#pragma unroll
  for (int corner = 0; corner < 4; ++corner) {
    const double u = corner % 3 ? best.left : best.right, v = corner < 2 ? best.top : best.bottom;
    store(2 * corner, hull.at[0].x + (times(u, direction.x) - times(v, direction.y)));
    store(2 * corner + 1, hull.at[0].y + (times(u, direction.y) + times(v, direction.x)));
  }
}
