// How containers and torch's small values cross to Python and back. See host/wire.h.
#pragma once
#include <rtkernels/torch/options.h>

#include <tuple>

namespace rtkernels {
template <class... T> void describe_as(const char* kind) {
  put_words(TUPLE, 1 + sizeof...(T)), put_text(kind), (CasterOf<T>::describe(), ...);
}
template <class T> decltype(auto) take() { return Caster<std::decay_t<T>>::take(); }
// What holds an argument during a call. It is `T` itself, unless that only points to its content.
template <class T> using Taken = decltype(take<T>());

template <class T> struct ListCaster {
  static void describe() { describe_as<T>("list"); }
  template <class Items> __noinline__ static void put(const Items& items) {
    put_words(LIST, items.size());
#pragma unroll 1
    for (const T& item : items) rtkernels::put(item);
  }
  __noinline__ static std::vector<T> take() {
    std::vector<T> items;
#pragma unroll 1
    for (int64_t count = take_word(); count--;) items.push_back(rtkernels::take<T>());
    return items;
  }
};
template <class T> struct Caster<std::vector<T>> : ListCaster<T> {};
template <class T> struct Caster<at::ArrayRef<T>> : ListCaster<T> {};
template <class T, size_t N> struct Caster<std::array<T, N>> : ListCaster<T> {
  static void describe() { put_words(TUPLE, 3), put_text("array"), Caster<T>::describe(), put_words(INT, N); }
  static std::array<T, N> take() {
    std::array<T, N> items;
    for (T& item : items) item = rtkernels::take<T>();
    return items;
  }
};

template <class... T> struct Caster<std::tuple<T...>> {
  static void describe() { describe_as<T...>("tuple"); }
  static void put(const std::tuple<T...>& items) {
    put_words(TUPLE, sizeof...(T)), std::apply([](auto&... item) { (rtkernels::put(item), ...); }, items);
  }
  static std::tuple<T...> take() { return std::tuple<T...>{rtkernels::take<T>()...}; }
};
template <class A, class B> struct Caster<std::pair<A, B>> : Caster<std::tuple<A, B>> {
  static std::pair<A, B> take() { return {rtkernels::take<A>(), rtkernels::take<B>()}; }
};

template <class T> struct Caster<std::optional<T>> {
  static void describe() { describe_as<T>("optional"); }
  static void put(const std::optional<T>& item) { item ? rtkernels::put(*item) : put_word(NONE); }
  static std::optional<std::decay_t<Taken<T>>> take() {
    if (!take_word()) return std::nullopt;
    return rtkernels::take<T>();
  }
};
template <> struct Caster<std::nullopt_t> : Caster<Value> {};

template <> struct Caster<at::ScalarType> : Caster<Value> {
  static void describe() { put_text("dtype"); }
  static at::ScalarType take() { return at::ScalarType(take_word()); }
};
template <> struct Caster<at::MemoryFormat> : Caster<Value> {
  static void describe() { put_text("memory_format"); }
  static at::MemoryFormat take() { return at::MemoryFormat(take_word()); }
};
template <> struct Caster<at::Device> : Caster<Value> {
  static void describe() { put_text("device"); }
  static at::Device take() { return at::Device{at::DeviceType(take_word()), int(take_word())}; }
};
template <> struct Caster<at::Scalar> : Caster<Value> {
  static void describe() { put_text("Scalar"); }
  static at::Scalar take() {
    at::Scalar number;
    return number.value.tag = take_word(), number.value.first = take_word(), number;
  }
};
template <class H> struct Caster<H, std::enable_if_t<at::is_reduced_floating_point_v<H>>> : Caster<float> {};
}  // namespace rtkernels
