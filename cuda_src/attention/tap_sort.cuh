// A block's counting sort of taps, in shared memory, which brings those of one pixel together.
// A tap's bucket is its place in a small window that wraps round. Two pixels in one bucket cost only speed.
#include "common.cuh"

template <int PER_THREAD> class SortedTaps {
  static constexpr int CAPACITY = THREADS * PER_THREAD, BUCKETS = 2 * THREADS;
  // Four spare entries after every 32 put the runs that a warp's groups read in different banks.
  static constexpr int PADDED = CAPACITY + CAPACITY / 8;
  static DEVICE unsigned padded(unsigned place) { return place + place / 32 * 4; }

  template <class T> using Own = Pack<T, PER_THREAD>;
  template <class T> using Entries = Own<T>[PADDED / PER_THREAD];
  template <class T> static DEVICE T& entry(Entries<T>& entries, unsigned place) {
    return reinterpret_cast<T*>(entries)[padded(place)];
  }

  Entries<real> weights;
  Entries<int> pixels;
  Entries<unsigned char> queries;
  Pack<int, 2> counts[THREADS];
  Pack<unsigned short, 2> starts[THREADS];
  int total;

  // The warps take their ranges in any order.
  DEVICE void turn_counts_into_starts() {
    const Pack<int, 2> own = counts[threadIdx.x];
    counts[threadIdx.x] = {};
    int end = own.at[0] + own.at[1];
#pragma unroll
    for (int step = 1; step < 32; step *= 2) {
      const int before = __shfl_up_sync(WHOLE_WARP, end, step);
      if (threadIdx.x % 32 >= step) end += before;
    }
    end += __shfl_sync(WHOLE_WARP, threadIdx.x % 32 == 31 ? atomicAdd(&total, end) : 0, 31);
    starts[threadIdx.x] = {(unsigned short)(end - own.at[1] - own.at[0]), (unsigned short)(end - own.at[1])};
  }

 public:
  struct Taps {
    Own<real> weight;
    Own<int> pixel;  // -1 for no tap
    Own<unsigned char> query;
  };

  static DEVICE int bucket_of(int x, int y) { return (unsigned(x) % 32 + unsigned(y) * 32) % BUCKETS; }

  // Before the first sort, and a barrier.
  DEVICE void reset() {
    counts[threadIdx.x] = {};
    if (threadIdx.x == 0) total = 0;
  }

  // Every thread calls it. It first waits until all have done with the sort before.
  DEVICE void sort(const Taps& own, const int (&buckets)[PER_THREAD]) {
    int ranks[PER_THREAD];
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i)
      ranks[i] = own.pixel.at[i] >= 0 ? atomicAdd(reinterpret_cast<int*>(counts) + buckets[i], 1) : 0;
    __syncthreads();
    turn_counts_into_starts();
    __syncthreads();
    const int taps = total;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
      const auto put = [&](int place, int pixel, real weight) {
        entry<int>(pixels, place) = pixel, entry<real>(weights, place) = weight;
        entry<unsigned char>(queries, place) = own.query.at[i];
      };
      if (own.pixel.at[i] >= 0)
        put(reinterpret_cast<unsigned short*>(starts)[buckets[i]] + ranks[i], own.pixel.at[i], own.weight.at[i]);
      if (i * THREADS + threadIdx.x >= taps) put(i * THREADS + threadIdx.x, -1, 0);
    }
    __syncthreads();
    if (threadIdx.x == 0) total = 0;
  }

  // The sorted taps, in THREADS parts. Those that are no taps come last.
  DEVICE Taps operator[](unsigned part) const {
    const unsigned at = padded(part * PER_THREAD) / PER_THREAD;
    return {weights[at], pixels[at], queries[at]};
  }
};
