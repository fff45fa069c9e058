// The gradient of aligned IoU. One thread takes one pair. When a box moves, the intersection changes by the
// area swept by the parts of its edges that lie inside the other box.
#include "box.cuh"

// The part of an edge that lies inside the frame, in distances from the edge's middle.
struct Part {
  double low, high, weight;

  DEVICE Part(const Box& frame, Point middle, Point direction, double half) : low(-half), high(half), weight(1) {
    clip(middle.x, direction.x, frame.half_width);
    clip(middle.y, direction.y, frame.half_height);
  }
  DEVICE void clip(double at, double step, double limit) {
    if (step == 0) {  // an edge on the frame's own counts half: the mean of the two one-sided derivatives
      weight *= fabs(at) < limit ? 1 : fabs(at) == limit ? 0.5 : 0;
      return;
    }
    const double one = (-limit - at) / step, other = (limit - at) / step;
    low = fmax(fmin(one, other), low), high = fmin(fmax(one, other), high);
  }
  DEVICE double length() const { return high > low ? (high - low) * weight : 0; }
  DEVICE double moment() const { return high > low ? times(length(), high + low) * 0.5 : 0; }
};

// The ratio changes by (by_shared * d intersection - by_area * d area of the box) / whole.
template <class T>
DEVICE void store_gradient(T* gradient, const Box& frame, const Box& box, const Overlap& found, double by_shared,
                           double by_area, bool clockwise, double incoming) {
  const Box seen = seen_from(frame, box);
  const Point u = {seen.cos, seen.sin}, v = {-seen.sin, seen.cos};
  const auto edge = [&](Point normal, double distance, Point direction, double half) {
    return Part(frame, {seen.x + times(distance, normal.x), seen.y + times(distance, normal.y)}, direction, half);
  };
  const double width = box.half_width, height = box.half_height;
  const Part right = edge(u, width, v, height), left = edge(u, -width, v, height);
  const Part bottom = edge(v, height, u, width), top = edge(v, -height, u, width);
  const double along = right.length() - left.length(), across = bottom.length() - top.length();
  const double turning = (left.moment() - right.moment()) + (bottom.moment() - top.moment());
  const double slopes[5] = {
      by_shared * (along * box.cos - across * box.sin),
      by_shared * (along * box.sin + across * box.cos),
      by_shared * (right.length() + left.length()) * 0.5 - by_area * 2 * height,
      by_shared * (bottom.length() + top.length()) * 0.5 - by_area * 2 * width,
      by_shared * (clockwise ? turning : -turning),
  };
#pragma unroll
  for (int column = 0; column < 5; ++column)
    gradient[column] = convert<T>(found.ratio > 0 ? slopes[column] / found.whole * incoming : 0);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    box_iou_backward(const FIRST_T* first, const SECOND_T* second, long long count, bool over_first, bool clockwise,
                     const FIRST_T* grad_output, FIRST_T* first_gradient, SECOND_T* second_gradient) {
  const long long pair = thread_in_grid();
  if (pair >= count) return;
  const Box a = read_box(first, pair, clockwise), b = read_box(second, pair, clockwise);
  const Overlap found = overlap(a, b, over_first);
  const double incoming = widen(grad_output[pair]), by_shared = over_first ? 1 : 1 + found.ratio;
  store_gradient(first_gradient + pair * 5, b, a, found, by_shared, found.ratio, clockwise, incoming);
  store_gradient(second_gradient + pair * 5, a, b, found, by_shared, over_first ? 0 : found.ratio, clockwise, incoming);
}
