// pybind11's Python objects. Whatever is done to one is a call of a Python function.
#pragma once
#include <rtkernels/torch/functions.h>

#include <exception>
#include <functional>

namespace pybind11 {
struct object;
struct accessor;
using handle = object;
using ssize_t = int64_t;
using ::size_t;

// A keyword. With a value, it is a parameter's default or an argument of a call.
template <class T> struct arg_v {
  const char* name;
  T value;
};
struct arg {
  const char* name;
  constexpr explicit arg(const char* name = "") : name(name) {}
  template <class T> arg_v<T> operator=(T value) const { return {name, value}; }
  arg noconvert(bool = true) const { return *this; }
  arg none(bool = true) const { return *this; }
};
inline namespace literals {
constexpr arg operator""_a(const char* name, size_t) { return arg(name); }
}

// `name` is one of Python's built-in functions, or of its `operator` module.
template <class Result, class... A> Result builtin(const char* name, const A&... arguments) {
  return rtkernels::ask<Result>("builtin", name, arguments...);
}

struct object : rtkernels::Reference {
  using Reference::Reference;
  object() {}
  bool is_none() const { return held == &rtkernels::nothing; }
  template <class T> T cast() const { return rtkernels::ask<T>("cast", *this); }
  accessor attr(const char* name) const;
  template <class Key> accessor operator[](const Key& key) const;
  template <class... A> object operator()(const A&... all) const {
    return rtkernels::ask<object>("call", *this, all...);
  }
  template <class T> bool contains(const T& item) const { return builtin<bool>("contains", *this, item); }
  size_t size() const { return builtin<size_t>("len", *this); }
};
}  // namespace pybind11

namespace rtkernels {
template <class T> struct Caster<T, std::enable_if_t<std::is_base_of_v<pybind11::object, T>>> {
  static void describe() { put_text("object"); }
  static void put(const T& item) { put_words(HELD, int64_t(item.held)); }
  static T take() { return T(take_held()); }
};
// A keyword crosses as the tuple (..., name) or (..., name, value).
template <> struct Caster<pybind11::arg> {
  static void put(pybind11::arg keyword) { put_words(TUPLE, 2), put_word(ELLIPSIS), put_text(keyword.name); }
};
template <class T> struct Caster<pybind11::arg_v<T>> {
  static void put(const pybind11::arg_v<T>& keyword) {
    put_words(TUPLE, 3), put_word(ELLIPSIS), put_text(keyword.name), rtkernels::put(keyword.value);
  }
};
template <class R, class... A> struct Caster<std::function<R(A...)>> {
  static void describe() { put_text("object"); }
  static void put(const std::function<R(A...)>& f) { rtkernels::put(function(f)); }
  static std::function<R(A...)> take() {
    return [f = pybind11::object(take_held())](A... all) { return ask<R>("call", f, all...); };
  }
};
}  // namespace rtkernels

namespace pybind11 {
template <class T> object cast(const T& value) { return rtkernels::ask<object>("cast", value); }
template <class T, class O, class = std::enable_if_t<!std::is_base_of_v<object, T> && std::is_convertible_v<O, object>>>
T cast(O item) { return object(item).cast<T>(); }

// An attribute or item, which is read only when it is used, so that it can also be assigned to.
struct accessor {
  object owner, key;
  const char *getter, *setter;
  operator object() const { return builtin<object>(getter, owner, key); }
  template <class T> void operator=(const T& value) const { builtin<void>(setter, owner, key, value); }
  template <class T> T cast() const { return builtin<T>(getter, owner, key); }
  accessor attr(const char* name) const { return object(*this).attr(name); }
  template <class Key> accessor operator[](const Key& item) const { return object(*this)[item]; }
  template <class... A> object operator()(const A&... all) const { return object(*this)(all...); }
  bool is_none() const { return object(*this).is_none(); }
};
inline accessor object::attr(const char* name) const { return {*this, pybind11::cast(name), "getattr", "setattr"}; }
template <class Key> accessor object::operator[](const Key& key) const {
  return {*this, rtkernels::ask<object>("cast", key), "getitem", "setitem"};
}

struct none : object {
  using object::object;
};
#define RTKERNELS_PYTHON_TYPE(name, type)                                            \
  explicit name(rtkernels::Held* counted) : object(counted) {}                       \
  name() : object(builtin<object>(type)) {}                                          \
  name(const object& other) : object(rtkernels::ask<object>("as_type", type, other)) {} \
  name(const accessor& other) : name(object(other)) {}
struct iterator {
  const object* items;
  size_t at;
  object operator*() const { return (*items)[at]; }
  void operator++() { ++at; }
  bool operator!=(iterator other) const { return at != other.at; }
};
struct list : object {
  RTKERNELS_PYTHON_TYPE(list, "list")
  template <class T> void append(const T& item) const { attr("append")(item); }
  iterator begin() const { return {this, 0}; }
  iterator end() const { return {this, size()}; }
};
struct tuple : object {
  RTKERNELS_PYTHON_TYPE(tuple, "tuple")
  iterator begin() const { return {this, 0}; }
  iterator end() const { return {this, size()}; }
};
struct dict : object {
  RTKERNELS_PYTHON_TYPE(dict, "dict")
  template <class... T> dict(const arg_v<T>&... items) : object(builtin<object>("dict", items...)) {}
};
struct str : object {
  RTKERNELS_PYTHON_TYPE(str, "str")
  str(const char* text) : object(pybind11::cast(text)) {}
  str(const std::string& text) : object(pybind11::cast(text)) {}
  operator std::string() const { return cast<std::string>(); }
};
#undef RTKERNELS_PYTHON_TYPE
using function = object;

inline size_t len(const object& item) { return item.size(); }
inline bool hasattr(const object& item, const char* name) { return builtin<bool>("hasattr", item, name); }
template <class... A> tuple make_tuple(const A&... items) { return pybind11::cast(std::make_tuple(items...)); }
template <class... A> void print(const A&... items) { builtin<void>("print", items...); }

RTKERNELS_ERROR(value_error, std::runtime_error, "ValueError")
RTKERNELS_ERROR(type_error, std::runtime_error, "TypeError")
RTKERNELS_ERROR(index_error, std::runtime_error, "IndexError")
}  // namespace pybind11

template <> struct rtkernels::Caster<pybind11::accessor> {
  // Reading it is a request, which must not start in the middle of another. So Python reads it.
  static void put(const pybind11::accessor& item) {
    put_word(ACCESSOR), put_text(item.getter), rtkernels::put(item.owner), rtkernels::put(item.key);
  }
};
