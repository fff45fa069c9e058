// Deformable attention's gradients, plain and fused. The work is dealt out as in attention.cuh.
// For each sample, every lane scatters its channels into the value gradient (gradient_sink.cuh) and
// dots them with the output's gradient; shuffles sum the dots, and the sample's owner keeps them.
#include "attention.cuh"
#include "gradient_sink.cuh"

// Gradients of the samples that a lane owns: by the weight, and by the position before weighting.
struct OwnGradients { real weight[SLOTS] = {}, position[2][SLOTS] = {}; };

// Writes this head's share, [L, 2 or 4], of the reference points' gradient.
DEVICE void store_reference_shares(real* shares, const real (&fields)[4][SLOTS], bool active) {
  for (int level = 0; level < LEVELS; ++level) {
#pragma unroll
    for (int field = 0; field < REFERENCE_SIZE; ++field) {
      real sum = 0;
#pragma unroll
      for (int slot = 0; slot < SLOTS; ++slot)
        if (unsigned(own_sample(slot) - level * POINTS) < POINTS) sum += fields[field][slot];
      sum = group_sum<LANES>(sum);
      if (active && lane_in_group() == 0) shares[level * REFERENCE_SIZE + field] = sum;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) attention_backward(
    const VALUE_T* __restrict__ value, List<int, SIDES> sizes, const long long* shapes, const long long* starts,
    const LOCATION_T* __restrict__ locations, const WEIGHT_T* __restrict__ weights,
    const REFERENCE_T* __restrict__ reference, int pixels, int queries, int heads,
    const VALUE_T* __restrict__ grad_output, LOCATION_T* grad_locations, WEIGHT_T* grad_weights,
    REAL_T* reference_shares, REAL_T* grad_value, int* scales, long long* fixed, int headroom) {
  __shared__ Level levels[SAMPLES];
  __shared__ Exchange exchange;
  describe_levels(levels, sizes, shapes, starts, pixels);
  const Query query(pixels, queries, heads);
  const OwnSamples own(query, levels, locations, weights, reference);
  const bool scatters = grad_value && query.active, differentiates = SINK != SINK_MEASURE && grad_locations;
  OwnGradients gradients;

  for (int span = 0; span < CHANNELS; span += SPAN) {
    const Strip gradient = Strip::load(grad_output + query.row * CHANNELS, span);
    const Outgoing outgoing = Outgoing::load(grad_output + query.row * CHANNELS, span);
    const Rows plane(value + query.first_value_row * CHANNELS + Strip::first_channel(span), heads * CHANNELS);
    const Sink sink(grad_value, scales, fixed, headroom, query.first_value_row, heads, span);
    for_each_sample<false>(own, levels, exchange, [&](int slot, int owner, const Footprint& footprint) {
      real by_weight = 0, by_x = 0, by_y = 0;
      footprint.for_each_tap([&](Tap tap, bool inside) {
        const real product = gradient.dot(Strip::load_own(plane[tap.pixel], span, inside && differentiates));
        const real dot = inside ? product : 0;
        by_weight += tap.weight * dot, by_x += tap.slope_x * dot, by_y += tap.slope_y * dot;
      });
      footprint.times(from_owner(own.weight[slot], owner)).for_each_tap([&](Tap tap, bool inside) {
        if (inside && scatters) sink.add(tap.pixel, tap.weight, outgoing);
      });
      if (!differentiates) return;
      by_weight = group_sum<LANES>(by_weight), by_x = group_sum<LANES>(by_x), by_y = group_sum<LANES>(by_y);
      if (lane_in_group() != owner) return;
      gradients.weight[slot] += by_weight, gradients.position[0][slot] += by_x, gradients.position[1][slot] += by_y;
    });
  }
  if (!differentiates) return;

  real expected = 0;  // softmax's gradient is relative to the weighted mean
  if (FUSED) {
#pragma unroll
    for (int slot = 0; slot < SLOTS; ++slot) expected += own.weight[slot] * gradients.weight[slot];
    expected = group_sum<LANES>(expected);
  }
  real by_reference[4][SLOTS] = {};
#pragma unroll
  for (int slot = 0; slot < SLOTS; ++slot) {
    const int sample = own_sample(slot);
    if (!exists(sample) || !query.active) continue;
    const real by_weight = FUSED ? own.weight[slot] * (gradients.weight[slot] - expected) : gradients.weight[slot];
    grad_weights[query.row * SAMPLES + sample] = convert<WEIGHT_T>(by_weight);
#pragma unroll
    for (int axis = 0; axis < 2; ++axis) {
      const int size = axis ? levels[sample].height : levels[sample].width;
      const Coordinate coordinate(query, sample, axis, size, locations, reference);
      const real by_position = gradients.position[axis][slot] * own.weight[slot];
      const real by_offset = TAPS == 1 || by_position == 0 ? 0 : by_position * coordinate.per_offset;
      grad_locations[(query.row * SAMPLES + sample) * 2 + axis] = convert<LOCATION_T>(by_offset);
      by_reference[axis][slot] = by_position * size;
      if (FUSED && by_position != 0) by_reference[2 + axis][slot] = by_position * size * coordinate.offset / (2 * POINTS);
    }
  }
  if constexpr (FUSED)
    if (reference_shares)
      store_reference_shares(reference_shares + query.row * LEVELS * REFERENCE_SIZE, by_reference, query.active);
}
