// The gradient of a box's centre, size and angle. A block takes a whole box. Threads sum six moments:
// the samples' gradients by x and by y, each plain, times the lattice column, and times the lattice row.
// One thread applies the chain rule to their totals. The order of all sums is fixed.
#include "roi.cuh"

DEVICE void store_box_gradient(ROI_T* out, const double (&moments)[6], const Lattice& lattice, bool clockwise) {
  const Side &across = lattice.across, &down = lattice.down;
  const double x = moments[0], y = moments[3], cosine = lattice.cosine, sine = lattice.sine;
  // The same moments, with each sample's place as a fraction of the box's side.
  const double x_u = (across.first * x + moments[1]) * across.per_sample;
  const double y_u = (across.first * y + moments[4]) * across.per_sample;
  const double x_v = (down.first * x + moments[2]) * down.per_sample;
  const double y_v = (down.first * y + moments[5]) * down.per_sample;
  const double angle = down.size * (cosine * x_v - sine * y_v) - across.size * (sine * x_u + cosine * y_u);
  const double fields[6] = {0, x * lattice.scale, y * lattice.scale, across.by_size * (cosine * x_u - sine * y_u),
                            down.by_size * (sine * x_v + cosine * y_v), clockwise ? -angle : angle};
#pragma unroll
  for (int i = 0; i < 6; ++i) out[i] = convert<ROI_T>(real(lattice.sound ? fields[i] : 0));
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) roi_box_backward(
    const ROI_T* rois, List<int, LEVELS> heights, List<int, LEVELS> widths, List<double, LEVELS> scales,
    long long images, int height, int width, int sampling_ratio, bool aligned, bool clockwise, double finest_scale,
    List<const FEATURE_T*, LEVELS> features, const FEATURE_T* __restrict__ grad_output, ROI_T* grad_rois) {
  __shared__ real warp_moments[THREADS / 32][6];
  __shared__ Lattice lattice;
  const Pooling pooling = {images, height, width, sampling_ratio, aligned, clockwise, finest_scale};
  share_lattice(lattice, rois, heights, widths, scales, pooling);
  const FEATURE_T* level = pick(features, lattice.level);

  real moments[6] = {};
  for_each_bin(lattice, pooling, [&](const Bin& bin) {
    const Map map(level, lattice, bin.span);
    const Strip gradient = bin.load<Strip>(grad_output);
    for (int j = bin.top; j < bin.bottom; ++j) {
      real x = 0, x_i = 0, y = 0, y_i = 0;
      for_each_tap(lattice, bin, j, [&](Tap tap, bool inside, int i) {
        const real product = gradient.dot(map.load(tap.pixel, inside)), dot = inside ? product : 0;
        x += tap.slope_x * dot, x_i += tap.slope_x * dot * i;
        y += tap.slope_y * dot, y_i += tap.slope_y * dot * i;
      });
      moments[0] += x, moments[1] += x_i, moments[2] += x * j;
      moments[3] += y, moments[4] += y_i, moments[5] += y * j;
    }
  });

#pragma unroll
  for (int i = 0; i < 6; ++i) {
    const real sum = group_sum<32>(moments[i]);
    if (threadIdx.x % 32 == 0) warp_moments[threadIdx.x / 32][i] = sum;
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  double totals[6] = {};
#pragma unroll
  for (int i = 0; i < 6; ++i) {
#pragma unroll 1
    for (int warp = 0; warp < THREADS / 32; ++warp) totals[i] += warp_moments[warp][i];
    totals[i] *= lattice.weight;
  }
  store_box_gradient(grad_rois + blockIdx.x * 6ll, totals, lattice, clockwise);
}
