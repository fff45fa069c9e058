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

struct Sink {
  real* sums;  // null when this gradient is not wanted
  int* scales;
  long long* fixed;
  int headroom;

  // `repeats` bounds how often a term of this size goes to the row, beyond what the headroom allows for.
  DEVICE void add(long long row, int span, real weight, const Outgoing& gradient, real repeats = 1) const {
    if (SINK == SINK_MEASURE) measure(row, weight, gradient, repeats);
    else if (SINK == SINK_FIXED_POINT) add_fixed(row, span, weight, gradient);
    else add_floats(sums + row * CHANNELS, span, weight, gradient);
  }

 private:
  template <class Real> static DEVICE void add_floats(Real* row, int span, Real weight, const Outgoing& gradient) {
#pragma unroll
    for (int held = 0; held < HELD; held += VECTOR_ATOMICS ? 4 : 1) {
      const int channel = Outgoing::channel(span, held);
      const Real* term = gradient.at + held;
      if (!in_row(channel)) continue;
#if __CUDA_ARCH__ >= 900
      if constexpr (VECTOR_ATOMICS && sizeof(Real) == 4)
        atomicAdd(reinterpret_cast<float4*>(row + channel),
                  make_float4(weight * term[0], weight * term[1], weight * term[2], weight * term[3]));
      else
#endif
        atomicAdd(row + channel, weight * term[0]);
    }
  }

  DEVICE void measure(long long row, real weight, const Outgoing& gradient, real repeats) const {
    real largest = 0;
#pragma unroll
    for (int held = 0; held < HELD; ++held) {
      const real size = fabs(weight * gradient.at[held]);
      if (size < infinity()) largest = fmax(largest, size);
    }
    // Exponents are added, since the product could overflow.
    const int scale = scale_of(largest) + (scale_of(repeats - 1) > SCALE_BIAS ? scale_of(repeats - 1) - SCALE_BIAS : 0);
    // The maximum settles after a few terms, so most threads only look.
    if (scale > __ldcg(scales + row)) atomicMax(scales + row, scale);
  }

  DEVICE void add_fixed(long long row, int span, real weight, const Outgoing& gradient) const {
    const int shift = shift_for(__ldg(scales + row), headroom);
#pragma unroll
    for (int held = 0; held < HELD; ++held) {
      const int channel = Outgoing::channel(span, held);
      if (!in_row(channel)) continue;
      const long long element = row * CHANNELS + channel;
      const real term = weight * gradient.at[held];
      if (!(fabs(term) < infinity())) {
        atomicAdd(sums + element, term);  // infinities and NaNs give the same sum in any order
        continue;
      }
      auto* limbs = reinterpret_cast<unsigned long long*>(fixed + element * LIMBS);
      const real scaled = shifted(term, shift);
      atomicAdd(limbs, (unsigned long long)llrint(scaled));
      if (LIMBS == 2) atomicAdd(limbs + 1, (unsigned long long)llrint(shifted(scaled - rint(scaled), 62 - headroom)));
    }
  }
};
