// Deformable attention, plain and fused. A group of lanes sums one (query, head) in registers, each lane
// with 16-byte loads of its own channels. attention.cuh says how the work is dealt out.
#include "attention.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) attention_forward(
    const VALUE_T* __restrict__ value, List<int, SIDES> sizes, const long long* shapes, const long long* starts,
    const LOCATION_T* __restrict__ locations, const WEIGHT_T* __restrict__ weights,
    const REFERENCE_T* __restrict__ reference, int pixels, int queries, int heads, VALUE_T* __restrict__ out) {
  __shared__ Level levels[SAMPLES];
  describe_levels(levels, sizes, shapes, starts, pixels);
  const Query query(pixels, queries, heads);
  const OwnSamples own(query, levels, locations, weights, reference);
  const VALUE_T* plane = value + query.first_value_row * CHANNELS;
  const int pixel_stride = heads * CHANNELS;

  for (int span = 0; span < CHANNELS; span += SPAN) {
    Strip sum;
    for_each_sample(own, levels, [&](int, int, Level level, real x, real y, real weight) {
      const VALUE_T* map = plane + (long long)level.start * pixel_stride;
      for_each_tap(x, y, level.width, level.height, [&](Tap tap, bool inside) {
        sum.add(weight * tap.weight, Strip::load(map + (long long)tap.pixel * pixel_stride, span, inside));
      });
    });
    if (!levels[0].sound) sum.fill(not_a_number());
    if (query.active) sum.store(out + query.row * CHANNELS, span);
  }
}
