// CUB's device-wide algorithms, which NVRTC cannot compile since they are host code. Those within a block or a warp
// are CUB's own. Ours take their scratch memory from torch, so they ask the caller for one byte.
#pragma once
#include <rtkernels/algorithms/steps.h>

#include <limits>

#define RTKERNELS_CUB(name, ...) \
  static cudaError_t name(void* scratch, size_t& bytes, __VA_ARGS__, cudaStream_t = 0, bool = false)
#define RTKERNELS_SIZE_ONLY if (!scratch) return bytes = 1, cudaSuccess

namespace cub {
#ifndef CUB_VERSION  // CUB's own headers have not been read
#define CUB_VERSION 200800
template <class T> struct DoubleBuffer {
  T* d_buffers[2] = {};
  int selector = 0;
  DoubleBuffer() {}
  DoubleBuffer(T* current, T* alternate) : d_buffers{current, alternate} {}
  T* Current() const { return d_buffers[selector]; }
  T* Alternate() const { return d_buffers[selector ^ 1]; }
};
#endif
#if !defined(CUB_MAJOR_VERSION) || CUB_MAJOR_VERSION >= 3  // which removed these
using Sum = std::plus<>;
using Equality = std::equal_to<>;
using rtkernels::steps::Max, rtkernels::steps::Min;
#endif

struct DeviceScan {
  template <class I, class O, class Op> RTKERNELS_CUB(InclusiveScan, I in, O out, Op op, int64_t count) {
    using namespace rtkernels::steps;
    RTKERNELS_SIZE_ONLY;
    using T = std::decay_t<decltype(op(in[0], in[0]))>;
    return store(count, scan<T>(count, reader(in), op), out), cudaSuccess;
  }
  template <class I, class O, class Op, class T>
  RTKERNELS_CUB(ExclusiveScan, I in, O out, Op op, T initial, int64_t count) {
    using namespace rtkernels::steps;
    RTKERNELS_SIZE_ONLY;
    using Total = std::decay_t<decltype(op(initial, in[0]))>;
    return store(count, exclusive_scan<Total>(count, reader(in), op, initial), out), cudaSuccess;
  }
  template <class I, class O> RTKERNELS_CUB(InclusiveSum, I in, O out, int64_t count) {
    return InclusiveScan(scratch, bytes, in, out, std::plus<>(), count);
  }
  template <class I, class O> RTKERNELS_CUB(ExclusiveSum, I in, O out, int64_t count) {
    return ExclusiveScan(scratch, bytes, in, out, std::plus<>(), rtkernels::steps::Item<I>(), count);
  }
};

struct DeviceReduce {
  template <class I, class O, class Op, class T> RTKERNELS_CUB(Reduce, I in, O out, int64_t count, Op op, T initial) {
    using namespace rtkernels::steps;
    RTKERNELS_SIZE_ONLY;
    using Total = std::decay_t<decltype(op(initial, in[0]))>;
    return store(1, reduce<Total>(count, reader(in), op, initial), out), cudaSuccess;
  }
  template <class I, class O> RTKERNELS_CUB(Sum, I in, O out, int64_t count) {
    return Reduce(scratch, bytes, in, out, count, std::plus<>(), rtkernels::steps::Item<O>());
  }
  template <class I, class O> RTKERNELS_CUB(Min, I in, O out, int64_t count) {
    return Reduce(scratch, bytes, in, out, count, rtkernels::steps::Min(),
                  std::numeric_limits<rtkernels::steps::Item<I>>::max());
  }
  template <class I, class O> RTKERNELS_CUB(Max, I in, O out, int64_t count) {
    return Reduce(scratch, bytes, in, out, count, rtkernels::steps::Max(),
                  std::numeric_limits<rtkernels::steps::Item<I>>::lowest());
  }
  template <class K, class U, class V, class O, class N, class Op>
  RTKERNELS_CUB(ReduceByKey, K keys, U unique, V values, O totals, N runs, Op op, int64_t count) {
    using namespace rtkernels::steps;
    RTKERNELS_SIZE_ONLY;
    auto continues = [keys](int64_t i) { return keys[i - 1] == keys[i]; };
    auto keep = [=](int64_t run, int64_t first, Item<O> total) { unique[run] = keys[first], totals[run] = total; };
    return store(1, reduce_runs<Item<O>>(count, continues, reader(values), op, keep), runs), cudaSuccess;
  }
};

struct DeviceRunLengthEncode {
  struct Ones {
    int operator[](int64_t) const { return 1; }
  };
  template <class K, class U, class O, class N>
  RTKERNELS_CUB(Encode, K keys, U unique, O lengths, N runs, int64_t count) {
    return DeviceReduce::ReduceByKey(scratch, bytes, keys, unique, Ones(), lengths, runs, std::plus<>(), count);
  }
};

struct DeviceSelect {
  template <class I, class O, class N, class Chosen>
  static cudaError_t choose(I in, O out, N kept, int64_t count, Chosen chosen) {
    using namespace rtkernels::steps;
    return store(1, select(count, chosen, [=](int64_t i, int64_t place) { out[place] = in[i]; }), kept), cudaSuccess;
  }
  template <class I, class F, class O, class N> RTKERNELS_CUB(Flagged, I in, F flags, O out, N kept, int64_t count) {
    RTKERNELS_SIZE_ONLY;
    return choose(in, out, kept, count, rtkernels::steps::reader(flags));
  }
  template <class I, class O, class N, class F> RTKERNELS_CUB(If, I in, O out, N kept, int64_t count, F holds) {
    RTKERNELS_SIZE_ONLY;
    return choose(in, out, kept, count, [=](int64_t i) { return F(holds)(in[i]); });
  }
  template <class I, class O, class N> RTKERNELS_CUB(Unique, I in, O out, N kept, int64_t count) {
    RTKERNELS_SIZE_ONLY;
    return choose(in, out, kept, count, [in](int64_t i) { return !i || !(in[i - 1] == in[i]); });
  }
};

#define RTKERNELS_SORTS(Descending, DOWN)                                                                           \
  template <class K, class V> RTKERNELS_CUB(SortPairs##Descending, const K* keys, K* sorted, const V* values, V* moved, \
                                            int64_t count, int low = 0, int high = 8 * sizeof(K)) {                 \
    RTKERNELS_SIZE_ONLY;                                                                                            \
    return sort(DOWN, keys, sorted, values, moved, count, low, high);                                               \
  }                                                                                                                 \
  template <class K> RTKERNELS_CUB(SortKeys##Descending, const K* keys, K* sorted, int64_t count, int low = 0,      \
                                   int high = 8 * sizeof(K)) {                                                      \
    return SortPairs##Descending<K, K>(scratch, bytes, keys, sorted, nullptr, nullptr, count, low, high);           \
  }                                                                                                                 \
  template <class K, class V> RTKERNELS_CUB(SortPairs##Descending, DoubleBuffer<K>& keys, DoubleBuffer<V>& values,  \
                                            int64_t count, int low = 0, int high = 8 * sizeof(K)) {                 \
    K* k = keys.Current();                                                                                          \
    return SortPairs##Descending(scratch, bytes, k, k, values.Current(), values.Current(), count, low, high);       \
  }                                                                                                                 \
  template <class K> RTKERNELS_CUB(SortKeys##Descending, DoubleBuffer<K>& keys, int64_t count, int low = 0,         \
                                   int high = 8 * sizeof(K)) {                                                      \
    return SortKeys##Descending(scratch, bytes, keys.Current(), keys.Current(), count, low, high);                  \
  }
struct DeviceRadixSort {
  template <class K, class V> static cudaError_t sort(bool down, const K* keys, K* sorted, const V* values, V* moved,
                                                      int64_t count, int low, int high) {
    using namespace rtkernels::steps;
    uint64_t mask = high > low ? ~uint64_t(0) >> (64 - std::min(high - low, 64)) << low : 0, flip = down ? mask : 0;
    auto order = order_of_bits(count, [=](int64_t i) { return (ordered_bits(keys[i]) & mask) ^ flip; });
    if (values) permute(count, order, values, moved);
    return permute(count, order, keys, sorted), cudaSuccess;
  }
  RTKERNELS_SORTS(, false)
  RTKERNELS_SORTS(Descending, true)
};
}  // namespace cub

#define CubDebugExit(call) (void)(call)
#undef RTKERNELS_SORTS
#undef RTKERNELS_SIZE_ONLY
#undef RTKERNELS_CUB
