// Takes the place of <cuda/std/cstdint> in an extension, whose int64_t is `long` as it is under g++.
#pragma once
#include <stdint.h>

#include <cuda/std/climits>
#include <cuda/std/version>

#define UINTPTR_MAX UINT64_MAX
#define INTMAX_MAX INT64_MAX
#define PTRDIFF_MAX INT64_MAX

namespace cuda::std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::intptr_t, ::uintptr_t, ::intmax_t, ::uintmax_t;
using ::int_least8_t, ::int_least32_t, ::int_least64_t, ::uint_least8_t, ::uint_least32_t, ::uint_least64_t;
using ::int_fast8_t, ::int_fast32_t, ::int_fast64_t, ::uint_fast8_t, ::uint_fast32_t, ::uint_fast64_t;
using int_fast16_t = int16_t;
using uint_fast16_t = uint16_t;
using int_least16_t = int16_t;
using uint_least16_t = uint16_t;
}  // namespace cuda::std
