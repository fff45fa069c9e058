// A candidate for roi_backward.cu. A warp owns a patch of 4 x 4 pixels and a span of channels,
// sums it in registers from the boxes in order, and writes it once: no atomics, no zeroing, always the same
// bits. For each box that may reach the patch, every lane works out one bin's weights for the 16 pixels;
// then all lanes add those bins' gradients. A block's patches lie side by side.
// Small maps make few warps, so there blockIdx.y splits the boxes, and each slice gets maps of its own.
#include "filter.cuh"
#include "roi_reach.cuh"
#include "strip.cuh"

constexpr int SIDE = 4, PIXELS = SIDE * SIDE, WARPS = THREADS / 32, BLOCK_WIDTH = WARPS * SIDE;
constexpr int SPANS = (CHANNELS + SPAN - 1) / SPAN;
constexpr int RESIDENT = THREADS >= 256 || sizeof(real) == 8 ? 1 : 384 / THREADS;  // the sums need many registers
static_assert(LANES == 32);

// Calls visit(index) for each bit that is set, lowest first.
template <class Visit> DEVICE void for_each_bit(unsigned bits, Visit visit) {
  for (; bits; bits &= bits - 1) visit(__ffs(bits) - 1);
}

struct Patch {
  int level, height, width, left, top;
  unsigned image;  // fits, since each has a block

  // Coarse levels come first, since their patches meet the most boxes.
  DEVICE Patch(const List<int, LEVELS>& heights, const List<int, LEVELS>& widths, long long images) {
    unsigned block = blockIdx.x / SPANS, columns, per_image;
    for (level = LEVELS - 1;; --level) {
      height = pick(heights, level), width = pick(widths, level);
      columns = (width + BLOCK_WIDTH - 1) / BLOCK_WIDTH, per_image = (height + SIDE - 1) / SIDE * columns;
      if (level == 0 || block < per_image * images) break;
      block -= per_image * images;
    }
    image = block / per_image, top = block % per_image / columns * SIDE;
    left = block % per_image % columns * BLOCK_WIDTH + threadIdx.x / 32 * SIDE;
  }

  DEVICE bool meets(float4 box) const {
    return !(box.x > left + SIDE - 1 || box.y > top + SIDE - 1 || box.z < left || box.w < top);
  }
};

// Along one side of a box, the samples and bins that may touch the patch.
struct Window {
  int first, end, first_bin, bins;

  // The patch's middle lies `middle` past the first sample, and samples farther than `radius` from it miss.
  DEVICE Window(const Side& side, int all_bins, real middle, real radius) {
    const real step = side.step, toward = step < 0 ? -middle : middle, count = side.count;
    // For a step of 0 the quotients are infinite or NaN, and the clamps keep every sample that may count.
    first = int(fmin(fmax(ceil((toward - radius) / fabs(step)), real(0)), count));
    end = min(int(fmax(fmin(floor((toward + radius) / fabs(step)), count), real(-1))) + 1, side.count);
    const auto bin_of = [&](int sample) { return int(min((sample - side.shift) / side.per_bin, all_bins - 1ll)); };
    first_bin = bin_of(first), bins = first < end ? bin_of(end - 1) - first_bin + 1 : 0;
  }
};

// A sample's weights for the patch's columns or rows.
struct Spread {
  real weight[SIDE] = {};
  unsigned touched = 0;  // bit k * bit_step for pixel k

  template <Border BORDER> DEVICE void place(real position, int size, int first, int bit_step) {
    Axis axis;
    axis.place<BORDER>(position, size, 0, 1);
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) {
      const int own = axis.index[tap] - first;
      if (unsigned(own) < SIDE) touched |= 1 << own * bit_step;
#pragma unroll
      for (int k = 0; k < SIDE; ++k)
        if (own == k) weight[k] += axis.weight[tap];
    }
  }
};

// One bin's weights. `touched` keeps a gradient that is not finite from the pixels that the bin misses.
struct alignas(16) Share {
  real weight[PIXELS];
  int bin;
  unsigned touched;

  DEVICE void add_sample(real x, real y, const Patch& patch) {
    Spread columns, rows;
    columns.place<BORDER_X>(x, patch.width, patch.left, 1);
    rows.place<BORDER_Y>(y, patch.height, patch.top, SIDE);
    touched |= columns.touched * rows.touched;
#pragma unroll
    for (int pixel = 0; pixel < PIXELS; ++pixel) weight[pixel] += rows.weight[pixel / SIDE] * columns.weight[pixel % SIDE];
  }
};

DEVICE void add_shares(Strip (&sums)[PIXELS], const Share* shares, int count, const FEATURE_T* gradients, int span) {
  for (int first = 0; first < count; first += BINS_AT_ONCE) {
    Strip loaded[BINS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < BINS_AT_ONCE; ++i)
      loaded[i] = Strip::load_own(gradients + (long long)shares[min(first + i, count - 1)].bin * CHANNELS, span, true);
#pragma unroll
    for (int i = 0; i < BINS_AT_ONCE; ++i) {
      if (first + i >= count) break;
      const Share& share = shares[first + i];
      const unsigned touched = share.touched;
#pragma unroll
      for (int row = 0; row < PIXELS; row += SIDE) {
        if (!(touched >> row & (1 << SIDE) - 1)) continue;
        real weights[SIDE];
#pragma unroll
        for (int k = 0; k < SIDE; k += 16 / sizeof(real)) {  // 16-byte loads, which the compiler would split
          const uint4 bits = *reinterpret_cast<const uint4*>(share.weight + row + k);
          memcpy(weights + k, &bits, sizeof bits);
        }
#pragma unroll
        for (int column = 0; column < SIDE; ++column)
          if (touched >> row + column & 1) sums[row + column].add(weights[column], loaded[i]);
      }
    }
  }
}

DEVICE void add_box(Strip (&sums)[PIXELS], Share* shares, const Patch& patch, const Lattice& lattice, int bins_down,
                    int bins_across, const FEATURE_T* gradients, int span) {
  const real cosine = lattice.cosine, sine = lattice.sine, half = real(SIDE - 1) / 2;
  const real x = patch.left + half - lattice.x, y = patch.top + half - lattice.y;
  const real radius = (half + reach_of(lattice)) * (fabs(cosine) + fabs(sine));
  const Side &across = lattice.across, &down = lattice.down;
  const Window columns(across, bins_across, x * cosine - y * sine, radius), rows(down, bins_down, x * sine + y * cosine, radius);

  for (int first = 0; first < columns.bins * rows.bins; first += 32) {
    const unsigned own = first + lane_in_group();
    const int row = rows.first_bin + own / columns.bins, column = columns.first_bin + own % columns.bins;
    Share share = {{}, row * bins_across + column, 0};
    if (own < columns.bins * rows.bins) {
      const int left = max(across.start(column), columns.first), right = min(across.start(column + 1), columns.end);
      for (int j = max(down.start(row), rows.first); j < min(down.start(row + 1), rows.end); ++j) {
        const real row_x = fma(real(j), down.step_x, lattice.x), row_y = fma(real(j), down.step_y, lattice.y);
#pragma unroll 1
        for (int i = left; i < right; ++i)
          share.add_sample(fma(real(i), across.step_x, row_x), fma(real(i), across.step_y, row_y), patch);
      }
    }
    const unsigned touching = __ballot_sync(WHOLE_WARP, share.touched);
    if (share.touched) {
#pragma unroll
      for (real& weight : share.weight) weight *= lattice.weight;
      shares[__popc(touching & (1u << lane_in_group()) - 1)] = share;
    }
    __syncwarp();
    add_shares(sums, shares, __popc(touching), gradients, span);
    __syncwarp();
  }
}

DEVICE void store_channels_last(const Strip (&sums)[PIXELS], const Patch& patch, OUT_T* image, int span) {
#pragma unroll
  for (int pixel = 0; pixel < PIXELS; ++pixel) {
    const int x = patch.left + pixel % SIDE, y = patch.top + pixel / SIDE;
    if (x < patch.width && y < patch.height) sums[pixel].store(image + ((long long)y * patch.width + x) * CHANNELS, span);
  }
}

// The block turns a row of its patches at a time in shared memory, so that the writes run along x.
DEVICE void store_planar(const Strip (&sums)[PIXELS], const Patch& patch, OUT_T* image, int span) {
  __shared__ real turned[PLANAR_MAPS ? SPAN : 1][BLOCK_WIDTH + 1];
  const int own_left = threadIdx.x / 32 * SIDE, x = patch.left - own_left + threadIdx.x % BLOCK_WIDTH;
  const long long plane = (long long)patch.height * patch.width;
#pragma unroll
  for (int row = 0; row < SIDE; ++row) {
    __syncthreads();
#pragma unroll
    for (int held = 0; held < HELD; ++held) {
#pragma unroll
      for (int column = 0; column < SIDE; ++column)
        turned[held * 32 + lane_in_group()][own_left + column] = sums[row * SIDE + column].at[held];
    }
    __syncthreads();
    if (x >= patch.width || patch.top + row >= patch.height) continue;
    const int first_lane = threadIdx.x / BLOCK_WIDTH;
    OUT_T* own = image + (span + first_lane * PACK_WIDTH) * plane + (long long)(patch.top + row) * patch.width + x;
#pragma unroll
    for (int held = 0; held < HELD; ++held) {
#pragma unroll
      for (int lane = 0; lane < 32; lane += 32 / SIDE) {
        const int channel = lane * PACK_WIDTH + Strip::after_first(held);
        if (in_row(span + first_lane * PACK_WIDTH + channel))
          own[channel * plane] = convert<OUT_T>(turned[held * 32 + first_lane + lane][threadIdx.x % BLOCK_WIDTH]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) roi_gather(
    List<int, LEVELS> heights, List<int, LEVELS> widths, long long images, int bins_down, int bins_across, int boxes,
    const long long* __restrict__ lattices, const int* __restrict__ maps, const float* __restrict__ bounds,
    const int* __restrict__ image_bits, const FEATURE_T* __restrict__ grad_output, List<OUT_T*, LEVELS> gradients) {
  __shared__ Share shares[WARPS][32];
  const Patch patch(heights, widths, images);
  const int map = map_of(patch.image, patch.level), lane = lane_in_group(), span = blockIdx.x % SPANS * SPAN;
  const unsigned chunks = patch.left < patch.width ? (boxes + 31u) / 32 : 0;  // of 32 boxes

  Strip sums[PIXELS];
  for (unsigned first = blockIdx.y; first < chunks; first += 32 * gridDim.y) {
    const unsigned own_chunk = first + lane * gridDim.y;
    const bool may_hold = own_chunk < chunks && image_bits[own_chunk] & bit_of(patch.image);
    // Lane i keeps the boxes of its chunk that meet the patch. Finding them all first lets the loads overlap.
    const unsigned candidates = __ballot_sync(WHOLE_WARP, may_hold);
    unsigned meeting = 0;
#pragma unroll 4
    for (int chunk = candidates ? __ffs(candidates) - 1 : 32; chunk < 32 - __clz(candidates); ++chunk) {
      const unsigned box = (first + chunk * gridDim.y) * 32 + lane, read = min(box, boxes - 1u);
      const bool meets = patch.meets(reinterpret_cast<const float4*>(bounds)[read]) & (maps[read] == map);
      const unsigned found = __ballot_sync(WHOLE_WARP, meets && box < boxes);
      if (lane == chunk) meeting = found;
    }
    for_each_bit(__ballot_sync(WHOLE_WARP, meeting), [&](int chunk) {
      for_each_bit(__shfl_sync(WHOLE_WARP, meeting, chunk), [&](int bit) {
        const long long box = (first + chunk * gridDim.y) * 32 + bit;
        add_box(sums, shares[threadIdx.x / 32], patch, *reinterpret_cast<const Lattice*>(lattices + box * LATTICE_WORDS),
                bins_down, bins_across,
                grad_output + box * bins_down * bins_across * CHANNELS + Strip::first_channel(span), span);
      });
    });
  }
  const long long map_size = (long long)patch.height * patch.width * CHANNELS;
  OUT_T* image = pick(gradients, patch.level) + (blockIdx.y * images + patch.image) * map_size;
  if (PLANAR_MAPS) store_planar(sums, patch, image, span);
  else store_channels_last(sums, patch, image, span);
}
