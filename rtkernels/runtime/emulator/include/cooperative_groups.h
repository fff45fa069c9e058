// Blocks, and groups within a warp. A group of the second kind is its mask of lanes.
#pragma once

namespace cooperative_groups {

class thread_group {
 public:
  unsigned lanes_;  // 0 for the whole block

  explicit thread_group(unsigned lanes) : lanes_(lanes) {}
  INLINED void sync() const { lanes_ ? __syncwarp(lanes_) : __syncthreads(); }
  unsigned num_threads() const { return lanes_ ? __popc(lanes_) : blockDim.x * blockDim.y * blockDim.z; }
  unsigned size() const { return num_threads(); }
  unsigned thread_rank() const {
    if (lanes_) return __popc(lanes_ & (1u << lane_in_warp()) - 1);
    return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
  }
};

struct thread_block : thread_group {
  thread_block() : thread_group(0) {}
  static dim3 group_index() { return blockIdx; }
  static dim3 thread_index() { return threadIdx; }
  static dim3 dim_threads() { return blockDim; }
  static dim3 group_dim() { return blockDim; }
};
inline thread_block this_thread_block() { return {}; }

// It has no sync(), since blocks run one after another.
struct grid_group {
  static dim3 block_index() { return blockIdx; }
  static dim3 dim_blocks() { return gridDim; }
  static unsigned long long block_rank() { return blockIdx.x + gridDim.x * (blockIdx.y + 1ull * gridDim.y * blockIdx.z); }
  static unsigned long long num_blocks() { return 1ull * gridDim.x * gridDim.y * gridDim.z; }
  static unsigned long long thread_rank() { return block_rank() * thread_block().size() + thread_block().thread_rank(); }
  static unsigned long long num_threads() { return num_blocks() * thread_block().size(); }
  static unsigned long long size() { return num_threads(); }
};
inline grid_group this_grid() { return {}; }

class coalesced_group : public thread_group {
  unsigned meta_rank, meta_size;

  // From a bit for each lane of the warp to a bit for each member.
  unsigned by_rank(unsigned bits) const {
    unsigned packed = 0;
    for (unsigned rank = 0; rank < size(); ++rank) packed |= (bits >> lane_of(rank) & 1) << rank;
    return packed;
  }
  template <class T> INLINED T from_rank(T value, unsigned rank) const {
    return emulator::Gathered<T>(lanes_, value)[lane_of(rank < size() ? rank : thread_rank())];
  }

 public:
  explicit coalesced_group(unsigned lanes, unsigned rank = 0, unsigned count = 1)
      : thread_group(lanes), meta_rank(rank), meta_size(count) {}
  int lane_of(unsigned rank) const {
    unsigned rest = lanes_;
    while (rank--) rest &= rest - 1;
    return __ffs(rest) - 1;
  }
  unsigned meta_group_rank() const { return meta_rank; }
  unsigned meta_group_size() const { return meta_size; }
  template <class T> INLINED T shfl(T value, unsigned rank) const { return from_rank(value, rank % size()); }
  template <class T> INLINED T shfl_down(T value, unsigned delta) const { return from_rank(value, thread_rank() + delta); }
  template <class T> INLINED T shfl_up(T value, unsigned delta) const { return from_rank(value, thread_rank() - delta); }
  template <class T> INLINED T shfl_xor(T value, unsigned flip) const { return from_rank(value, thread_rank() ^ flip); }
  INLINED int any(int vote) const { return __any_sync(lanes_, vote); }
  INLINED int all(int vote) const { return __all_sync(lanes_, vote); }
  INLINED unsigned ballot(int vote) const { return by_rank(__ballot_sync(lanes_, vote)); }
  template <class T> INLINED unsigned match_any(T value) const { return by_rank(__match_any_sync(lanes_, value)); }
  template <class T> INLINED unsigned match_all(T value, int& same) const {
    return by_rank(__match_all_sync(lanes_, value, &same));
  }
};
// A macro, so that each place in the source has its own `__activemask()`.
#define coalesced_threads() coalesced_group(__activemask())

inline coalesced_group tiled_partition(const thread_group& parent, unsigned size) {
  const coalesced_group within(parent.lanes_ ? parent.lanes_ : ~0u);
  assert(size && size <= 32 && !(size & size - 1));
  unsigned lanes = 0;
  for (unsigned first = within.thread_rank() & -size, rank = first; rank < min(first + size, within.size()); ++rank)
    lanes |= 1u << within.lane_of(rank);
  return coalesced_group(lanes, parent.thread_rank() / size, (parent.size() + size - 1) / size);
}
template <class Label> INLINED coalesced_group labeled_partition(const coalesced_group& parent, Label label) {
  return coalesced_group(__match_any_sync(parent.lanes_, label));
}
INLINED coalesced_group binary_partition(const coalesced_group& parent, bool side) { return labeled_partition(parent, side); }

template <unsigned Size, class Parent = void> struct thread_block_tile : coalesced_group {
  static_assert(Size <= 32, "the emulator lacks tiles of more than a warp");
  explicit thread_block_tile(const coalesced_group& group) : coalesced_group(group) {}
  template <class Other> thread_block_tile(const thread_block_tile<Size, Other>& tile) : coalesced_group(tile) {}
  static constexpr unsigned num_threads() { return Size; }
  static constexpr unsigned size() { return Size; }
};
template <unsigned Size, class Parent> thread_block_tile<Size, Parent> tiled_partition(const Parent& parent) {
  return thread_block_tile<Size, Parent>(tiled_partition(parent, Size));
}
inline thread_block_tile<1> this_thread() { return tiled_partition<1>(thread_block()); }

template <class Group> INLINED void sync(const Group& group) { group.sync(); }

}  // namespace cooperative_groups
