// Warp operations that see every lane's value. Part of device.h.
#pragma once

// The lanes that reach the same place in the source together. See `converge` in scheduler.cpp.
#define __activemask() emulator_active_lanes(__COUNTER__)

namespace emulator {

// Each lane's value, of any size. `present` leaves out the lanes of the mask that have exited.
template <class T> struct Gathered {
  static constexpr int WORDS = (sizeof(T) + 7) / 8;
  unsigned long long words[32][WORDS];
  unsigned present;

  INLINED Gathered(unsigned mask, T value) : present(__ballot_sync(mask, 1)) {
    unsigned long long own[WORDS] = {};
    __builtin_memcpy(own, &value, sizeof(T));
    for (int word = 0; word < WORDS; ++word) keep(word, emulator_warp_exchange(mask, own[word], false));
  }
  UNCHECKED void keep(int word, const unsigned long long* all) {
    for (int lane = 0; lane < 32; ++lane) words[lane][word] = all[lane];
  }
  T operator[](int lane) const { return *reinterpret_cast<const T*>(words[lane]); }

  // Of the present lanes among `lanes`, in order. There is at least one.
  template <class Operation> T fold(unsigned lanes, Operation operation) const {
    lanes &= present;
    T total = (*this)[__ffs(lanes) - 1];
    while (lanes &= lanes - 1) total = operation(total, (*this)[__ffs(lanes) - 1]);
    return total;
  }
  // The lanes that have the caller's bits.
  unsigned matching() const {
    unsigned lanes = 0;
    for (int lane = 0; lane < 32; ++lane) lanes |= unsigned(words[lane][0] == words[lane_in_warp()][0]) << lane;
    return lanes & present;
  }
};

}  // namespace emulator

template <class T> INLINED unsigned __match_any_sync(unsigned mask, T value) {
  return emulator::Gathered<T>(mask, value).matching();
}
template <class T> INLINED unsigned __match_all_sync(unsigned mask, T value, int* same) {
  const emulator::Gathered<T> all(mask, value);
  return (*same = all.matching() == all.present) ? mask : 0;
}

#if __CUDA_ARCH__ >= 800
#define WARP_REDUCTION(name, T, result)                                                     \
  INLINED T __reduce_##name##_sync(unsigned mask, T value) {                                \
    return emulator::Gathered<T>(mask, value).fold(mask, [](T a, T b) -> T { return result; }); \
  }
WARP_REDUCTION(add, int, unsigned(a) + b) WARP_REDUCTION(min, int, min(a, b)) WARP_REDUCTION(max, int, max(a, b))
WARP_REDUCTION(add, unsigned, a + b) WARP_REDUCTION(min, unsigned, min(a, b)) WARP_REDUCTION(max, unsigned, max(a, b))
WARP_REDUCTION(and, unsigned, a & b) WARP_REDUCTION(or, unsigned, a | b) WARP_REDUCTION(xor, unsigned, a ^ b)
#endif
