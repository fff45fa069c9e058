#pragma once
#include "../cooperative_groups.h"

namespace cooperative_groups {

#define GROUP_OPERATION(name, result) \
  template <class T> struct name { T operator()(T a, T b) const { return result; } };
GROUP_OPERATION(plus, a + b) GROUP_OPERATION(less, b < a ? b : a) GROUP_OPERATION(greater, a < b ? b : a)
GROUP_OPERATION(bit_and, a & b) GROUP_OPERATION(bit_or, a | b) GROUP_OPERATION(bit_xor, a ^ b)

template <class T, class Operation> INLINED T reduce(const coalesced_group& group, T value, Operation operation) {
  return emulator::Gathered<T>(group.lanes_, value).fold(group.lanes_, operation);
}

}  // namespace cooperative_groups
