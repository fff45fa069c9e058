// py::array_t, which reaches a NumPy array through a tensor with the same memory.
#pragma once
#include <rtkernels/torch/pybind.h>

namespace pybind11 {
struct array : object {
  using object::object;
  enum { c_style = 1, f_style = 2, forcecast = 16 };
};

struct buffer_info {
  void* ptr;
  ssize_t itemsize, size, ndim;
  std::vector<ssize_t> shape, strides;
};

template <class T> struct unchecked_reference {
  T* items;
  const int64_t* layout;  // the sizes, and then the strides
  int64_t rank;
  template <class... I> T& operator()(I... indices) const {
    int64_t offset = 0, axis = rank;
    return ((offset += indices * layout[axis++]), ...), items[offset];
  }
  T& operator[](ssize_t i) const { return (*this)(i); }
  template <class... I> T* mutable_data(I... indices) const { return &(*this)(indices...); }
  template <class... I> const T* data(I... indices) const { return &(*this)(indices...); }
  ssize_t shape(ssize_t axis) const { return layout[axis]; }
  ssize_t ndim() const { return rank; }
};

template <class T, int FLAGS = array::forcecast> struct array_t : array {
  ::at::Tensor tensor;
  explicit array_t(rtkernels::Held* counted) : array_t(object(counted)) {}
  array_t(const object& like) {
    constexpr ::at::ScalarType type = ::at::CppTypeToScalarType<T>::value;
    object::operator=(rtkernels::ask<object>("as_array", like, type, bool(FLAGS & c_style)));
    tensor = rtkernels::ask<::at::Tensor>("tensor_of_array", object(*this));
  }
  array_t(const std::vector<ssize_t>& shape, const T* items = nullptr)
      : array_t(rtkernels::ask<object>("new_array", shape)) {
    if (items) memcpy(mutable_data(), items, nbytes());
  }
  array_t(std::initializer_list<ssize_t> shape, const T* items = nullptr)
      : array_t(std::vector<ssize_t>(shape), items) {}
  explicit array_t(ssize_t count = 0, const T* items = nullptr) : array_t({count}, items) {}

  ssize_t ndim() const { return tensor.dim(); }
  ssize_t size() const { return tensor.numel(); }
  ssize_t nbytes() const { return tensor.nbytes(); }
  ssize_t itemsize() const { return sizeof(T); }
  const ssize_t* shape() const { return tensor.sizes().data(); }
  ssize_t shape(ssize_t axis) const { return tensor.size(axis); }
  ssize_t strides(ssize_t axis) const { return tensor.stride(axis) * sizeof(T); }
  template <ssize_t = -1> unchecked_reference<T> mutable_unchecked() const {
    return {tensor.data_ptr<T>(), shape(), ndim()};
  }
  template <ssize_t = -1> unchecked_reference<T> unchecked() const { return mutable_unchecked(); }
  template <class... I> T* mutable_data(I... indices) const { return unchecked().mutable_data(indices...); }
  template <class... I> const T* data(I... indices) const { return mutable_data(indices...); }
  template <class... I> T& mutable_at(I... indices) const { return *mutable_data(indices...); }
  template <class... I> const T& at(I... indices) const { return *mutable_data(indices...); }
  buffer_info request(bool = false) const {
    buffer_info info{mutable_data(), sizeof(T), size(), ndim(), tensor.sizes().vec(), tensor.strides().vec()};
    for (ssize_t& stride : info.strides) stride *= sizeof(T);
    return info;
  }
};
}  // namespace pybind11
