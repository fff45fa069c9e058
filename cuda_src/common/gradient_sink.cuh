// Where backward kernels add weight * gradient to a pixel's row of channels. SINK picks the way:
//   SINK_ATOMIC       float atomics, four channels at once from sm_90 on;
//   SINK_MEASURE      first deterministic pass: find each row's largest term;
//   SINK_FIXED_POINT  second pass: integer atomics, which commute exactly.
#include "fixed_point.cuh"
#include "strip.cuh"

#define SINK_ATOMIC 0
#define SINK_MEASURE 1
#define SINK_FIXED_POINT 2

constexpr bool VECTOR_ATOMICS = __CUDA_ARCH__ >= 900 && SINK == SINK_ATOMIC && sizeof(real) == 4 && PACK_WIDTH == 4;

// Scalar atomics only coalesce when neighbouring lanes hold neighbouring channels.
using Outgoing = Channels<VECTOR_ATOMICS ? 4 : 1>;

// This thread's channels of one span, in a map whose pixel p is row first_row + p * rows_per_pixel.
class Sink {
  Rows<real> sums;
  Rows<int> scales;
  Rows<long long> fixed;
  int headroom, span;

 public:
  DEVICE Sink(real* all_sums, int* all_scales, long long* all_fixed, int headroom, long long first_row,
              int rows_per_pixel, int span)
      : sums(all_sums + first_row * CHANNELS + Outgoing::first_channel(span), rows_per_pixel * CHANNELS),
        scales(all_scales + first_row, rows_per_pixel),
        fixed(all_fixed + (first_row * CHANNELS + Outgoing::first_channel(span)) * LIMBS,
              rows_per_pixel * CHANNELS * LIMBS),
        headroom(headroom), span(span) {}

  // `repeats` bounds how often a term of this size goes to the pixel, beyond what the headroom allows for.
  DEVICE void add(unsigned pixel, real weight, const Outgoing& gradient, real repeats = 1) const {
    if (SINK == SINK_MEASURE) measure(scales[pixel], weight, gradient, repeats);
    else if (SINK == SINK_FIXED_POINT) add_fixed(pixel, weight, gradient);
    else add_floats(sums[pixel], weight, gradient);
  }

 private:
  template <class Real> DEVICE void add_floats(Real* own, Real weight, const Outgoing& gradient) const {
#pragma unroll
    for (int held = 0; held < HELD; held += VECTOR_ATOMICS ? 4 : 1) {
      const Real* term = gradient.at + held;
      if (!in_row(Outgoing::channel(span, held))) continue;
#if __CUDA_ARCH__ >= 900
      if constexpr (VECTOR_ATOMICS && sizeof(Real) == 4)
        atomicAdd(reinterpret_cast<float4*>(own + Outgoing::after_first(held)),
                  make_float4(weight * term[0], weight * term[1], weight * term[2], weight * term[3]));
      else
#endif
        atomicAdd(own + Outgoing::after_first(held), weight * term[0]);
    }
  }

  static DEVICE void measure(int* row_scale, real weight, const Outgoing& gradient, real repeats) {
    real largest = 0;
#pragma unroll
    for (int held = 0; held < HELD; ++held) {
      const real size = fabs(weight * gradient.at[held]);
      if (size < infinity()) largest = fmax(largest, size);
    }
    // Exponents are added, since the product could overflow.
    const int scale = scale_of(largest) + (scale_of(repeats - 1) > SCALE_BIAS ? scale_of(repeats - 1) - SCALE_BIAS : 0);
    // The maximum settles after a few terms, so most threads only look.
    if (scale > __ldcg(row_scale)) atomicMax(row_scale, scale);
  }

  DEVICE void add_fixed(unsigned pixel, real weight, const Outgoing& gradient) const {
    const int shift = shift_for(__ldg(scales[pixel]), headroom);
#pragma unroll
    for (int held = 0; held < HELD; ++held) {
      if (!in_row(Outgoing::channel(span, held))) continue;
      const int element = Outgoing::after_first(held);
      const real term = weight * gradient.at[held];
      if (!(fabs(term) < infinity())) {
        atomicAdd(sums[pixel] + element, term);  // infinities and NaNs give the same sum in any order
        continue;
      }
      auto* limbs = reinterpret_cast<unsigned long long*>(fixed[pixel] + element * LIMBS);
      const real scaled = shifted(term, shift);
      atomicAdd(limbs, (unsigned long long)llrint(scaled));
      if (LIMBS == 2) atomicAdd(limbs + 1, (unsigned long long)llrint(shifted(scaled - rint(scaled), 62 - headroom)));
    }
  }
};
