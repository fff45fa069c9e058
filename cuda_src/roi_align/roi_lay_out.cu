// Prepares the boxes for roi_gather.cu. One thread takes one box.
#include "roi_reach.cuh"

// maps: each box's (image, level), or -1 if it has no samples. bounds: left, top, right, bottom, in pixels.
// image_bits: for every 32 boxes, the images that they may belong to.
extern "C" __global__ void roi_lay_out(
    const ROI_T* rois, List<int, LEVELS> heights, List<int, LEVELS> widths, List<double, LEVELS> scales,
    long long images, int height, int width, int sampling_ratio, bool aligned, bool clockwise, double finest_scale,
    int boxes, long long* lattices, int* maps, float* bounds, int* image_bits) {
  const long long box = thread_in_grid();
  unsigned bits = 0;
  if (box < boxes) {
    Lattice& lattice = *reinterpret_cast<Lattice*>(lattices + box * LATTICE_WORDS);
    Lattice own;
    own.lay_out(rois + box * 6, heights, widths, scales,
                {images, height, width, sampling_ratio, aligned, clockwise, finest_scale});
    lattice = own;
    const Side &across = own.across, &down = own.down;
    const bool has_samples = across.count > 0 && down.count > 0;
    maps[box] = has_samples ? map_of(own.image, own.level) : -1;
    bits = has_samples ? bit_of(own.image) : 0;
    const real reach = reach_of(own);
    const auto edge = [&](real first, real step_across, real step_down, real side) {
      const real along = fmax(side * step_across * (across.count - 1), real(0));
      return float(first + side * (along + fmax(side * step_down * (down.count - 1), real(0)) + reach));
    };
    reinterpret_cast<float4*>(bounds)[box] =
        make_float4(edge(own.x, across.step_x, down.step_x, -1), edge(own.y, across.step_y, down.step_y, -1),
                    edge(own.x, across.step_x, down.step_x, 1), edge(own.y, across.step_y, down.step_y, 1));
  }
#pragma unroll
  for (int step = 1; step < 32; step *= 2) bits |= __shfl_xor_sync(WHOLE_WARP, bits, step);
  if (box < boxes && box % 32 == 0) image_bits[box / 32] = bits;
}
