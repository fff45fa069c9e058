// How a position becomes pixels and weights. rtkernels/ops/sampling/footprint.py is the CPU side.
#include "common.cuh"

// skirt is RoIAlign's rule: clamp within one pixel of the map, zero beyond.
enum class Border { zeros, clamp, wrap, skirt };

constexpr int TAPS = FILTER_TAPS;  // per axis; 1 is the discrete read
constexpr int RADIUS = TAPS / 2;

#ifdef FILTER_PROFILE
DEVICE void profile(real distance, real& weight, real& slope) { FILTER_PROFILE }
#endif

template <Border BORDER> struct Axis {
  int index[TAPS];
  bool inside[TAPS];
  real weight[TAPS];
  real slope[TAPS];  // of the weight, by the position

  DEVICE Axis(real position, int size) {
    const real extent = size;
    const bool counts = size > 0 && (BORDER == Border::skirt ? position >= -1 && position <= extent
                                                            : fabs(position) < infinity());
    if (TAPS == 1) {
      index[0] = int(fmin(fmax(position, real(0)), extent - 1));
      inside[0] = counts, weight[0] = 1, slope[0] = 0;
      return;
    }
    if (BORDER == Border::wrap) position -= floor(position / extent) * extent;
    // Far enough out to miss the map or reach only its edge. fmax also turns NaN into a number.
    position = fmin(fmax(position, real(-RADIUS - 1)), extent + RADIUS);
    const real whole = floor(position), fraction = position - whole;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const int step = tap + 1 - RADIUS;
      int pixel = int(whole) + step;
      if (BORDER == Border::wrap && counts) pixel = (pixel % size + size) % size;
      inside[tap] = BORDER == Border::zeros ? unsigned(pixel) < unsigned(size) : counts;
      index[tap] = BORDER == Border::zeros ? pixel : min(max(pixel, 0), size - 1);
#ifdef FILTER_PROFILE
      profile(step > 0 ? step - fraction : fraction - step, weight[tap], slope[tap]);
      if (step > 0) slope[tap] = -slope[tap];
#else
      weight[tap] = step ? fraction : 1 - fraction;
      slope[tap] = step ? 1 : -1;
#endif
    }
  }
};

struct Tap {
  int pixel;  // row * width + column
  real weight, slope_x, slope_y;
};

// Calls visit(tap, inside) for each pixel around (x, y). A pixel that is not inside must not be touched.
// The visitor predicates its load instead of branching, so that all of a sample's loads are in flight at once.
template <class Visit> DEVICE void for_each_tap(real x, real y, int width, int height, Visit visit) {
  const Axis<BORDER_X> columns(x, width);
  const Axis<BORDER_Y> rows(y, height);
#pragma unroll
  for (int j = 0; j < TAPS; ++j) {
#pragma unroll
    for (int i = 0; i < TAPS; ++i) {
      const Tap tap = {int(unsigned(rows.index[j]) * width + columns.index[i]), rows.weight[j] * columns.weight[i],
                       rows.weight[j] * columns.slope[i], rows.slope[j] * columns.weight[i]};
      visit(tap, rows.inside[j] && columns.inside[i]);
    }
  }
}
