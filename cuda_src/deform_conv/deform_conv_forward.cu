// Samples a channels-last input into a tile of columns, which the host then multiplies by the weights.
// The work is dealt out as in deform_conv.cuh.
#include "deform_conv.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) deform_conv_forward(
    const INPUT_T* __restrict__ input, List<int, 12> sizes, long long first_pixel, int samples,
    const OFFSET_T* __restrict__ offset, List<long long, 4> offset_strides, const MASK_T* __restrict__ mask,
    List<long long, 4> mask_strides, COLUMN_T* __restrict__ columns) {
  const Sample sample(sizes, first_pixel, samples, offset, offset_strides, mask, mask_strides);
  for (int span = 0; span < CHANNELS; span += SPAN) {
    const Rows plane(input + sample.first_input_row * CHANNELS + Strip::first_channel(span), OFFSET_GROUPS * CHANNELS);
    Strip sum;
    sample.footprint.for_each_tap(
        [&](Tap tap, bool inside) { sum.add(tap.weight, Strip::load_own(plane[tap.pixel], span, inside)); });
    sample.store_masked(sum, columns, span);
  }
}
