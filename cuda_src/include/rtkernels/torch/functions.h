// Hands a C++ function to Python. pybind11, TORCH_LIBRARY and autograd functions all build on this.
#pragma once
#include <rtkernels/torch/tensor.h>

namespace rtkernels {
template <class Result, class... A> struct Signature {};
template <class R, class... A> Signature<R, A...> signature_of(R (*)(A...));
template <class R, class C, class... A> Signature<R, A...> signature_of_call(R (C::*)(A...));
template <class R, class C, class... A> Signature<R, A...> signature_of_call(R (C::*)(A...) const);
template <class F> decltype(signature_of_call(&F::operator())) signature_of(F);

// A method becomes a function whose first parameter is the object.
template <class F> F as_function(F f) { return f; }
template <class R, class C, class... A> auto as_function(R (C::*method)(A...)) {
  return [method](C& self, A... all) -> R { return (self.*method)(std::forward<A>(all)...); };
}
template <class R, class C, class... A> auto as_function(R (C::*method)(A...) const) {
  return [method](C& self, A... all) -> R { return (self.*method)(std::forward<A>(all)...); };
}

// An argument, from when it is read off the wire until the function returns.
template <size_t I, class A> struct Argument {
  Taken<A> item = take<A>();
  decltype(auto) get() {
    if constexpr (std::is_rvalue_reference_v<A>) return std::move(item);
    else return (item);
  }
};
template <size_t I> struct Argument<I, const char*> {
  std::string item = take<std::string>();
  const char* get() { return item.c_str(); }
};

void open_result();
template <class F, class Indices, class Result, class... A> struct Call;
template <class F, size_t... I, class Result, class... A>
struct Call<F, std::index_sequence<I...>, Result, A...> : Argument<I, A>... {
  // Python calls this, with the arguments on the wire. A call through a pointer has the CPU translate every function
  // whose parameters have the same sizes, so these have one of an odd size.
  static void run(F* f, std::array<char, 3>) {
    Call all;
    if constexpr (std::is_void_v<Result>) {
      (*f)(all.Argument<I, A>::get()...), open_result(), put_word(NONE);
    } else {
      Result result = (*f)(all.Argument<I, A>::get()...);
      open_result(), rtkernels::put(result);
    }
  }
};

template <class F, class Result, class... A> __noinline__ void put_function(F* f, Signature<Result, A...>) {
  put_words(FUNCTION, int64_t(&Call<F, std::index_sequence_for<A...>, Result, A...>::run));
  put_word(int64_t(f));
  put_words(TUPLE, 1 + sizeof...(A)), CasterOf<Result>::describe(), (CasterOf<A>::describe(), ...);
}

// Wraps a function, lambda or method as an argument of `ask`.
template <class F> struct Function { F* f; };
template <class F> auto function(F f) { return Function<decltype(as_function(f))>{new auto(as_function(f))}; }
// With no copy, for a lambda that captures nothing or is called only while it lives.
template <class F> Function<F> borrowed(F& f) { return {&f}; }
template <class F> struct Caster<Function<F>> {
  static void put(const Function<F>& function) { put_function(function.f, decltype(signature_of(*function.f))()); }
};
}  // namespace rtkernels
