// sample's forward pass. A group of lanes sums one (row, group) in registers, each lane with the widest loads
// of its own channels. sample.cuh says where the samples lie.
#include "sample.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, SAMPLE_BLOCKS) sample_gather(
    const POINT_T* __restrict__ points, const WEIGHT_T* __restrict__ weights, const ORIGIN_T* __restrict__ origin,
    const long long* batch, const REAL_T* parameters, int parameter_stride, List<REAL_T, TERMS> polynomials,
    List<long long, ROW_TABLE> rows, int rank, List<long long, 9> inner, long long all_rows, long long images,
    List<int, AXES> sides, int groups, int count,
    const VALUE_T* __restrict__ value, long long image_stride, VALUE_T* __restrict__ out) {
  const long long unit = thread_in_grid() / LANES;
  if (unit >= all_rows * groups) return;
  const int group = unit % groups;
  const Samples samples(points, weights, origin, batch, rows, rank, inner, images, unit / groups);
  value += samples.image * image_stride + group * CHANNELS;

  for (int span = 0; span < CHANNELS; span += SPAN) {
    const Rows plane(value + Strip::first_channel(span), groups * CHANNELS);
    Strip sum;
#pragma unroll 1
    for (int point = 0; point < count; ++point) {
      const Stencil stencil(samples, group, point, sides, polynomials, parameters + group * parameter_stride);
      stencil.for_each_tap(samples.weight(group, point, count), [&](unsigned pixel, bool inside, real weight) {
        sum.add(weight, Strip::load_own(plane[pixel], span, inside));
      });
    }
    if (!samples.sound) sum.fill(not_a_number());
    sum.store(out + unit * CHANNELS, span);
  }
}
