// What deformable convolution's two kernels share. A launch covers a tile of output pixels, whose columns are
// [pixels, GROUPS, taps, GROUP_CHANNELS]. LANES neighbouring threads take one sample: a pixel, offset group and
// tap, taps fastest, so that a block's reads overlap. CHANNELS are those that share the offsets.
// Columns are COLUMN_T, which is a half type where tensor cores multiply them. Their gradient is always `real`.
#include "filter.cuh"
#include "strip.cuh"

using Strides = List<long long, 4>;

// rtkernels/ops/deform_conv/cuda.py passes these in this order.
struct Geometry {
  int height, width, out_height, out_width, kernel_height, kernel_width;
  int stride_y, stride_x, padding_y, padding_x, dilation_y, dilation_x;
};

struct Sample {
  bool active;  // threads past the last sample repeat it, so that warps stay whole
  int group, tap, taps, row, column;
  long long image, first_input_row, first_column;
  real mask;
  Footprint footprint;

  DEVICE Sample(const List<int, 12>& sizes, long long first_pixel, int samples, const OFFSET_T* offset,
                const Strides& offset_strides, const MASK_T* masks, const Strides& mask_strides) {
    Geometry g;
    memcpy(&g, &sizes, sizeof g);
    const long long unclamped = thread_in_grid() / LANES;
    active = unclamped < samples;
    const unsigned sample = active ? unclamped : samples - 1, positions = g.out_height * g.out_width;
    taps = g.kernel_height * g.kernel_width;
    tap = sample % taps, group = sample / taps % OFFSET_GROUPS;
    const unsigned pixel = sample / taps / OFFSET_GROUPS;
    image = (first_pixel + pixel) / positions;
    const unsigned position = first_pixel + pixel - image * positions;
    row = position / g.out_width, column = position % g.out_width;
    first_input_row = image * g.height * g.width * OFFSET_GROUPS + group;
    first_column = ((long long)pixel * GROUPS * taps + tap) * GROUP_CHANNELS;
    const real dy = widen(offset[place(offset_strides, 2, 0)]), dx = widen(offset[place(offset_strides, 2, 1)]);
    mask = masks ? real(widen(masks[place(mask_strides, 1, 0)])) : real(1);
    const int y = row * g.stride_y - g.padding_y + tap / g.kernel_width * g.dilation_y;
    const int x = column * g.stride_x - g.padding_x + tap % g.kernel_width * g.dilation_x;
    footprint = Footprint::at(x + dx, y + dy, g.width, g.height);
  }

  // In an array like the offsets (two fields a sample) or the mask (one).
  DEVICE long long place(const Strides& strides, int fields, int field) const {
    const long long channel = ((long long)group * taps + tap) * fields + field;
    return image * strides.at[0] + channel * strides.at[1] + row * strides.at[2] + column * strides.at[3];
  }

  // In the columns, of a channel of the offset group.
  DEVICE long long column_of(int channel) const {
    const unsigned whole = group * CHANNELS + channel;
    return first_column + (long long)(whole / GROUP_CHANNELS) * taps * GROUP_CHANNELS + whole % GROUP_CHANNELS;
  }

  // PACK_WIDTH divides GROUP_CHANNELS, so a pack stays together.
  template <int WIDTH> DEVICE void load(Channels<WIDTH>& values, const real* columns, int span) const {
#pragma unroll
    for (int held = 0; held < HELD; held += WIDTH) {
      const int channel = Channels<WIDTH>::channel(span, held);
      if (!active || !in_row(channel)) continue;
      const auto pack = *reinterpret_cast<const Pack<real, WIDTH>*>(columns + column_of(channel));
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) values.at[held + i] = pack.at[i];
    }
  }

  DEVICE void store_masked(const Strip& values, COLUMN_T* columns, int span) const {
#pragma unroll
    for (int held = 0; held < HELD; held += PACK_WIDTH) {
      const int channel = Strip::channel(span, held);
      Pack<COLUMN_T, PACK_WIDTH> pack;
#pragma unroll
      for (int i = 0; i < PACK_WIDTH; ++i) pack.at[i] = convert<COLUMN_T>(values.at[held + i] * mask);
      if (active && in_row(channel)) *reinterpret_cast<decltype(pack)*>(columns + column_of(channel)) = pack;
    }
  }
};
