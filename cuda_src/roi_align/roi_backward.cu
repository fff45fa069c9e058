// The gradient of rotated RoIAlign's features, always summed with channels last. A group of lanes holds
// one bin's gradient and scatters it (gradient_sink.cuh). roi.cuh says how the work is dealt out.
#include "gradient_sink.cuh"
#include "roi.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) roi_backward(
    const ROI_T* rois, List<int, LEVELS> heights, List<int, LEVELS> widths, List<double, LEVELS> scales,
    long long images, int height, int width, int sampling_ratio, bool aligned, bool clockwise, double finest_scale,
    const FEATURE_T* __restrict__ grad_output, List<REAL_T*, LEVELS> sums, List<int*, LEVELS> row_scales,
    List<long long*, LEVELS> fixed, int headroom) {
  __shared__ Lattice lattice;
  const Pooling pooling = {images, height, width, sampling_ratio, aligned, clockwise, finest_scale};
  share_lattice(lattice, rois, heights, widths, scales, pooling);
  const int level = lattice.level;
  const long long first_row = lattice.image * lattice.height * lattice.width;
  const real weight = lattice.weight;

  for_each_bin(lattice, pooling, [&](const Bin& bin) {
    const Sink sink(pick(sums, level), pick(row_scales, level), pick(fixed, level), headroom, first_row, 1, bin.span);
    const Outgoing gradient = bin.load<Outgoing>(grad_output);
    const real samples = real(bin.right - bin.left) * (bin.bottom - bin.top);
    for (int j = bin.top; j < bin.bottom; ++j)
      for_each_tap(lattice, bin, j, [&](Tap tap, bool inside, int) {
        if (inside) sink.add(tap.pixel, weight * tap.weight, gradient, samples);
      });
  });
}
