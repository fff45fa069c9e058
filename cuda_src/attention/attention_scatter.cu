// A candidate for the gradient of attention's values. Atomics bound a plain scatter, and a patch of an
// encoder's queries (attention_patches.cuh) hits each of its pixels many times. So a block sorts its patch's
// taps by pixel, OWNERS samples of each query at a time. Each group of LANES threads then walks an equal
// share, sums a pixel's terms in registers, and adds them to memory once. blockIdx.y is the span of channels.
// SINK is as in gradient_sink.cuh. In fixed point each term is rounded alone, so the sort's order is harmless.
#include "attention_patches.cuh"
#include "gradient_sink.cuh"
#include "tap_sort.cuh"

constexpr int PATCH_QUERIES = THREADS / OWNERS;
constexpr int BATCH = TAPS * TAPS;  // taps that a thread brings to one sort
static_assert(BATCH <= 4 && PATCH_QUERIES <= 256);
// A second block works while the first waits at a barrier. Turing's shared memory holds only one.
constexpr int RESIDENT = __CUDA_ARCH__ >= 800 && sizeof(real) == 4 && HELD <= 4 ? 1024 / THREADS : 1;
using Sorted = SortedTaps<BATCH>;

// The weights of one query's samples. Its OWNERS threads work out a softmax together.
struct Weights {
  const WEIGHT_T* given;
  real largest = -infinity(), share = 0;

  DEVICE explicit Weights(const WEIGHT_T* given) : given(given) {
    if (!FUSED) return;
    const int first = threadIdx.x % OWNERS;
    for (int sample = first; sample < SAMPLES; sample += OWNERS) largest = fmax(largest, real(widen(given[sample])));
    largest = group_max<OWNERS>(largest);
    for (int sample = first; sample < SAMPLES; sample += OWNERS) share += exp(widen(given[sample]) - largest);
    share = 1 / group_sum<OWNERS>(share);
  }
  DEVICE real operator[](int sample) const {
    const real own = widen(given[sample]);
    return FUSED ? exp(own - largest) * share : own;
  }
};

// One span of the output's gradient, for each query of the patch.
struct PatchGradients {
  struct alignas(HELD * sizeof(real) % 16 ? sizeof(real) : 16) Held { real at[HELD]; };

  Held held[PATCH_QUERIES][LANES];
  long long rows[PATCH_QUERIES];
  real largest[SINK == SINK_MEASURE ? PATCH_QUERIES : 1];

  // Every thread calls it. It first waits until all have done with the span before.
  DEVICE void load(const VALUE_T* grad_output, const Query& query, int span) {
    if (threadIdx.x % OWNERS == 0) rows[threadIdx.x / OWNERS] = query.row;
    __syncthreads();
#pragma unroll
    for (int first = 0; first < PATCH_QUERIES; first += THREADS / LANES) {
      const int own = first + threadIdx.x / LANES;
      const bool spare = PATCH_QUERIES % (THREADS / LANES) && own >= PATCH_QUERIES;  // it still has to shuffle
      const Outgoing gradient = Outgoing::load(grad_output + rows[spare ? 0 : own] * CHANNELS, span);
      Held copy;
      real size = 0;
#pragma unroll
      for (int i = 0; i < HELD; ++i) copy.at[i] = gradient.at[i], size = fmax(size, fabs(gradient.at[i]));
      if (SINK == SINK_MEASURE) size = group_max<LANES>(size);
      if (spare) continue;
      held[own][lane_in_group()] = copy;
      if (SINK == SINK_MEASURE && lane_in_group() == 0) largest[own] = size;
    }
    if (SINK == SINK_MEASURE) __syncthreads();
  }

  // The largest finite one of weight * gradient.
  DEVICE real largest_term(int query, real weight) const {
    real found = fabs(weight) * largest[query];
    if (found < infinity()) return found;
    found = 0;
#pragma unroll 1
    for (int i = 0; i < SPAN; ++i) {
      const real size = fabs(weight * held[query][i / HELD].at[i % HELD]);
      if (size < infinity()) found = fmax(found, size);
    }
    return found;
  }
};

// WALKERS threads walk their parts together. They call add(run, pixel, weight, query) for each tap,
// and flush(run, pixel) after each run of one pixel.
template <int WALKERS, class Run, class Add, class Flush> DEVICE void walk(const Sorted& sorted, Add add, Flush flush) {
  const unsigned first = threadIdx.x / WALKERS * WALKERS;
  Run run = {};
  int pixel = sorted[first].pixel.at[0];
#pragma unroll 1
  for (int part = 0; part < WALKERS && pixel >= 0; ++part) {
    const Sorted::Taps taps = sorted[first + part];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (taps.pixel.at[i] != pixel) flush(run, pixel), run = {};
      pixel = taps.pixel.at[i];
      if (pixel >= 0) add(run, pixel, taps.weight.at[i], taps.query.at[i]);
    }
  }
  if (pixel >= 0) flush(run, pixel);
}

DEVICE void add_floats(const Sorted& sorted, const PatchGradients& gradients, const Sink& sink) {
  const auto add = [&](Outgoing& sum, int, real weight, int query) {
    const PatchGradients::Held gradient = gradients.held[query][lane_in_group()];
#pragma unroll
    for (int held = 0; held < HELD; ++held) sum.at[held] += weight * gradient.at[held];
  };
  walk<LANES, Outgoing>(sorted, add, [&](const Outgoing& sum, int pixel) { sink.add(pixel, 1, sum); });
}

DEVICE void measure(const Sorted& sorted, const PatchGradients& gradients, Rows<int> scales) {
  const auto add = [&](real& largest, int, real weight, int query) {
    largest = fmax(largest, gradients.largest_term(query, weight));
  };
  walk<1, real>(sorted, add, [&](real largest, int pixel) {
    if (scale_of(largest) > __ldcg(scales[pixel])) atomicMax(scales[pixel], scale_of(largest));
  });
}

// `sums` and `fixed` begin at this thread's first channel.
DEVICE void add_fixed(const Sorted& sorted, const PatchGradients& gradients, Rows<real> sums, Rows<int> scales,
                      Rows<long long> fixed, int headroom, int span) {
  struct Run { int scale; long long limbs[HELD][LIMBS]; };
  const auto add = [&](Run& run, int pixel, real weight, int query) {
    if (!run.scale) run.scale = __ldg(scales[pixel]);
    const PatchGradients::Held gradient = gradients.held[query][lane_in_group()];
#pragma unroll
    for (int held = 0; held < HELD; ++held) {
      if (!in_row(Outgoing::channel(span, held))) continue;
      const real term = weight * gradient.at[held];
      if (!(fabs(term) < infinity())) {
        atomicAdd(sums[pixel] + Outgoing::after_first(held), term);
        continue;
      }
      const real scaled = shifted(term, shift_for(run.scale, headroom));
      run.limbs[held][0] += llrint(scaled);
      if (LIMBS == 2) run.limbs[held][LIMBS - 1] += llrint(shifted(scaled - rint(scaled), 62 - headroom));
    }
  };
  walk<LANES, Run>(sorted, add, [&](const Run& run, int pixel) {
    auto* own = reinterpret_cast<unsigned long long*>(fixed[pixel]);
#pragma unroll
    for (int held = 0; held < HELD; ++held) {
      if (!in_row(Outgoing::channel(span, held))) continue;
#pragma unroll
      for (int limb = 0; limb < LIMBS; ++limb)
        atomicAdd(own + Outgoing::after_first(held) * LIMBS + limb, (unsigned long long)run.limbs[held][limb]);
    }
  });
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) attention_scatter(
    List<int, SIDES> sizes, const long long* shapes, const long long* starts,
    const LOCATION_T* __restrict__ locations, const WEIGHT_T* __restrict__ weights,
    const REFERENCE_T* __restrict__ reference, int pixels, int queries, int heads,
    const VALUE_T* __restrict__ grad_output, REAL_T* grad_value, int* scales, long long* fixed, int headroom) {
  __shared__ Level levels[SAMPLES];
  __shared__ Sorted sorted;
  __shared__ PatchGradients gradients;
  sorted.reset();
  describe_levels(levels, sizes, shapes, starts, pixels);
  const int own_query = threadIdx.x / OWNERS;
  const Query query = query_in_patch(own_query, PATCH_QUERIES, levels, pixels, queries, heads);
  const Weights own_weights(weights + query.row * SAMPLES);

  for (int span = blockIdx.y * SPAN; span < CHANNELS; span += gridDim.y * SPAN) {
    gradients.load(grad_output, query, span);
#pragma unroll 1
    for (int first = 0; first < SAMPLES; first += OWNERS) {
      const int wanted = first + threadIdx.x % OWNERS, sample = min(wanted, SAMPLES - 1);
      const Level level = levels[sample];
      const real x = Coordinate(query, sample, 0, level.width, locations, reference).position;
      const real y = Coordinate(query, sample, 1, level.height, locations, reference).position;
      const Footprint footprint = Footprint::at(x, y, level.width, level.height, level.start);
      Sorted::Taps taps;
      int buckets[BATCH], i = 0;
      footprint.times(own_weights[sample]).for_each_tap([&](Tap tap, bool inside) {
        taps.pixel.at[i] = inside && query.active && wanted == sample ? int(tap.pixel) : -1;
        taps.weight.at[i] = tap.weight, taps.query.at[i] = own_query;
        buckets[i] = Sorted::bucket_of(__float2int_rd(x) + unsigned(i % TAPS), __float2int_rd(y) + unsigned(i / TAPS));
        ++i;
      });
      sorted.sort(taps, buckets);

      const long long row = query.first_value_row, element = row * CHANNELS + Outgoing::first_channel(span);
      if constexpr (SINK == SINK_ATOMIC)
        add_floats(sorted, gradients, Sink(grad_value, scales, fixed, headroom, row, heads, span));
      else if constexpr (SINK == SINK_MEASURE)
        measure(sorted, gradients, Rows(scales + row, heads));
      else
        add_fixed(sorted, gradients, Rows(grad_value + element, heads * CHANNELS), Rows(scales + row, heads),
                  Rows(fixed + element * LIMBS, heads * CHANNELS * LIMBS), headroom, span);
    }
  }
}
