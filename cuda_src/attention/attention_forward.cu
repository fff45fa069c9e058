// Deformable attention, plain and fused. A group of lanes sums one (query, head) in registers, each lane
// with 16-byte loads of its own channels. attention.cuh says how the work is dealt out.
#include "attention.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) attention_forward(
    const VALUE_T* __restrict__ value, List<int, SIDES> sizes, const long long* shapes, const long long* starts,
    const LOCATION_T* __restrict__ locations, const WEIGHT_T* __restrict__ weights,
    const REFERENCE_T* __restrict__ reference, int pixels, int queries, int heads, VALUE_T* __restrict__ out) {
  __shared__ Level levels[SAMPLES];
  __shared__ Exchange exchange;
  describe_levels(levels, sizes, shapes, starts, pixels);
  const Query query(pixels, queries, heads);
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
