// Turns fixed-point sums back into floats. One thread finishes one element.
// `sums` holds zero so far, or the infinities and NaNs that the integers could not take.
#include "fixed_point.cuh"

extern "C" __global__ void fixed_point_finish(REAL_T* sums, const int* scales, const long long* fixed, int headroom,
                                              int channels, long long count) {
  const long long index = thread_in_grid();
  if (index >= count) return;
  real total = fixed[index * LIMBS];
  if (LIMBS == 2) total += shifted(real(fixed[index * LIMBS + 1]), headroom - 62);
  const real special = sums[index];
  // One NaN for all: which payload survives a float atomic depends on the order.
  sums[index] = special != special ? real(not_a_number())
                                   : special + shifted(total, -shift_for(scales[index / channels], headroom));
}
