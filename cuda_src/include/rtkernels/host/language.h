// What NVRTC's C++ lacks. cpp_extension/sources.py and repairs.py rewrite a user's source to use these.
#pragma once
#include <exception>
#include <rtkernels/host/wire.h>

#define RTKERNELS_PASTE(a, b) a##b
#define RTKERNELS_JOIN(a, b) RTKERNELS_PASTE(a, b)
// Heads a function that runs once, when the extension loads.
#define RTKERNELS_AT_START(name) static __attribute__((used)) void RTKERNELS_JOIN(rtkernels_start_, name)()

namespace rtkernels {
// `throw x` becomes `Throw() = x`, which binds as loosely. No handler runs: the error goes straight to Python.
struct Throw {
  template <class T> [[noreturn]] __noinline__ void operator=(const T& thrown) const {
    if constexpr (std::is_base_of_v<std::exception, T>) raise(thrown.python_kind, thrown.what());
    else if constexpr (std::is_convertible_v<const T&, std::string>) raise("", std::string(thrown).c_str());
    else raise("", "the extension threw something that is not a std::exception");
  }
};
// What a handler's parameter is bound to, since its body must still compile.
struct Uncaught {
  template <class T> operator T&() const { return *(T*)&nothing; }
};

// The memory of an array whose length is known only at run time.
struct RuntimeArray {
  size_t length, bytes = 0;
  void* items = nullptr;
  explicit RuntimeArray(size_t length) : length(length) {}
  ~RuntimeArray() { free(items); }
  template <class T> operator T*() {
    return (T*)(items = memset(malloc(length * sizeof(T)), 0, bytes = length * sizeof(T)));
  }
};

// A function's static variable, made when it is first reached.
template <class Make> auto& once(Make make) {
  static decltype(make()) made;
  return *(made ? made : made = make());
}

// Room for a variable at file scope, which a function that runs at the start then constructs.
template <class T> union Unmade {
  char none;
  std::remove_const_t<T> made_at_start;  // named within users' macros, where `value` may be a parameter
  constexpr Unmade() : none() {}
  ~Unmade() {}
};
}  // namespace rtkernels
