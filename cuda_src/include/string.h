#pragma once
#include <stddef.h>

constexpr size_t strlen(const char* text) {
  size_t length = 0;
  while (text[length]) ++length;
  return length;
}
constexpr int strncmp(const char* a, const char* b, size_t most) {
  for (; most && *a && *a == *b; --most) ++a, ++b;
  return most ? (unsigned char)*a - (unsigned char)*b : 0;
}
constexpr int strcmp(const char* a, const char* b) { return strncmp(a, b, ~size_t(0)); }
inline int memcmp(const void* a, const void* b, size_t count) {
  for (size_t i = 0; i < count; ++i)
    if (int difference = ((const unsigned char*)a)[i] - ((const unsigned char*)b)[i]) return difference;
  return 0;
}
inline void* memmove(void* to, const void* from, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    size_t at = to < from ? i : count - 1 - i;
    ((char*)to)[at] = ((const char*)from)[at];
  }
  return to;
}

namespace std {
using ::memcmp, ::memcpy, ::memmove, ::memset, ::strcmp, ::strlen, ::strncmp;
}
