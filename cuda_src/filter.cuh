// How a position becomes pixels and weights. rtkernels/ops/sampling/footprint.py is the CPU side.
#include "common.cuh"

// skirt is RoIAlign's rule: clamp within one pixel of the map, zero beyond.
enum class Border { zeros, clamp, wrap, skirt };

constexpr int TAPS = FILTER_TAPS;  // per axis; 1 is the discrete read
constexpr int RADIUS = TAPS / 2;

#ifdef FILTER_PROFILE
DEVICE void profile(int step, real distance, real& weight, real& slope) { FILTER_PROFILE }
#endif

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

  // Pixel i of the axis gets the index first + i * stride.
  template <Border BORDER> DEVICE void place(real position, int size, int first, int stride) {
    const real extent = size;
    const bool counts = size > 0 && (BORDER == Border::skirt ? position >= -1 && position <= extent
                                                            : fabs(position) < infinity());
    if (TAPS == 1) {
      index[0] = counts ? first + int(fmin(fmax(position, real(0)), extent - 1)) * stride : -1;
      weight[0] = 1;
      return;
    }
    if (BORDER == Border::wrap) position -= floor(position / extent) * extent;
    const real unclamped = position;
    // Far enough out to miss the map or reach only its edge. fmax also turns NaN into a number.
    position = fmin(fmax(position, real(-RADIUS - 1)), extent + RADIUS);
    const real whole = floor(position);
    // A clamped map keeps the fraction however far out, since a filter's weights need not add up to a constant.
    const real fraction = BORDER == Border::clamp ? fmax(unclamped - floor(unclamped), real(0)) : position - whole;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const int step = tap + 1 - RADIUS;
      int pixel = int(whole) + step;
      const bool inside = BORDER == Border::zeros ? unsigned(pixel) < unsigned(size) : counts;
      if (BORDER == Border::wrap && counts) pixel = (pixel % size + size) % size;
      if (BORDER != Border::zeros) pixel = min(max(pixel, 0), size - 1);
      index[tap] = inside ? first + pixel * stride : -1;
#ifdef FILTER_PROFILE
      profile(step, step > 0 ? step - fraction : fraction - step, weight[tap], slopes[tap]);
      if (step > 0) slopes[tap] = -slopes[tap];
#else
      weight[tap] = step ? fraction : 1 - fraction;
#endif
    }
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
