// Deformable attention, plain and fused. A group of lanes sums one (query, head) in registers, each lane
// with 16-byte loads of its own channels. attention.cuh says how the work is dealt out.
#include "attention.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) attention_forward(
    const VALUE_T* __restrict__ value, List<int, SIDES> sizes, const long long* shapes, const long long* starts,
    const LOCATION_T* __restrict__ locations, const WEIGHT_T* __restrict__ weights,
    const REFERENCE_T* __restrict__ reference, unsigned tiles, int pixels, int queries, int heads,
    VALUE_T* __restrict__ out) {
  __shared__ Levels levels;
  __shared__ Exchange exchange;
  describe_levels(levels, sizes, shapes, starts, pixels);

  for_each_tile(levels, tiles, pixels, queries, heads, [&](const Query& query) {
    const OwnSamples own(query, levels, locations, weights, reference);
    for (int span = 0; span < CHANNELS; span += SPAN) {
      const Rows plane(value + query.first_value_row * CHANNELS + Strip::first_channel(span), heads * CHANNELS);
      Strip sum;
#pragma unroll SLOTS_UNROLLED
      for (int slot = 0; slot < SLOTS; ++slot) {
        const Sample sample = own[slot];
        const Footprint footprint = footprint_of(sample, slot, levels);
#pragma unroll TAPS_UNROLLED
        for (int tap = 0; tap < FOOTPRINT_TAPS; ++tap)
          share_taps(exchange, slot, footprint[tap].pixel, footprint[tap].weight * sample.weight,
                     [&](int, int pixel, real weight) {
                       sum.add(weight, Strip::load_own(plane[pixel], span, pixel >= 0));
                     });
      }
      if (!levels[0].sound) sum.fill(not_a_number());
      if (query.active) sum.store(out + query.row * CHANNELS, span);
    }
  });
}
