// The overlap of two polygons, in double. rtkernels/ops/polygons/cpu_geometry.py explains the method and does the
// same operations in the same order, so that NMS keeps the same quadrilaterals on every device.
#include "box.cuh"

DEVICE Point operator-(Point a, Point b) { return {a.x - b.x, a.y - b.y}; }
DEVICE double cross(Point a, Point b) { return times(a.x, b.y) - times(a.y, b.x); }
DEVICE double dot(Point a, Point b) { return times(a.x, b.x) + times(a.y, b.y); }
DEVICE double sign(double x) { return x > 0 ? 1 : x < 0 ? -1 : 0; }

struct Extent { double left, top, right, bottom; };

// Corners may repeat. One that overlaps nothing has no area.
template <int N> struct Polygon {
  Point at[N];
  double signed_area;

  DEVICE double area() const { return fabs(signed_area); }
  DEVICE double winding() const { return sign(signed_area); }
  DEVICE Point after(int corner) const { return at[(corner + 1) % N]; }
  DEVICE Extent extent() const {
    Extent found = {at[0].x, at[0].y, at[0].x, at[0].y};
#pragma unroll
    for (int i = 1; i < N; ++i)
      found = {fmin(found.left, at[i].x), fmin(found.top, at[i].y), fmax(found.right, at[i].x), fmax(found.bottom, at[i].y)};
    return found;
  }
  DEVICE void measure(bool sound) {
    double twice = 0;
#pragma unroll
    for (int i = 2; i < N; ++i) twice += cross(at[i - 1] - at[0], at[i] - at[0]);
    signed_area = sound && isfinite(twice) ? times(twice, 0.5) : 0;
  }
};
using Quadrilateral = Polygon<4>;

// Whether all are finite.
template <int N, class T> DEVICE bool read_points(const T* rows, long long index, Point* points) {
  bool sound = true;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    points[i] = {exactly(widen(rows[(index * N + i) * 2])), exactly(widen(rows[(index * N + i) * 2 + 1]))};
    sound = sound && isfinite(points[i].x) && isfinite(points[i].y);
  }
  return sound;
}

// Which opposite sides of a quadrilateral cross.
struct Tangles {
  bool first_and_third, second_and_fourth;

  DEVICE explicit Tangles(const Point (&at)[4]) {
    const auto turn = [&](int i) { return sign(cross(at[i] - at[(i + 3) % 4], at[(i + 1) % 4] - at[i])); };
    const double a = turn(0), b = turn(1), c = turn(2), d = turn(3);
    first_and_third = times(a, b) < 0 && times(c, d) < 0, second_and_fourth = times(b, c) < 0 && times(d, a) < 0;
  }
  // Swaps the two corners that make sides cross. Doing it again undoes it.
  DEVICE void untangle(Point (&at)[4]) const {
    const Point b = at[1], c = at[2], d = at[3];
    if (first_and_third) at[1] = c, at[2] = b;
    if (second_and_fourth) at[2] = d, at[3] = c;
  }
};

template <class T> DEVICE Quadrilateral read_quadrilateral(const T* rows, long long index) {
  Quadrilateral found;
  const bool sound = read_points<4>(rows, index, found.at);
  Tangles(found.at).untangle(found.at);
  found.measure(sound);
  return found;
}

struct Edge {
  Point start;
  double left, right, slope, heading;
};

DEVICE Edge make_edge(Point start, Point end) {
  const Point step = end - start;
  const double slope = step.y / step.x;
  return {start, fmin(start.x, end.x), fmax(start.x, end.x), isfinite(slope) ? slope : 0, sign(step.x)};
}

// Twice the area between two edges, negative if they head the same way.
DEVICE double between(const Edge& one, const Edge& other) {
  const double left = fmax(one.left, other.left), right = fmin(one.right, other.right);
  if (!(right > left)) return 0;
  const auto gap = [&](double x) {
    return (one.start.y - other.start.y) + (times(x - one.start.x, one.slope) - times(x - other.start.x, other.slope));
  };
  const double first = gap(left), last = gap(right), gaps = fabs(first) + fabs(last);
  const double spared = times(first, last) < 0 ? times(fabs(first), fabs(last) / gaps) : 0;  // where they cross
  return times(times(left - right, gaps - (spared + spared)), times(one.heading, other.heading));
}

template <int N> DEVICE double intersection(const Polygon<N>& first, const Quadrilateral& second) {
  const Extent one = first.extent(), two = second.extent();
  const double width = fmin(one.right, two.right) - fmax(one.left, two.left);
  if (!(width > 0 && fmin(one.bottom, two.bottom) > fmax(one.top, two.top))) return 0;
  Edge others[4];
#pragma unroll
  for (int j = 0; j < 4; ++j) others[j] = make_edge(second.at[j], second.after(j));
  double total = 0;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Edge edge = make_edge(first.at[i], first.after(i));
#pragma unroll
    for (int j = 0; j < 4; ++j) total += between(edge, others[j]);
  }
  const double shared = times(times(total, 0.25), times(first.winding(), second.winding()));
  // What is within rounding of nothing, or of everything, is exactly that.
  const double noise = times(times(width, (one.bottom - one.top) + (two.bottom - two.top)), ROUNDING);
  const double most = fmin(first.area(), second.area());
  return !(shared > noise) ? 0 : shared < most - noise ? shared : most;
}

// The IoU, or the IoF if `over_first`, and its denominator.
template <int N> DEVICE Overlap overlap(const Polygon<N>& first, const Quadrilateral& second, bool over_first = false) {
  const double shared = intersection(first, second);
  const double whole = over_first ? first.area() : first.area() + (second.area() - shared);
  return {shared > 0 ? shared / whole : 0, whole};
}

// Strictly: a point on the outline is not.
DEVICE bool is_inside(Point point, const Quadrilateral& polygon) {
  bool inside = false;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const Point a = polygon.at[i] - point, b = polygon.after(i) - point;
    const double side = cross(a, b);
    if (side == 0 && dot(a, b) <= 0) return false;
    inside ^= a.y > 0 ? b.y <= 0 && side < 0 : b.y > 0 && side > 0;
  }
  return inside;
}

// Adds to `slopes` the gradient, by each corner, of by_area * its area + by_shared * the area that it shares with
// `other`: what its edges sweep. An edge on the other's own counts half, the mean of the two one-sided derivatives.
template <int N>
DEVICE void add_corner_gradients(const Polygon<N>& polygon, double by_area, const Quadrilateral& other, double by_shared,
                                 Point (&slopes)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const Point step = polygon.after(i) - polygon.at[i];
    double share = 0, moment = 0;  // of the edge's part inside, about its start
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Point a = other.at[j] - polygon.at[i], b = other.after(j) - polygon.at[i];
      const double before = cross(step, a), after = cross(step, b), leaves = (sign(after) - sign(before)) * 0.5;
      if (by_shared == 0 || leaves == 0) continue;
      const double along = dot(step, a) + (dot(step, b) - dot(step, a)) * (before / (before - after));
      const double at = fmin(fmax(along / dot(step, step), 0.0), 1.0);
      share += leaves * at, moment += leaves * at * at * 0.5;
    }
    const double weight = by_shared * other.winding();
    const double at_start = polygon.winding() * (by_area * 0.5 + weight * (share - moment));
    const double at_end = polygon.winding() * (by_area * 0.5 + weight * moment);
    slopes[i].x += at_start * step.y, slopes[i].y -= at_start * step.x;
    slopes[(i + 1) % N].x += at_end * step.y, slopes[(i + 1) % N].y -= at_end * step.x;
  }
}
