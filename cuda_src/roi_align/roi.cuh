// What the rotated RoIAlign kernels share. A block takes one box, and a share of its channels if there are
// few boxes. One thread lays out the lattice. Then each group of LANES threads takes (bin, span of
// channels) pairs in turn, neighbouring groups neighbouring bins, which read the same pixels.
#include "filter.cuh"
#include "roi_lattice.cuh"
#include "strip.cuh"

constexpr int SPANS = (CHANNELS + SPAN - 1) / SPAN;

// Every thread of the block calls it.
DEVICE void share_lattice(Lattice& shared, const ROI_T* rois, const List<int, LEVELS>& heights,
                          const List<int, LEVELS>& widths, const List<double, LEVELS>& scales, const Pooling& pooling) {
  if (threadIdx.x == 0) shared.lay_out(rois + blockIdx.x * 6ll, heights, widths, scales, pooling);
  __syncthreads();
}

struct Bin {
  int index, count;  // within the box
  int span;          // first channel
  int left, right, top, bottom;  // its part of the lattice

  DEVICE long long offset() const {
    const long long box = blockIdx.x * ((long long)count * CHANNELS);
    return box + (PLANAR_BINS ? index : (long long)index * CHANNELS);
  }
  template <class Held> DEVICE Held load(const FEATURE_T* pooled) const {
    return PLANAR_BINS ? Held::load_planar(pooled + offset(), count, span) : Held::load(pooled + offset(), span);
  }
  DEVICE void store(FEATURE_T* pooled, const Strip& strip) const {
    if (PLANAR_BINS) strip.store_planar(pooled + offset(), count, span);
    else strip.store(pooled + offset(), span);
  }
};

template <class Visit> DEVICE void for_each_bin(const Lattice& lattice, const Pooling& pooling, Visit visit) {
  const int bins = pooling.height * pooling.width;
  int index = threadIdx.x / LANES, span = blockIdx.y;
  for (;; index += THREADS / LANES) {
    span += index / bins * gridDim.y, index %= bins;
    if (span >= SPANS) return;
    const int row = index / pooling.width, column = index % pooling.width;
    visit(Bin{index, bins, span * SPAN, lattice.across.start(column), lattice.across.start(column + 1),
              lattice.down.start(row), lattice.down.start(row + 1)});
  }
}

// Calls visit(tap, inside, lattice column) for each pixel of each sample in the bin's lattice row j.
template <class Visit> DEVICE void for_each_tap(const Lattice& lattice, const Bin& bin, int j, Visit visit) {
  const real x = fma(real(j), lattice.down.step_x, lattice.x), y = fma(real(j), lattice.down.step_y, lattice.y);
  const real step_x = lattice.across.step_x, step_y = lattice.across.step_y;
  const int width = lattice.width, height = lattice.height;
#pragma unroll 1
  for (int i = bin.left; i < bin.right; ++i)
    Footprint::at(fma(real(i), step_x, x), fma(real(i), step_y, y), width, height)
        .for_each_tap([&](Tap tap, bool inside) { visit(tap, inside, i); });
}

// One span of the box's image, in the level that it was given.
struct Map {
  long long pixels;
  int span;
  const FEATURE_T* image;
  Rows<const FEATURE_T> rows;

  DEVICE Map(const FEATURE_T* level, const Lattice& lattice, int span)
      : pixels((long long)lattice.height * lattice.width), span(span), image(level + lattice.image * pixels * CHANNELS),
        rows(image + Strip::first_channel(span), CHANNELS) {}

  DEVICE Strip load(unsigned pixel, bool inside) const {
    return PLANAR_MAPS ? Strip::load_planar(image + pixel, pixels, span, inside)
                       : Strip::load_own(rows[pixel], span, inside);
  }
};
