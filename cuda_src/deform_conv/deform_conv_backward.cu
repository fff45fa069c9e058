// Takes the gradient of a tile of columns to the input (gradient_sink.cuh), the offsets and the mask, and writes
// the columns themselves, for the weights' gradient. So each pixel is read once for all four. The columns may
// take their gradient's place, or be null.
// The work is dealt out as in deform_conv.cuh; shuffles sum a sample's dot products over its lanes.
#include "deform_conv.cuh"
#include "gradient_sink.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) deform_conv_backward(
    const INPUT_T* __restrict__ input, List<int, 12> sizes, long long first_pixel, int samples,
    const OFFSET_T* __restrict__ offset, List<long long, 4> offset_strides, const MASK_T* __restrict__ mask,
    List<long long, 4> mask_strides, COLUMN_T* columns, const REAL_T* grad_columns, OFFSET_T* grad_offset,
    List<long long, 4> grad_offset_strides, MASK_T* grad_mask, List<long long, 4> grad_mask_strides,
    REAL_T* grad_input, int* scales, long long* fixed, int headroom) {
  const Sample sample(sizes, first_pixel, samples, offset, offset_strides, mask, mask_strides);
  const bool reads = SINK != SINK_MEASURE && (columns || grad_offset || grad_mask);
  real by_mask = 0, by_x = 0, by_y = 0;

  for (int span = 0; span < CHANNELS; span += SPAN) {
    Strip gradient, sum;
    Outgoing outgoing;
    sample.load(gradient, grad_columns, span);
    sample.load(outgoing, grad_columns, span);
    const Rows plane(input + sample.first_input_row * CHANNELS + Strip::first_channel(span), OFFSET_GROUPS * CHANNELS);
    sample.footprint.for_each_tap([&](Tap tap, bool inside) {
      const Strip pixel = Strip::load_own(plane[tap.pixel], span, inside && reads);
      const real dot = inside ? gradient.dot(pixel) : 0;
      sum.add(tap.weight, pixel);
      by_mask += tap.weight * dot, by_x += tap.slope_x * dot, by_y += tap.slope_y * dot;
    });
    const Sink sink(grad_input, scales, fixed, headroom, sample.first_input_row, OFFSET_GROUPS, span);
    sample.footprint.times(sample.mask).for_each_tap([&](Tap tap, bool inside) {
      if (inside && grad_input && sample.active) sink.add(tap.pixel, tap.weight, outgoing);
    });
    __syncwarp();  // `outgoing` holds channels that another lane is about to overwrite
    if (reads && columns) sample.store_masked(sum, columns, span);
  }
  if (!reads) return;

  by_mask = group_sum<LANES>(by_mask), by_x = group_sum<LANES>(by_x), by_y = group_sum<LANES>(by_y);
  if (!sample.active || lane_in_group() != 0) return;
  if (grad_mask) grad_mask[sample.place(grad_mask_strides, 1, 0)] = convert<MASK_T>(by_mask);
  if (grad_offset) {
    grad_offset[sample.place(grad_offset_strides, 2, 0)] = convert<OFFSET_T>(by_y * sample.mask);
    grad_offset[sample.place(grad_offset_strides, 2, 1)] = convert<OFFSET_T>(by_x * sample.mask);
  }
}
