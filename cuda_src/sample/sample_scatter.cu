// The gradient of sample's values. A group of lanes holds one (row, group) of the incoming gradient, and adds
// it to every pixel that the row read (gradient_sink.cuh).
#include "gradient_sink.cuh"
#include "sample.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, SAMPLE_BLOCKS) sample_scatter(
    const POINT_T* __restrict__ points, const WEIGHT_T* __restrict__ weights, const ORIGIN_T* __restrict__ origin,
    const long long* batch, const REAL_T* parameters, int parameter_stride, List<REAL_T, TERMS> polynomials,
    List<long long, ROW_TABLE> rows, int rank, List<long long, 9> inner, long long all_rows, long long images,
    List<int, AXES> sides, int groups, int count,
    const VALUE_T* __restrict__ grad_output, int pixels, REAL_T* sums, int* scales, long long* fixed, int headroom) {
  const long long unit = thread_in_grid() / LANES;
  if (unit >= all_rows * groups) return;
  const int group = unit % groups;
  const Samples samples(points, weights, origin, batch, rows, rank, inner, images, unit / groups);

  for (int span = 0; span < CHANNELS; span += SPAN) {
    const Outgoing outgoing = Outgoing::load(grad_output + unit * CHANNELS, span);
    const Sink sink(sums, scales, fixed, headroom, samples.image * pixels * groups + group, groups, span);
#pragma unroll 1
    for (int point = 0; point < count; ++point) {
      const Stencil stencil(samples, group, point, sides, polynomials, parameters + group * parameter_stride);
      stencil.for_each_tap(samples.weight(group, point, count), [&](unsigned pixel, bool inside, real weight) {
        if (inside) sink.add(pixel, weight, outgoing);
      });
    }
  }
}
