#pragma once
// libcu++ defines many of our macros again, with the same values in other words.
#pragma nv_diag_suppress 47

#ifndef offsetof
#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
#endif

namespace std {
using ::ptrdiff_t, ::size_t;
using nullptr_t = decltype(nullptr);
enum class byte : unsigned char {};
}  // namespace std
