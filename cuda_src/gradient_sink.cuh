// Adds weight * gradient to a pixel's row of channels with float atomics, four channels at once from sm_90 on.
#include "strip.cuh"

#ifndef FIXED_POINT
#define FIXED_POINT 0
#endif

constexpr bool VECTOR_ATOMICS = __CUDA_ARCH__ >= 900 && !FIXED_POINT && sizeof(real) == 4 && PACK_WIDTH == 4;

// Scalar atomics only coalesce when neighbouring lanes hold neighbouring channels.
using Outgoing = Channels<VECTOR_ATOMICS ? 4 : 1>;

// This thread's channels of one span, in a map whose pixel p is row first_row + p * rows_per_pixel.
class Sink {
  Rows<real> sums;
  int span;

 public:
  DEVICE Sink(real* all_sums, long long first_row, int rows_per_pixel, int span)
      : sums(all_sums + first_row * CHANNELS + Outgoing::first_channel(span), rows_per_pixel * CHANNELS), span(span) {}

  template <class Real> DEVICE void add(int pixel, Real weight, const Outgoing& gradient) const {
    Real* own = sums[pixel];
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
};
