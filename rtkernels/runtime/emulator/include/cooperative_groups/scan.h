#pragma once
#include "reduce.h"

namespace cooperative_groups {

template <class T, class Operation = plus<T>>
INLINED T inclusive_scan(const coalesced_group& group, T value, Operation operation = {}) {
  return emulator::Gathered<T>(group.lanes_, value).fold((2u << lane_in_warp()) - 1, operation);
}

template <class T, class Operation = plus<T>>
INLINED T exclusive_scan(const coalesced_group& group, T value, Operation operation = {}) {
  const emulator::Gathered<T> all(group.lanes_, value);
  const unsigned before = all.present & (1u << lane_in_warp()) - 1;
  return before ? all.fold(before, operation) : T{};
}

}  // namespace cooperative_groups
