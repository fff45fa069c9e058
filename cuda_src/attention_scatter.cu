// The gradient of attention's values, for encoders and for deterministic mode. The L2 cache's atomics bound
// a plain scatter, and a patch of an encoder's queries hits each of its pixels many times. So a block sorts
// its tile's taps by pixel, a few samples at a time. Each group of LANES threads then walks an equal share,
// sums a pixel's terms in registers, and adds them to memory once. blockIdx.y is the span of channels.
//
// With FIXED_POINT the sums are integers (fixed_point.cuh), and a pass with MEASURES first finds their scales.
#include "attention.cuh"
#include "fixed_point.cuh"
#include "gradient_sink.cuh"
#include "tap_sort.cuh"

constexpr int BATCH = TAPS == 1 ? 1 : 4;  // taps that a thread brings to one sort
constexpr int FETCHED_AHEAD = __CUDA_ARCH__ >= 900 ? BATCH : 0;  // older cards have no registers to spare
constexpr int RESIDENT = __CUDA_ARCH__ >= 800 ? RESIDENT_BLOCKS : 1;  // Turing's shared memory holds no more
using Sorted = SortedTaps<BATCH>;

// One span of the output's gradient for each query of the tile.
struct TileGradients {
  struct alignas(HELD * sizeof(real) % 16 ? sizeof(real) : 16) Held { Outgoing channels; };

  Held held[MEASURES ? 1 : TILE_QUERIES][LANES];  // with FIXED_POINT, scaled to below 1
  long long rows[TILE_QUERIES];
  real largest[FIXED_POINT ? TILE_QUERIES : 1];  // infinite if any is not finite

  static DEVICE int exponent_of(real largest) { return scale_of(largest) - SCALE_BIAS; }

  // Every thread calls it. It first waits until all have done with the tile before.
  DEVICE void load(const VALUE_T* grad_output, const Query& query, int span) {
    if (threadIdx.x % OWNERS == 0) rows[threadIdx.x / OWNERS] = query.row;
    __syncthreads();
#pragma unroll
    for (int first = 0; first < TILE_QUERIES; first += THREADS / LANES) {
      const int own = first + threadIdx.x / LANES;
      const bool spare = TILE_QUERIES % (THREADS / LANES) && own >= TILE_QUERIES;  // it still has to shuffle
      Outgoing gradient = Outgoing::load(grad_output + rows[spare ? 0 : own] * CHANNELS, span);
      if constexpr (FIXED_POINT) {
        real size = 0;
#pragma unroll
        for (real x : gradient.at) size = fmax(size, x == x ? fabs(x) : real(infinity()));
        size = group_max<LANES>(size);
        if (lane_in_group() == 0 && !spare) largest[own] = size;
#pragma unroll
        for (real& x : gradient.at) x = size < infinity() ? shifted(x, -exponent_of(size)) : 0;
      }
      if (!MEASURES && !spare) held[own][lane_in_group()].channels = gradient;
    }
    if (FIXED_POINT) __syncthreads();
  }
};

// One span of one (image, head) of the fixed-point sums.
struct FixedPlane {
  Rows<int> scales;
  Rows<long long> sums;
  int headroom, span;

  DEVICE int shift(int pixel) const { return shift_for(__ldg(scales[pixel]), headroom); }

  // One thread takes a tap with a term that is not finite, a channel at a time.
  DEVICE void take_alone(int pixel, real weight, const VALUE_T* gradient) const {
#pragma unroll 1
    for (int channel = span; channel < min(span + SPAN, CHANNELS); ++channel) {
      const real term = weight * widen(gradient[channel]);
      if (!(fabs(term) < infinity())) {
        if (!MEASURES) FixedSum::mark(sums[pixel] + channel * LIMBS, term);
      } else if (MEASURES) {
        raise_scale(scales[pixel], scale_of(fabs(term)));
      } else {
        FixedSum sum;
        sum.add(shifted(term, shift(pixel)), headroom);
        sum.add_to(sums[pixel] + channel * LIMBS);
      }
    }
  }

  // Turns a tap's weight into what the walk needs: its largest term, or its factor for the scaled gradient.
  DEVICE void prepare(int& pixel, real& weight, real largest_gradient, const VALUE_T* gradient) const {
    if (pixel < 0) return;
    const real largest = fabs(weight) * largest_gradient;
    if (!(largest < infinity())) take_alone(pixel, weight, gradient);
    if (!(largest > 0 && largest < infinity())) pixel = -1;
    else weight = MEASURES ? largest : shifted(weight, shift(pixel) + TileGradients::exponent_of(largest_gradient));
  }
};

// WALKERS threads walk their parts together. For each tap they call add(sum, weight, fetch(query)),
// and after each run of one pixel flush(sum, pixel).
template <int WALKERS, class Sum, class Fetch, class Add, class Flush>
DEVICE void walk(const Sorted& sorted, Fetch fetch, Add add, Flush flush) {
  const unsigned first = threadIdx.x / WALKERS * WALKERS;
  Sum sum = {};
  int pixel = sorted[first].pixel.at[0];
#pragma unroll TAPS_UNROLLED
  for (int part = 0; part < WALKERS && pixel >= 0; ++part) {
    const Sorted::Taps taps = sorted[first + part];
    decltype(fetch(0)) fetched[BATCH];
#pragma unroll
    for (int i = 0; i < FETCHED_AHEAD; ++i) fetched[i] = fetch(taps.query.at[i]);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (i >= FETCHED_AHEAD) fetched[i] = fetch(taps.query.at[i]);
      if (taps.pixel.at[i] != pixel) flush(sum, pixel), sum = {};
      pixel = taps.pixel.at[i];
      add(sum, taps.weight.at[i], fetched[i]);
    }
  }
  if (pixel >= 0) flush(sum, pixel);
}

DEVICE void add_runs(const Sorted& sorted, const TileGradients& gradients, const Sink& sink, const FixedPlane& fixed) {
  using Held = TileGradients::Held;
  const auto fetch = [&](int query) { return gradients.held[query][lane_in_group()]; };
  if constexpr (MEASURES) {
    walk<1, real>(
        sorted, [](int) { return 0; }, [](real& largest, real term, int) { largest = fmax(largest, term); },
        [&](real largest, int pixel) { raise_scale(fixed.scales[pixel], scale_of(largest)); });
  } else if constexpr (FIXED_POINT) {
    using Sums = List<FixedSum, HELD>;
    const auto add = [&](Sums& sums, real weight, const Held& gradient) {
#pragma unroll
      for (int held = 0; held < HELD; ++held) sums.at[held].add(weight * gradient.channels.at[held], fixed.headroom);
    };
    walk<LANES, Sums>(sorted, fetch, add, [&](const Sums& sums, int pixel) {
      long long* own = fixed.sums[pixel] + Outgoing::first_channel(fixed.span) * LIMBS;
#pragma unroll
      for (int held = 0; held < HELD; ++held)
        if (in_row(Outgoing::channel(fixed.span, held))) sums.at[held].add_to(own + Outgoing::after_first(held) * LIMBS);
    });
  } else {
    walk<LANES, Outgoing>(
        sorted, fetch, [](Outgoing& sum, real weight, const Held& gradient) { sum.add(weight, gradient.channels); },
        [&](const Outgoing& sum, int pixel) { sink.add(pixel, real(1), sum); });
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) attention_scatter(
    const VALUE_T* __restrict__ grad_output, List<int, SIDES> sizes, const long long* shapes, const long long* starts,
    const LOCATION_T* __restrict__ locations, const WEIGHT_T* __restrict__ weights,
    const REFERENCE_T* __restrict__ reference, unsigned tiles, int pixels, int queries, int heads, REAL_T* grad_value,
    int* scales, long long* fixed_sums, int headroom) {
  __shared__ Levels levels;
  __shared__ Sorted sorted;
  // A type with default values may not be declared __shared__.
  __shared__ Pack<uint4, 1> gradient_memory[(sizeof(TileGradients) + 15) / 16];
  auto& gradients = *reinterpret_cast<TileGradients*>(gradient_memory);
  sorted.reset();
  describe_levels(levels, sizes, shapes, starts, pixels);
  const int own_query = threadIdx.x / OWNERS;

  for (int span = blockIdx.y * SPAN; span < CHANNELS; span += gridDim.y * SPAN)
    for_each_tile(levels, tiles, pixels, queries, heads, [&](const Query& query) {
      const OwnSamples own(query, levels, locations, weights, reference);
      gradients.load(grad_output, query, span);
      const Sink sink(grad_value, query.first_value_row, heads, span);
      const FixedPlane fixed = {Rows(scales + query.first_value_row, heads),
                                Rows(fixed_sums + query.first_value_row * CHANNELS * LIMBS, heads * CHANNELS * LIMBS),
                                headroom, span};
#pragma unroll 1
      for (int slot = 0; slot < SLOTS; ++slot) {
        const Sample sample = own[slot];
        const Footprint footprint = footprint_of(sample, slot, levels);
        const int x = __float2int_rd(sample.x), y = __float2int_rd(sample.y);
#pragma unroll 1
        for (int first = 0; first < FOOTPRINT_TAPS; first += BATCH) {
          Sorted::Taps taps;
          int buckets[BATCH];
#pragma unroll
          for (int i = 0; i < BATCH; ++i) {
            const Tap tap = footprint[first + i];
            taps.pixel.at[i] = query.active ? tap.pixel : -1, taps.weight.at[i] = tap.weight * sample.weight;
            taps.query.at[i] = own_query;
            buckets[i] = Sorted::bucket_of(x + unsigned(first + i) % TAPS, y + unsigned(first + i) / TAPS);
            if (FIXED_POINT)
              fixed.prepare(taps.pixel.at[i], taps.weight.at[i], gradients.largest[own_query],
                            grad_output + query.row * CHANNELS);
          }
          sorted.sort(taps, buckets);
          add_runs(sorted, gradients, sink, fixed);
        }
      }
    });
}
