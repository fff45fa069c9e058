#pragma once
#include <stdint.h>

#define CLOCKS_PER_SEC 1000000000

using time_t = long long;  // as in libcu++
struct tm {
  time_t since_1970;  // only `strftime` reads it
};
time_t time(time_t* result);
size_t strftime(char* buffer, size_t size, const char* format, const tm* when);
inline tm* localtime_r(const time_t* when, tm* result) { return *result = {*when}, result; }
inline int localtime_s(tm* result, const time_t* when) { return *result = {*when}, 0; }

namespace std {
using ::clock, ::clock_t, ::strftime, ::time, ::time_t, ::tm;
}
