// Rotated RoIAlign, one level or many. A group of lanes sums one bin in registers, each lane with
// 16-byte loads of its own channels. roi.cuh says how the work is dealt out.
#include "roi.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT_BLOCKS) roi_forward(
    const ROI_T* rois, List<int, LEVELS> heights, List<int, LEVELS> widths, List<double, LEVELS> scales,
    long long images, int height, int width, int sampling_ratio, bool aligned, bool clockwise, double finest_scale,
    List<const FEATURE_T*, LEVELS> features, FEATURE_T* __restrict__ out) {
  __shared__ Lattice lattice;
  const Pooling pooling = {images, height, width, sampling_ratio, aligned, clockwise, finest_scale};
  share_lattice(lattice, rois, heights, widths, scales, pooling);
  const FEATURE_T* level = pick(features, lattice.level);
  const real weight = lattice.weight;

  for_each_bin(lattice, pooling, [&](const Bin& bin) {
    const Map map(level, lattice, bin.span);
    Strip sum;
    for (int j = bin.top; j < bin.bottom; ++j) {
      Strip row;  // summed apart, which keeps a bin of very many samples accurate
      for_each_tap(lattice, bin, j, [&](Tap tap, bool inside, int) {
        row.add(weight * tap.weight, map.load(tap.pixel, inside));
      });
      sum.add(1, row);
    }
    if (!lattice.sound) sum.fill(not_a_number());
    bin.store(out, sum);
  });
}
