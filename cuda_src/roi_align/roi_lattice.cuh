// A box's samples as a lattice. rtkernels/ops/roi_align/cpu_lattice.py is the CPU side.
// All bins' samples together form one regular lattice. Only the window of it that can touch the map is
// kept, found in double by one thread, so a huge box costs no more than the map and stays precise.
#include "common.cuh"

struct Pooling {
  long long images;
  int height, width, sampling_ratio;
  bool aligned, clockwise;
  double finest_scale;
};

DEVICE double clamp(double x, double low, double high) { return fmin(fmax(x, low), high); }

// The window along the box's width or height. Bin b has samples [shift + b * per_bin, + per_bin).
struct Side {
  long long shift;
  int count, per_bin;
  real step_x, step_y;
  double first;       // the window's first sample, in steps from the centre
  double step;
  double samples;     // in a whole bin, at least 1
  double per_sample;  // 1 / the samples across the whole box
  double size;
  double by_size;     // the derivative of `size` by the RoI's

  // (dx, dy) is the side's direction; the map lies within `radius` of `middle` along it.
  DEVICE void lay_out(real side, double scale, int bins, const Pooling& pooling, double dx, double dy, double middle,
                      double radius) {
    // Rounded to `real` first, so that a size that divides evenly there gets no extra sample.
    const double scaled = side * real(scale);
    const bool grows = pooling.aligned || !(scaled < 1);
    size = grows ? scaled : 1, by_size = grows ? scale : 0;
    const double grid = pooling.sampling_ratio > 0 ? pooling.sampling_ratio : fmax(ceil(size / bins), 0.0);
    const double total = fmax(bins * grid, 1.0), last = (total - 1) / 2;
    step = size / total, per_sample = 1 / total, samples = fmax(grid, 1.0), first = -last;
    double window = total;
    if (REACH >= 0) {
      const double phase = floor(total / 2) * 2 == total ? 0.5 : 0;
      if (step < 0) middle = -middle;
      // For a step of 0 the quotients are infinite or NaN, and the clamps keep every sample.
      first = clamp(ceil((middle - radius) / fabs(step) - phase) + phase, -last, last);
      const double end = fmin(floor((middle + radius) / fabs(step) - phase) + phase, last) + 1;
      window = clamp(end - first, 0, 4 * radius + 4 + bins * max(pooling.sampling_ratio, 1));
    }
    count = grid > 0 ? int(fmin(window, 0x1p30)) : 0;
    per_bin = int(fmin(grid, double(count)));
    const double odd = bins % 2 * 0.5;
    const double first_bin = floor(first / samples + odd);  // from the middle, where double is finest
    const double left_in_bin = clamp((first_bin + 1 - odd) * samples - (first - 0.5), 0, per_bin);
    shift = (long long)(left_in_bin - clamp(first_bin + bins / 2 + 1, 0, bins) * per_bin);
    step_x = step * dx, step_y = step * dy;
  }

  DEVICE int start(int bin) const { return int(min(max(shift + (long long)bin * per_bin, 0ll), (long long)count)); }
};

// A list's entry, without the indexing that would move the list to local memory.
template <class T> DEVICE T pick(const List<T, LEVELS>& list, int level) {
  T picked = list.at[0];
#pragma unroll
  for (int i = 1; i < LEVELS; ++i)
    if (i == level) picked = list.at[i];
  return picked;
}

struct Lattice {
  bool sound;  // else it has no samples
  int level, height, width;
  long long image;
  real x, y;    // of the window's first sample
  real weight;  // of one sample
  double cosine, sine, scale;
  Side across, down;

  DEVICE void lay_out(const ROI_T* roi, const List<int, LEVELS>& heights, const List<int, LEVELS>& widths,
                      const List<double, LEVELS>& scales, const Pooling& pooling) {
    const real index = widen(roi[0]), box_width = widen(roi[3]), box_height = widen(roi[4]);
    level = 0;
    if (LEVELS > 1) {
      const double ratio = sqrt(double(box_width) * box_height) / pooling.finest_scale + 1e-6;
      level = min(int(__double_as_longlong(fmax(ratio, 1.0)) >> 52) - 1023, LEVELS - 1);
    }
    height = pick(heights, level), width = pick(widths, level), scale = pick(scales, level);
    // sincos itself needs local memory for large angles.
    const double angle = widen(roi[5]);
    sincospi((pooling.clockwise ? -angle : angle) * 0.31830988618379067154, &sine, &cosine);
    const double half = pooling.aligned ? 0.5 : 0;
    const double cx = widen(roi[1]) * scale - half, cy = widen(roi[2]) * scale - half;
    const double to_x = (width - 1) * 0.5 - cx, to_y = (height - 1) * 0.5 - cy;
    const double half_x = (width + 1) * 0.5 + REACH, half_y = (height + 1) * 0.5 + REACH;
    across.lay_out(box_width, scale, pooling.width, pooling, cosine, -sine, to_x * cosine - to_y * sine,
                   half_x * fabs(cosine) + half_y * fabs(sine));
    down.lay_out(box_height, scale, pooling.height, pooling, sine, cosine, to_x * sine + to_y * cosine,
                 half_x * fabs(sine) + half_y * fabs(cosine));
    const double u = across.first * across.step, v = down.first * down.step;
    x = cx + (u * cosine + v * sine), y = cy + (v * cosine - u * sine);
    weight = 1 / across.samples / down.samples;

    sound = index > -1 && double(index) < pooling.images && isfinite(cx) && isfinite(cy) && isfinite(angle) &&
            isfinite(box_width) && isfinite(box_height) && isfinite(across.size) && isfinite(down.size);
    if (REACH < 0) sound = sound && max(across.count, down.count) <= MAX_UNBOUNDED_SAMPLES;
    image = sound ? (long long)index : 0;
    if (!sound) across.count = down.count = 0;
  }
};
