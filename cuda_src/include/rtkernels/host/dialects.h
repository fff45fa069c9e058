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

// NVRTC declares these three, and then cannot compile them. So a source's own uses are reworded.
inline unsigned rtkernels__ballot(int holds) { return __ballot_sync(__activemask(), holds); }
inline int rtkernels__any(int holds) { return __any_sync(__activemask(), holds); }
inline int rtkernels__all(int holds) { return __all_sync(__activemask(), holds); }
#define RTKERNELS_OLD_SHUFFLE(name) \
  template <class T> T name(T x, int lane, int width = 32) { return name##_sync(__activemask(), x, lane, width); }
RTKERNELS_OLD_SHUFFLE(__shfl)
RTKERNELS_OLD_SHUFFLE(__shfl_up)
RTKERNELS_OLD_SHUFFLE(__shfl_down)
RTKERNELS_OLD_SHUFFLE(__shfl_xor)
#undef RTKERNELS_OLD_SHUFFLE
