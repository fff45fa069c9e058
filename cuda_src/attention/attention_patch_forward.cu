// A candidate for attention_forward.cu, with the same sums. A block takes a patch of queries
// (attention_patches.cuh) in `turns` parts, each of which finds most of its pixels in the L1 cache.
#include "attention_patches.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) attention_patch_forward(
    const VALUE_T* __restrict__ value, List<int, SIDES> sizes, const long long* shapes, const long long* starts,
    const LOCATION_T* __restrict__ locations, const WEIGHT_T* __restrict__ weights,
    const REFERENCE_T* __restrict__ reference, int pixels, int queries, int heads, VALUE_T* __restrict__ out,
    int turns) {
  constexpr int GROUPS = THREADS / LANES;
  __shared__ Level levels[SAMPLES];
  __shared__ Exchange exchange;
  describe_levels(levels, sizes, shapes, starts, pixels);

  for (int turn = 0; turn < turns; ++turn) {
    const Query query =
        query_in_patch(turn * GROUPS + threadIdx.x / LANES, turns * GROUPS, levels, pixels, queries, heads);
    if (!__any_sync(WHOLE_WARP, query.active)) return;
    const OwnSamples own(query, levels, locations, weights, reference);
    for (int span = 0; span < CHANNELS; span += SPAN) {
      const Rows plane(value + query.first_value_row * CHANNELS + Strip::first_channel(span), heads * CHANNELS);
      Strip sum;
      for_each_sample<true>(own, levels, exchange, [&](int, int, const Footprint& footprint) {
        footprint.for_each_tap([&](Tap tap, bool inside) {
          sum.add(tap.weight, Strip::load_own(plane[tap.pixel], span, inside));
        });
      });
      if (!levels[0].sound) sum.fill(not_a_number());
      if (query.active) sum.store(out + query.row * CHANNELS, span);
    }
  }
}
