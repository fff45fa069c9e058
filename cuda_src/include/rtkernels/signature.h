// Makes the compiler write a kernel's parameter types into the PTX as text, for lab/_compiled.py to read.
#pragma once

namespace rtkernels::lab {
template <class Type, int Size, int Alignment> struct Passed {};
template <class... Each> struct Parameters {};

// Spells out Type with every typedef, macro and template argument resolved.
template <class Type> constexpr auto& spelling() { return __PRETTY_FUNCTION__; }

template <class Type, bool = __is_enum(Type)> struct NumberOf { using type = Type; };
template <class Type> struct NumberOf<Type, true> { using type = __underlying_type(Type); };

template <class Kernel> struct Signature;
template <class... Types> struct Signature<void (*)(Types...)> {
  using All = Parameters<Passed<typename NumberOf<Types>::type, sizeof(Types), alignof(Types)>...>;
  char text[sizeof(spelling<All>())] = {};
  constexpr Signature() {
    for (unsigned i = 0; i < sizeof(text); ++i) text[i] = spelling<All>()[i];
  }
};
}  // namespace rtkernels::lab
