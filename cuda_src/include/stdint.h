#pragma once
#include <stddef.h>

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned int;
// Extensions count on Linux's `int64_t*` being a `long*`. Lone kernels get the types of libcu++ under NVRTC.
#if defined(RTKERNELS_EXTENSION) && defined(__LP64__)
using int64_t = long;
using uint64_t = unsigned long;
#define INT64_C(x) x##L
#define UINT64_C(x) x##UL
#else
using int64_t = long long;
using uint64_t = unsigned long long;
#define INT64_C(x) x##LL
#define UINT64_C(x) x##ULL
#endif
using intptr_t = int64_t;
using uintptr_t = uint64_t;
using intmax_t = int64_t;
using uintmax_t = uint64_t;

namespace std {
using ::int8_t, ::int16_t, ::int32_t, ::int64_t, ::uint8_t, ::uint16_t, ::uint32_t, ::uint64_t;
using ::intptr_t, ::uintptr_t, ::intmax_t, ::uintmax_t;
}  // namespace std

#define RTKERNELS_AT_LEAST(bits)                                                                      \
  using int_least##bits##_t = int##bits##_t;                                                          \
  using uint_least##bits##_t = uint##bits##_t;                                                        \
  using int_fast##bits##_t = int##bits##_t;                                                           \
  using uint_fast##bits##_t = uint##bits##_t;                                                         \
  namespace std {                                                                                     \
  using ::int_least##bits##_t, ::uint_least##bits##_t, ::int_fast##bits##_t, ::uint_fast##bits##_t;   \
  }
RTKERNELS_AT_LEAST(8)
RTKERNELS_AT_LEAST(32)
RTKERNELS_AT_LEAST(64)
#undef RTKERNELS_AT_LEAST

#ifndef INT32_MAX
#define INT8_MAX 127
#define INT16_MAX 32767
#define INT32_MAX 2147483647
#define INT64_MAX INT64_C(9223372036854775807)
#define INT8_MIN (-INT8_MAX - 1)
#define INT16_MIN (-INT16_MAX - 1)
#define INT32_MIN (-INT32_MAX - 1)
#define INT64_MIN (-INT64_MAX - 1)
#define UINT8_MAX 255
#define UINT16_MAX 65535
#define UINT32_MAX 4294967295U
#define UINT64_MAX UINT64_C(18446744073709551615)
#define SIZE_MAX UINT64_MAX
#define INT32_C(x) x
#define UINT32_C(x) x##U
#endif
