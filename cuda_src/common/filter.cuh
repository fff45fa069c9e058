// How a position becomes pixels and weights. rtkernels/ops/sampling/footprint.py is the CPU side.
#include "common.cuh"

// skirt is RoIAlign's rule: clamp within one pixel of the map, zero beyond.
enum class Border { zeros, clamp, wrap, skirt, reflect };

constexpr int TAPS = FILTER_TAPS;  // per axis; 1 is the discrete read
constexpr int RADIUS = TAPS / 2;

#ifdef FILTER_PROFILE
DEVICE void profile(int step, real distance, real& weight, real& slope, const real* parameters = nullptr,
                    real* by_parameter = nullptr) { FILTER_PROFILE }
#endif

// Divides the weights by their sum, and returns the factor. Weights that add up to zero become zero.
DEVICE real normalize_weights(real (&weight)[TAPS]) {
  real sum = 0;
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) sum += weight[tap];
  const real share = sum == 0 ? 0 : 1 / sum;
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) weight[tap] *= share;
  return share;
}

// Turns a derivative of the weights as they were into that of the normalised ones.
DEVICE void normalize_derivative(real (&derivative)[TAPS], const real (&weight)[TAPS], real share) {
  real sum = 0;
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) sum += derivative[tap];
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) derivative[tap] = (derivative[tap] - weight[tap] * sum) * share;
}

// The pixels along one axis: pixel i gets the index first + i * stride, and one outside -1. For each, calls
// weigh(tap, step, fraction): it is `step` past the pixel below the position, which is `fraction` past that.
template <Border BORDER, class Weigh>
DEVICE void place_taps(int (&index)[TAPS], real position, int size, int first, int stride, Weigh weigh) {
  const real extent = size;
  const bool counts = size > 0 && (BORDER == Border::skirt ? position >= -1 && position <= extent
                                                          : fabs(position) < infinity());
  if (TAPS == 1 && BORDER == Border::clamp) {
    index[0] = counts ? first + int(fmin(fmax(position, real(0)), extent - 1)) * stride : -1;
    weigh(0, 0, real(0));
    return;
  }
  constexpr bool REPEATS = BORDER == Border::wrap || BORDER == Border::reflect;
  const int period = BORDER == Border::reflect ? 2 * size : size;
  const real span = period;
  if (REPEATS) position -= floor(position / span) * span;
  const real unclamped = position;
  // Far enough out to miss the map or reach only its edge. fmax also turns NaN into a number.
  position = fmin(fmax(position, real(-RADIUS - 1)), span + RADIUS);
  const real whole = floor(position);
  // A clamped map keeps the fraction however far out, since a filter's weights need not add up to a constant.
  const real fraction = BORDER == Border::clamp ? fmax(unclamped - floor(unclamped), real(0)) : position - whole;
#pragma unroll
  for (int tap = 0; tap < TAPS; ++tap) {
    const int step = tap - (TAPS - 1) / 2;
    int pixel = int(whole) + step;
    const bool inside = BORDER == Border::zeros ? unsigned(pixel) < unsigned(size) : counts;
    if (REPEATS && counts) pixel = (pixel % period + period) % period;
    if (BORDER == Border::reflect) pixel = min(pixel, period - 1 - pixel);
    if (BORDER != Border::zeros) pixel = min(max(pixel, 0), size - 1);
    index[tap] = inside ? first + pixel * stride : -1;
    weigh(tap, step, fraction);
  }
}

// The pixels and weights along one axis.
struct Axis {
  int index[TAPS];  // -1 outside
  real weight[TAPS];
#ifdef FILTER_PROFILE
  real slopes[TAPS];
  DEVICE real slope(int tap) const { return slopes[tap]; }  // of the weight, by the position
#else
  DEVICE real slope(int tap) const { return TAPS == 1 ? 0 : tap ? 1 : -1; }
#endif

  template <Border BORDER> DEVICE void place(real position, int size, int first, int stride) {
    place_taps<BORDER>(index, position, size, first, stride, [&](int tap, int step, real fraction) {
#ifdef FILTER_PROFILE
      profile(step, step > 0 ? step - fraction : fraction - step, weight[tap], slopes[tap]);
      if (step > 0) slopes[tap] = -slopes[tap];
#else
      weight[tap] = TAPS == 1 ? 1 : step ? fraction : 1 - fraction;
#endif
    });
#ifdef FILTER_NORMALIZED
    normalize_derivative(slopes, weight, normalize_weights(weight));
#endif
  }
};

struct Tap {
  unsigned pixel;
  real weight, slope_x, slope_y;
};

struct alignas(16) Footprint {
  Axis columns, rows;

  // Of the position (x, y), in pixels, on a map whose first pixel has the number `start`.
  static DEVICE Footprint at(real x, real y, int width, int height, int start = 0) {
    Footprint footprint;
    footprint.columns.place<BORDER_X>(x, width, 0, 1);
    footprint.rows.place<BORDER_Y>(y, height, start, width);
    return footprint;
  }

  DEVICE Footprint times(real factor) const {
    Footprint scaled = *this;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) scaled.rows.weight[tap] *= factor;
    return scaled;
  }

  // Calls visit(tap, inside) for each pixel. One that is not inside must not be touched. The visitor
  // predicates its load instead of branching, so that all of a sample's loads are in flight at once.
  template <class Visit> DEVICE void for_each_tap(Visit visit) const {
#pragma unroll
    for (int j = 0; j < TAPS; ++j) {
#pragma unroll
      for (int i = 0; i < TAPS; ++i) {
        const Tap tap = {unsigned(rows.index[j]) + columns.index[i], rows.weight[j] * columns.weight[i],
                         rows.weight[j] * columns.slope(i), rows.slope(j) * columns.weight[i]};
        visit(tap, (rows.index[j] | columns.index[i]) >= 0);
      }
    }
  }
};
