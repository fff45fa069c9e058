// PYBIND11_MODULE, with its functions, classes and enums. cpp_extension/bindings.py builds them in Python.
#pragma once
#include <rtkernels/torch/pybind_objects.h>

namespace rtkernels {
// Python knows a bound class or enum by the address of this.
template <class T> char identity_of;
template <class T> int64_t identity() { return int64_t(&identity_of<std::remove_const_t<T>>); }
template <class T> T copy_or_move(const T& result) {
  if constexpr (std::is_copy_constructible_v<T>) return result;
  else return std::move(const_cast<T&>(result));
}

// Any type with no caster of its own must have been bound, which Python checks when it first meets one.
template <class T, class> struct Caster {
  static void describe() {
    put_words(TUPLE, 2), put_text(std::is_enum_v<T> ? "enum" : "class"), put_words(INT, identity<T>());
  }
  static void put_owned(std::shared_ptr<T> owner) {
    if (!owner) return put_word(NONE);
    put_words(INSTANCE, identity<T>()), put_words(int64_t(owner.get()), int64_t(new std::shared_ptr<void>(owner)));
  }
  static void put(const T& item) {
    if constexpr (std::is_enum_v<T>) put_words(ENUM, identity<T>()), put_word(int64_t(item));
    else put_owned(std::make_shared<T>(copy_or_move(item)));
  }
  static decltype(auto) take() {
    if constexpr (std::is_enum_v<T>) return T(take_word());
    else return *take_shared().get();
  }
  static std::shared_ptr<T> take_shared() {
    T* item = (T*)take_word();
    return {*(std::shared_ptr<void>*)take_word(), item};
  }
};
template <class T> struct Caster<std::shared_ptr<T>> : Caster<T> {
  static void put(const std::shared_ptr<T>& owner) { Caster<T>::put_owned(owner); }
  static std::shared_ptr<T> take() { return Caster<T>::take_shared(); }
};
template <class T> struct Caster<std::unique_ptr<T>> : Caster<T> {
  static void put(const std::unique_ptr<T>& owner) { Caster<T>::put_owned(copy_or_move(owner)); }
};
// Python owns what a function returns by pointer, as under pybind11's default policy.
template <class T> struct Caster<T*, std::enable_if_t<std::is_class_v<T>>> : Caster<std::remove_const_t<T>> {
  static void put(T* item) { Caster<T>::put_owned(std::shared_ptr<T>(item)); }
  static T* take() { return &Caster<std::remove_const_t<T>>::take(); }
};
}  // namespace rtkernels

namespace pybind11 {
// These change nothing here: Python's lock is free while translated code runs, and results are copies.
struct gil_scoped_release {};
struct gil_scoped_acquire {};
struct ignored_option {};
template <class...> using call_guard = ignored_option;
template <size_t, size_t> using keep_alive = ignored_option;
using arithmetic = ignored_option;
using module_local = ignored_option;
using dynamic_attr = ignored_option;
using kw_only = ignored_option;
using pos_only = ignored_option;
using is_operator = ignored_option;
namespace return_value_policy {
constexpr ignored_option automatic, copy, move, take_ownership;
}

template <class... A> struct overload_cast_t {
  template <class R> constexpr auto operator()(R (*f)(A...)) const { return f; }
  template <class R, class C> constexpr auto operator()(R (C::*f)(A...)) const { return f; }
  template <class R, class C> constexpr auto operator()(R (C::*f)(A...) const, std::true_type) const { return f; }
};
template <class... A> constexpr overload_cast_t<A...> overload_cast;
constexpr std::true_type const_;

// `kind` is "function", "method", "static", "constructor" or "property".
template <class F, class... Options>
void define(const object& owner, const char* kind, const char* name, F f, const Options&... options) {
  rtkernels::ask("define", owner, kind, name, rtkernels::function(f), options...);
}

struct module_ : object {
  using object::object;
  template <class F, class... Options> module_& def(const char* name, F f, const Options&... options) {
    return define(*this, "function", name, f, options...), *this;
  }
  accessor doc() const { return attr("__doc__"); }
  module_ def_submodule(const char* name, const char* = "") {
    return rtkernels::ask<module_>("submodule", *this, name);
  }
  static module_ import(const char* name) { return rtkernels::ask<module_>("import_module", name); }
};
using module = module_;

template <class... A> struct constructor {};
template <class... A> constructor<A...> init() { return {}; }
template <class F> struct factory { F make; };
template <class F> factory<F> init(F make) { return {make}; }

template <class T, class... Holder> struct class_ : object {
  template <class... Options> class_(const object& owner, const char* name, const Options&...) {
    auto dispose = rtkernels::function([](int64_t owner) { delete (std::shared_ptr<void>*)owner; });
    object::operator=(rtkernels::ask<object>("define_class", owner, name, rtkernels::identity<T>(), dispose));
  }
  template <class F, class... Options> class_& def(const char* name, F f, const Options&... options) {
    return define(*this, "method", name, f, options...), *this;
  }
  template <class F, class... Options> class_& def(factory<F> factory, const Options&... options) {
    return define(*this, "constructor", "__init__", factory.make, options...), *this;
  }
  template <class... A, class... Options> class_& def(constructor<A...>, const Options&... options) {
    return def(init([](A... all) {
      if constexpr (std::is_constructible_v<T, A...>) return new T(all...);
      else return new T{all...};
    }), options...);
  }
  template <class F, class... Options> class_& def_static(const char* name, F f, const Options&... options) {
    return define(*this, "static", name, f, options...), *this;
  }
  template <class Get, class... Options> class_& def_property_readonly(const char* name, Get get, const Options&...) {
    return define(*this, "property", name, get), *this;
  }
  template <class Get, class Set> class_& def_property(const char* name, Get get, Set set, const char* = "") {
    return def_property_readonly(name, get).def_property_readonly(name, set);
  }
  template <class Field> class_& def_readonly(const char* name, Field T::*field, const char* = "") {
    return def_property_readonly(name, [field](T& self) { return self.*field; });
  }
  template <class Field> class_& def_readwrite(const char* name, Field T::*field, const char* = "") {
    return def_readonly(name, field).def_property_readonly(name, [field](T& self, Field to) { self.*field = to; });
  }
};

template <class T> struct enum_ : object {
  object owner;
  template <class... Options> enum_(const object& owner, const char* name, const Options&...)
      : object(rtkernels::ask<object>("define_enum", owner, name, rtkernels::identity<T>())), owner(owner) {}
  enum_& value(const char* name, T member, const char* = "") {
    return rtkernels::ask("define_member", object(*this), name, int64_t(member)), *this;
  }
  enum_& export_values() { return rtkernels::ask("export_members", object(*this), owner), *this; }
};
}  // namespace pybind11
namespace py = pybind11;

template <> struct rtkernels::Caster<py::ignored_option> {
  static void put(py::ignored_option) {}
};
namespace at {
template <class F> F wrap_pybind_function(F f) { return f; }
struct CustomClassHolder {};
}  // namespace at

#define PYBIND11_MODULE(name, m, ...)                                  \
  static void fill_module(pybind11::module_&);                         \
  RTKERNELS_AT_START(module) {                                         \
    auto module = rtkernels::ask<pybind11::module_>("this_module");    \
    fill_module(module);                                               \
  }                                                                    \
  static void fill_module(pybind11::module_& m)
