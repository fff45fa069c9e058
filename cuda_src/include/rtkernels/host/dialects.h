// What g++ has built in, and what CUDA had before its warps could part ways.
#pragma once

#define __builtin_popcount __popc
#define __builtin_popcountll __popcll
#define __builtin_clz __clz
#define __builtin_clzll __clzll
#define __builtin_ffs __ffs
#define __builtin_ctz(bits) (__ffs(bits) - 1)
#define __builtin_ctzll(bits) (__ffsll(bits) - 1)
#define __builtin_prefetch(...) (void)0

#define __ballot(holds) __ballot_sync(__activemask(), holds)
#define __any(holds) __any_sync(__activemask(), holds)
#define __all(holds) __all_sync(__activemask(), holds)
#define RTKERNELS_OLD_SHUFFLE(name) \
  template <class T> T name(T x, int lane, int width = 32) { return name##_sync(__activemask(), x, lane, width); }
RTKERNELS_OLD_SHUFFLE(__shfl)
RTKERNELS_OLD_SHUFFLE(__shfl_up)
RTKERNELS_OLD_SHUFFLE(__shfl_down)
RTKERNELS_OLD_SHUFFLE(__shfl_xor)
#undef RTKERNELS_OLD_SHUFFLE
