// The overlap of two rotated boxes, in double. rtkernels/ops/boxes/cpu_geometry.py explains the method and
// does the same operations in the same order, so that NMS keeps the same boxes on every device.
#include "common.cuh"

// Unlike `*`, this is never fused with a sum, which would round differently from the CPU.
DEVICE double times(double a, double b) { return __dmul_rn(a, b); }
DEVICE double within(double x, double limit) { return fmin(fmax(x, -limit), limit); }

// CuPy compiles with -ftz, under which a plain conversion would flush subnormal floats.
DEVICE double exactly(double x) { return x; }
DEVICE double exactly(float x) {
  const int bits = __float_as_int(x);
  return bits & 0x7f800000 ? double(x) : (bits & 0x7fffff) * (bits < 0 ? -0x1p-149 : 0x1p-149);
}

struct Point { double x, y; };

// Its width runs along (cos, sin). A box that overlaps nothing has both sizes 0.
struct Box {
  double x, y, half_width, half_height, cos, sin;

  DEVICE double area() const { return times(4 * half_width, half_height); }
  // Half its extent along x and y, were it turned so.
  DEVICE Point reach(double turned_cos, double turned_sin) const {
    const double along = fabs(turned_cos), across = fabs(turned_sin);
    return {times(half_width, along) + times(half_height, across), times(half_width, across) + times(half_height, along)};
  }
};

// Taylor's series of cos(x) from POWER 0, and of sin(x) / x from POWER 1, in x squared.
template <int POWER, long long FACTORIAL = 1> DEVICE double series(double square) {
  if constexpr (POWER >= 16) return 1.0 / FACTORIAL;
  else return 1.0 / FACTORIAL - times(square, series<POWER + 2, FACTORIAL * (POWER + 1) * (POWER + 2)>(square));
}

DEVICE Point cos_sin(double angle) {
  if (fabs(angle) > OWN_ANGLES) {
    Point direction;
    sincos(angle, &direction.y, &direction.x);
    return direction;
  }
  const double quarters = floor(times(angle, 2 / 3.141592653589793) + 0.5), parts[] = {QUARTER_TURN};
  const double rest = angle - times(quarters, parts[0]) - times(quarters, parts[1]) - times(quarters, parts[2]);
  const double even = series<0>(times(rest, rest)), odd = times(rest, series<1>(times(rest, rest)));
  const int quadrant = int(quarters);
  const Point turned = quadrant & 1 ? Point{-odd, even} : Point{even, odd};
  return quadrant & 2 ? Point{-turned.x, -turned.y} : turned;
}

template <class T> DEVICE Box read_box(const T* boxes, long long index, bool clockwise) {
  const auto number = [&](int column) { return exactly(widen(boxes[index * 5 + column])); };
  const double x = number(0), y = number(1), width = number(2), height = number(3), angle = number(4);
  const double area = width * height;
  if (!(width > 0 && area > 0 && isfinite(area) && isfinite(x) && isfinite(y) && isfinite(angle))) return {0, 0, 0, 0, 1, 0};
  const Point direction = cos_sin(clockwise ? angle : -angle);
  return {x, y, width * 0.5, height * 0.5, direction.x, direction.y};
}

DEVICE Box seen_from(const Box& frame, const Box& box) {
  const double dx = box.x - frame.x, dy = box.y - frame.y;
  const double sin = times(box.sin, frame.cos) - times(box.cos, frame.sin);
  double cos = times(box.cos, frame.cos) + times(box.sin, frame.sin);
  if (sin == 0) cos = cos < 0 ? -1 : 1;  // so that a box matches itself exactly
  return {times(dx, frame.cos) + times(dy, frame.sin), times(dy, frame.cos) - times(dx, frame.sin), box.half_width,
          box.half_height, cos, sin};
}

// Whether the range of the four sums u + v overlaps (-limit, limit).
DEVICE bool straddles(const double (&u)[2], const double (&v)[2], double limit) {
  return fmin(u[0], u[1]) + fmin(v[0], v[1]) < limit && fmax(u[0], u[1]) + fmax(v[0], v[1]) > -limit;
}

// Twice the integral of clamped x dy, between two clamped heights, on the line through (x, y).
DEVICE double edge_integral(const Box& frame, double x, double y, double slope, double start, double end) {
  const double first = x + times(start - y, slope), last = x + times(end - y, slope);
  const double first_inside = within(first, frame.half_width), last_inside = within(last, frame.half_width);
  const double share_inside = (last_inside - first_inside) / (last - first);
  const double excess = (first - first_inside) + (last - last_inside);
  return times(end - start, first_inside + last_inside + (share_inside > 0 ? times(share_inside, excess) : 0));
}

// Each edge of the box is given by its distance from the frame's centre, and by its point nearest to that centre.
DEVICE double intersection(const Box& frame, const Box& box) {
  const Box back = seen_from(box, frame);
  const double cos = back.cos, sin = -back.sin, limit = frame.half_height;
  const double right = box.half_width - back.x, left = -box.half_width - back.x;
  const double bottom = box.half_height - back.y, top = -box.half_height - back.y;
  const double ux[] = {times(right, cos), times(left, cos)}, uy[] = {times(right, sin), times(left, sin)};
  const double vx[] = {times(bottom, -sin), times(top, -sin)}, vy[] = {times(bottom, cos), times(top, cos)};
  const Point reach = frame.reach(cos, sin);
  if (!(left < reach.x && right > -reach.x && top < reach.y && bottom > -reach.y &&
        straddles(ux, vx, frame.half_width) && straddles(uy, vy, frame.half_height)))
    return 0;  // a side of one box separates them

  const double a = within(uy[0] + vy[1], limit), b = within(uy[0] + vy[0], limit);
  const double c = within(uy[1] + vy[0], limit), d = within(uy[1] + vy[1], limit);
  const double u_slope = cos / sin, v_slope = -sin / cos;
  const double twice =
      (edge_integral(frame, ux[0], uy[0], v_slope, a, b) + edge_integral(frame, ux[1], uy[1], v_slope, c, d)) +
      (edge_integral(frame, vx[0], vy[0], u_slope, b, c) + edge_integral(frame, vx[1], vy[1], u_slope, d, a));
  return fmin(fmax(twice * 0.5, 0.0), fmin(frame.area(), box.area()));
}

struct Overlap { double ratio, whole; };

// The IoU, or the IoF if `over_first`, and its denominator.
DEVICE Overlap overlap(const Box& first, const Box& second, bool over_first = false) {
  const double shared = intersection(first, second);
  const double whole = over_first ? first.area() : first.area() + (second.area() - shared);
  return {shared > 0 ? shared / whole : 0, whole};
}
