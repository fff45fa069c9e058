// torch::autograd::Function. Each one is run by a Python function of the same shape, in cpp_extension/autograd.py.
#pragma once
#include <rtkernels/torch/pybind_objects.h>

namespace at {
// Whatever is kept in `saved_data`.
struct IValue : pybind11::object {
  using object::object;
  template <class T> IValue(const T& value) : object(rtkernels::ask<object>("cast", value)) {}
  template <class T> T to() const { return cast<T>(); }
  int64_t toInt() const { return to<int64_t>(); }
  int64_t toSymInt() const { return toInt(); }
  double toDouble() const { return to<double>(); }
  bool toBool() const { return to<bool>(); }
  bool isNone() const { return is_none(); }
  Scalar toScalar() const { return to<Scalar>(); }
  Tensor toTensor() const { return to<Tensor>(); }
  ScalarType toScalarType() const { return to<ScalarType>(); }
  Device toDevice() const { return to<Device>(); }
  std::string toStringRef() const { return to<std::string>(); }
  std::vector<int64_t> toIntVector() const { return to<std::vector<int64_t>>(); }
  std::vector<int64_t> toIntList() const { return toIntVector(); }
  std::vector<IValue> toList() const { return to<std::vector<IValue>>(); }
  template <class T> optional<T> toOptional() const { return to<optional<T>>(); }
};
}  // namespace at

namespace torch::autograd {
using Variable = Tensor;
using variable_list = std::vector<Tensor>;
using tensor_list = variable_list;
using at::AutoGradMode, at::GradMode;
inline Tensor make_variable(const Tensor& data, bool requires_grad = false) {
  return data.data().requires_grad_(requires_grad);
}

struct AutogradContext {
  pybind11::object context;
  struct SavedData {
    pybind11::object items;
    struct Entry : IValue {
      pybind11::accessor place;
      template <class T> void operator=(const T& value) const { place = value; }
    };
    Entry operator[](const char* key) const { return {items.attr("get")(key), items[key]}; }
  } saved_data;

  explicit AutogradContext(pybind11::object context) : context(context), saved_data{context.attr("saved_data")} {}
  void save_for_backward(const variable_list& tensors) {
    rtkernels::ask("tell_context", context, "save_for_backward", tensors);
  }
  void mark_dirty(const variable_list& tensors) { rtkernels::ask("tell_context", context, "mark_dirty", tensors); }
  void mark_non_differentiable(const variable_list& tensors) {
    rtkernels::ask("tell_context", context, "mark_non_differentiable", tensors);
  }
  void set_materialize_grads(bool on) { context.attr("set_materialize_grads")(on); }
  variable_list get_saved_variables() const { return context.attr("saved_tensors").cast<variable_list>(); }
  bool needs_input_grad(size_t tensor) const { return context.attr("needed")[tensor].cast<bool>(); }
};

template <class Derived> struct Function {
  template <class... A> static auto apply(A&&... arguments) {
    using Result = decltype(Derived::forward(nullptr, arguments...));
    // Python calls this at once, so it can refer to the arguments. It is shown only those that are tensors.
    auto forward = [&](pybind11::object context) {
      AutogradContext own(context);
      return Derived::forward(&own, arguments...);
    };
    auto backward = [](pybind11::object context, variable_list gradients) {
      AutogradContext own(context);
      return Derived::backward(&own, gradients);
    };
    auto inputs = std::make_tuple(tensors_of(arguments)...);
    return rtkernels::ask<Result>("apply_function", rtkernels::borrowed(forward), rtkernels::borrowed(backward),
                                  inputs);
  }

 private:
  template <class T> static auto tensors_of(const T& argument) {
    if constexpr (std::__is_one_of<T, Tensor, optional<Tensor>, TensorList>) return argument;
    else return nullopt;
  }
};
}  // namespace torch::autograd
