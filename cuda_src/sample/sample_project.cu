// The gradients of sample's points, weights and parameters. A group of lanes takes one row of one group, or of
// all `together` groups that share their points. Every lane dots its channels of each pixel with the incoming
// gradient, shuffles sum those, and the first lane writes. So there are no atomics.
// With CORRELATES this is correlate, whose result is what would be the weights' gradient.
#include "sample.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, SAMPLE_BLOCKS) sample_project(
    const POINT_T* __restrict__ points, const WEIGHT_T* __restrict__ weights, const ORIGIN_T* __restrict__ origin,
    const long long* batch, const REAL_T* parameters, int parameter_stride, List<REAL_T, TERMS> polynomials,
    List<long long, ROW_TABLE> rows, int rank, List<long long, 9> inner, long long all_rows, long long images,
    List<int, AXES> sides, int groups, int count,
    const VALUE_T* __restrict__ value, long long image_stride, const VALUE_T* __restrict__ grad_output, int together,
    REAL_T* by_points, REAL_T* by_weights, REAL_T* by_parameters) {
  // Lanes past the last row repeat the first, since they must take part in the shuffles.
  const bool active = thread_in_grid() / LANES * together < all_rows * groups;
  const long long own = active ? thread_in_grid() / LANES : 0, row = own * together / groups;
  const Samples samples(points, weights, origin, batch, rows, rank, inner, images, row);
  const bool writes = active && lane_in_group() == 0;

  for (int turn = 0; turn < together; ++turn) {
    const long long unit = own * together + turn;
    const int group = unit - row * groups;
    const VALUE_T* first = value + samples.image * image_stride + group * CHANNELS;
#pragma unroll 1
    for (int point = 0; point < count; ++point) {
      const Stencil stencil(samples, group, point, sides, polynomials, parameters + group * parameter_stride);
      Filtered sum;
#pragma unroll 1
      for (int span = 0; span < CHANNELS; span += SPAN) {
        const Strip gradient = Strip::load(grad_output + unit * CHANNELS, span);
        const Rows plane(first + Strip::first_channel(span), groups * CHANNELS);
        sum.add(stencil.filter([&](unsigned pixel, bool inside) {
          const real product = gradient.dot(Strip::load_own(plane[pixel], span, inside));
          return inside ? product : 0;
        }));
      }
      const real by_weight = group_sum<LANES>(sum.value);
#ifdef CORRELATES
      if (writes) by_weights[unit * count + point] = samples.sound ? by_weight : real(not_a_number());
#else
      const real weight = samples.sound ? samples.weight(group, point, count) : 0;
      if (writes && by_weights) by_weights[unit * count + point] = by_weight;
#pragma unroll
      for (int axis = 0; axis < AXES; ++axis) {
        const real term = weight * group_sum<LANES>(sum.by_axis[axis]);
        const long long at = (own * count + point) * AXES + axis;
        if (writes && by_points) by_points[at] = turn ? by_points[at] + term : term;
      }
#pragma unroll
      for (int i = 0; i < PARAMETERS; ++i) {
        const real term = weight * group_sum<LANES>(sum.by_parameter[i]);
        if (writes && by_parameters) by_parameters[unit * PARAMETERS + i] += term;
      }
#endif
    }
  }
}
