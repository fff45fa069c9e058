// A candidate for roi_forward.cu on NCHW maps, with the same sums and no transpose. A block takes one box,
// and a share of its channels if there are few boxes. It copies the box's upright window of the map to shared
// memory, as many channels as fit, with reads that run along x. A thread then sums one bin of four channels,
// neighbouring threads neighbouring bins. A box whose window is too large, or mostly unused, is read in place.
#include "roi.cuh"

static_assert(LANES == 1 && HELD == 4 && PLANAR_MAPS && PLANAR_BINS);
using Texel = Pack<FEATURE_T, HELD>;
constexpr int CAPACITY = WINDOW_BYTES / sizeof(Texel);

// The pixels along one axis that the lattice can touch.
struct Extent {
  int first, count;

  // Rounding keeps a position monotonic in its row and column, so the corners bound all samples exactly.
  DEVICE Extent(const Lattice& lattice, real origin, real step_across, real step_down, int size) {
    real low = infinity(), high = -infinity();
    bool finite = true;
#pragma unroll
    for (int corner = 0; corner < 4; ++corner) {
      const int i = corner % 2 * (lattice.across.count - 1), j = corner / 2 * (lattice.down.count - 1);
      const real position = fma(real(i), step_across, fma(real(j), step_down, origin));
      low = fmin(low, position), high = fmax(high, position), finite = finite && isfinite(position);
    }
    const auto on_map = [&](real pixel) { return int(fmax(fmin(pixel, real(size - 1)), real(0))); };
    first = on_map(floor(low) + (1 - RADIUS));
    count = finite && size > 0 && REACH >= 0 ? on_map(floor(high) + RADIUS) - first + 1 : 0;
  }
};

// read(pixel, inside) gives a strip. Pixel (x, y) has the number first + y * stride + x.
template <class Read> DEVICE Strip sum_bin(const Lattice& lattice, const Bin& bin, int first, int stride, Read read) {
  const real weight = lattice.weight, step_x = lattice.across.step_x, step_y = lattice.across.step_y;
  const int width = lattice.width, height = lattice.height;
  Strip sum;
  for (int j = bin.top; j < bin.bottom; ++j) {
    const real x = fma(real(j), lattice.down.step_x, lattice.x), y = fma(real(j), lattice.down.step_y, lattice.y);
    Strip row;
#pragma unroll 1
    for (int i = bin.left; i < bin.right; ++i) {
      Footprint footprint;
      footprint.columns.place<BORDER_X>(fma(real(i), step_x, x), width, 0, 1);
      footprint.rows.place<BORDER_Y>(fma(real(i), step_y, y), height, 0, stride);
      footprint.for_each_tap([&](Tap tap, bool inside) { row.add(weight * tap.weight, read(tap.pixel + first, inside)); });
    }
    sum.add(1, row);
  }
  if (!lattice.sound) sum.fill(not_a_number());
  return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) roi_window_forward(
    const ROI_T* rois, List<int, LEVELS> heights, List<int, LEVELS> widths, List<double, LEVELS> scales,
    long long images, int height, int width, int sampling_ratio, bool aligned, bool clockwise, double finest_scale,
    List<const FEATURE_T*, LEVELS> features, FEATURE_T* __restrict__ out) {
  __shared__ Lattice lattice;
  __shared__ Pack<uint4, 2> memory[WINDOW_BYTES / 32];  // of a type with no constructor
  Texel* window = reinterpret_cast<Texel*>(memory);
  const Pooling pooling = {images, height, width, sampling_ratio, aligned, clockwise, finest_scale};
  share_lattice(lattice, rois, heights, widths, scales, pooling);
  const FEATURE_T* level = pick(features, lattice.level);
  const Side &across = lattice.across, &down = lattice.down;
  const Extent columns(lattice, lattice.x, across.step_x, down.step_x, lattice.width);
  const Extent rows(lattice, lattice.y, across.step_y, down.step_y, lattice.height);
  const int pixels = columns.count * rows.count, bins = height * width;

  // A pixel of the window costs a fraction of a scattered read.
  if (!pixels || pixels > CAPACITY || pixels > 4.f * TAPS * TAPS * across.count * down.count) {
    for_each_bin(lattice, pooling, [&](const Bin& bin) {
      const Map map(level, lattice, bin.span);
      bin.store(out, sum_bin(lattice, bin, 0, lattice.width, [&](unsigned at, bool inside) { return map.load(at, inside); }));
    });
    return;
  }

  const int share = (SPANS + gridDim.y - 1) / gridDim.y, end = min(SPANS, int(blockIdx.y + 1) * share);
  const int at_once = min(CAPACITY / pixels, 64);  // spans; times the most bins, it fits an int
  for (int first = blockIdx.y * share; first < end; first += at_once) {
    const int spans = min(at_once, end - first);
    for (int pixel = threadIdx.x; pixel < pixels; pixel += THREADS) {
      const unsigned on_map = (rows.first + pixel / columns.count) * lattice.width + columns.first + pixel % columns.count;
#pragma unroll 4
      for (int span = 0; span < spans; ++span) {
        const Strip strip = Map(level, lattice, (first + span) * SPAN).load(on_map, true);
        Texel texel;
#pragma unroll
        for (int held = 0; held < HELD; ++held) texel.at[held] = convert<FEATURE_T>(strip.at[held]);
        window[span * pixels + pixel] = texel;
      }
    }
    __syncthreads();
    for (int item = threadIdx.x; item < spans * bins; item += THREADS) {
      const int span = item / bins, index = item % bins, row = index / width, column = index % width;
      const Bin bin = {index, bins, (first + span) * SPAN, across.start(column), across.start(column + 1),
                       down.start(row), down.start(row + 1)};
      const int origin = span * pixels - rows.first * columns.count - columns.first;
      bin.store(out, sum_bin(lattice, bin, origin, columns.count, [&](unsigned at, bool inside) {
        const Texel texel = window[inside ? at : 0];
        Strip strip;
#pragma unroll
        for (int held = 0; held < HELD; ++held) strip.at[held] = inside ? real(widen(texel.at[held])) : 0;
        return strip;
      }));
    }
    __syncthreads();
  }
}
