// The parts of C's library that only host code can use.
#pragma once
#include <rtkernels/host/wire.h>
#include <time.h>

#include <string>

struct FILE;
#define stdout ((FILE*)1)
#define stderr ((FILE*)2)
#define RAND_MAX 2147483647

namespace rtkernels {
template <class T> Value printable(T x) {
  if constexpr (std::is_convertible_v<T, const char*>) return (const char*)x;
  else if constexpr (std::is_pointer_v<T> || std::is_enum_v<T>) return int64_t(x);
  else if constexpr (std::is_arithmetic_v<T>) return x;
  else return double(x);
}
std::string formatted(const char* format, std::initializer_list<Value> values);
int print(FILE* file, const std::string& text);
int print(char* buffer, size_t size, const std::string& text);
}  // namespace rtkernels

template <class... A> int fprintf(FILE* file, const char* format, A... values) {
  return rtkernels::print(file, rtkernels::formatted(format, {rtkernels::printable(values)...}));
}
template <class... A> int snprintf(char* buffer, size_t size, const char* format, A... values) {
  return rtkernels::print(buffer, size, rtkernels::formatted(format, {rtkernels::printable(values)...}));
}
template <class... A> int sprintf(char* buffer, const char* format, A... values) {
  return snprintf(buffer, SIZE_MAX, format, values...);
}
inline int fputs(const char* text, FILE* file) { return rtkernels::print(file, text); }
inline int puts(const char* text) { return printf("%s\n", text); }
inline int fflush(FILE*) { return 0; }
inline char* strcpy(char* to, const char* from) { return (char*)memcpy(to, from, strlen(from) + 1); }

[[noreturn]] void exit(int status);
[[noreturn]] void abort();
void* calloc(size_t count, size_t size);
void* realloc(void* block, size_t size);
char* getenv(const char* name);
int atoi(const char* text);
double atof(const char* text);
int rand();
void srand(unsigned seed);

namespace std {
using ::abort, ::atof, ::atoi, ::calloc, ::exit, ::fflush, ::FILE, ::fprintf, ::fputs, ::getenv, ::puts, ::rand;
using ::realloc, ::snprintf, ::sprintf, ::srand, ::strcpy;
[[noreturn]] inline void terminate() { abort(); }
}  // namespace std
