// Convex hulls of small point sets. rtkernels/ops/polygons/cpu_hulls.py follows the same steps.
#include "polygon.cuh"

constexpr int SET = 9;  // points in a set

// Positive if the step leads later in the order of y, then x.
DEVICE double rise(Point step) { return step.y == 0 ? step.x : step.y; }

// As many corners as there are points: from the earliest, with positive area, then that one repeated.
// It is gift wrapping, up one side and down the other. Each step must advance, so that rounding among points in
// line can never turn it round.
template <int N> DEVICE Polygon<N> hull_of(const Point* points, bool sound) {
  Point here = points[0], last = points[0];
#pragma unroll
  for (int i = 1; i < N; ++i) {
    if (rise(points[i] - here) < 0) here = points[i];
    if (rise(points[i] - last) > 0) last = points[i];
  }
  Polygon<N> hull = {};
  double heading = 1;
#pragma unroll 1
  for (int place = 0; place < N; ++place) {
    // Shifting them in needs no index that is known only at run time, so they stay in registers.
#pragma unroll
    for (int i = 1; i < N; ++i) hull.at[i - 1] = hull.at[i];
    Point best = hull.at[N - 1] = here;
    if (rise(last - here) == 0) heading = -1;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const Point step = points[i] - here;
      const double turn = cross(step, best - here);
      if (rise(step) * heading > 0 && (turn > 0 || (turn == 0 && rise(points[i] - best) * heading > 0))) best = points[i];
    }
    here = best;
  }
  hull.measure(sound);
  return hull;
}

// A row of N points as what it stands for: a point, a quadrilateral, or a set's hull.
template <int N, class T> DEVICE Polygon<N> read_polygon(const T* rows, long long index) {
  if constexpr (N == 4) {
    return read_quadrilateral(rows, index);
  } else {
    Point points[N];
    const bool sound = read_points<N>(rows, index, points);
    if constexpr (N == 1) return {{points[0]}, double(sound)};  // what has no area is passed over
    else return hull_of<N>(points, sound);
  }
}
