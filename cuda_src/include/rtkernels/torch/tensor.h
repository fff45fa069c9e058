// at::Tensor, which refers to a Python tensor. It answers questions about its shape by itself, in
// library/tensor.cpp, and forwards everything else to torch.
#pragma once
#include <ATen/core/TensorAccessor.h>
#include <rtkernels/torch/casters.h>

// cpp_extension/declarations.py makes RTKERNELS_METHODS and RTKERNELS_FUNCTIONS, of the operators that a source names.

namespace at {
class Tensor;
using TensorBase = Tensor;
using TensorList = ArrayRef<Tensor>;
using Operand = const rtkernels::Value&;

namespace indexing {
constexpr nullopt_t None = nullopt;
constexpr rtkernels::Value Ellipsis(rtkernels::ELLIPSIS);
struct Slice {
  rtkernels::Value value;
  Slice(optional<int64_t> start = None, optional<int64_t> stop = None, optional<int64_t> step = None)
      : value(rtkernels::SLICE, start.value_or(0), stop.value_or(INT64_MAX), step.value_or(1)) {}
  rtkernels::Value to_value() const { return value; }
};
struct TensorIndex {
  rtkernels::Value value;
  rtkernels::Reference tensor;
  template <class T> TensorIndex(const T& index) : value(index) {
    if constexpr (std::is_same_v<T, Tensor>) tensor = index;
  }
  rtkernels::Value to_value() const { return value; }
  static constexpr rtkernels::Tag list_tag = rtkernels::VALUES;
};
}  // namespace indexing

class Tensor : public rtkernels::Reference {
  void* checked_data(ScalarType type, int64_t rank = -1, bool small = false) const;
  Tensor& self() const { return const_cast<Tensor&>(*this); }
  template <class Result> Result attribute(const char* name) const {
    return rtkernels::ask<Result>("attribute", *this, name);
  }

 public:
  using Reference::Reference;
  Tensor() {}
  Tensor(const Tensor&) = default;
  Tensor& operator=(const Tensor& other) & = default;
  // Assigning to a temporary, as in x[0] = 1, writes its elements.
  Tensor& operator=(const Tensor& other) && { return index_put_({indexing::Ellipsis}, other); }
  Tensor& operator=(const Scalar& number) && { return index_put_({indexing::Ellipsis}, number); }

  bool defined() const { return held != &rtkernels::nothing; }
  void reset() { *this = Tensor(); }
  bool is_same(const Tensor& other) const { return held == other.held; }
  int64_t dim() const;
  int64_t ndimension() const { return dim(); }
  int64_t size(int64_t axis) const;
  int64_t stride(int64_t axis) const;
  IntArrayRef sizes() const { return IntArrayRef(held->shape, dim()); }
  IntArrayRef strides() const { return IntArrayRef(held->shape + dim(), dim()); }
  int64_t numel() const;
  int64_t sym_size(int64_t axis) const { return size(axis); }
  IntArrayRef sym_sizes() const { return sizes(); }
  int64_t sym_numel() const { return numel(); }
  bool is_contiguous(MemoryFormat format = MemoryFormat::Contiguous) const;
  bool is_non_overlapping_and_dense() const;
  MemoryFormat suggest_memory_format(bool exact = false) const;
  Tensor contiguous(MemoryFormat format = MemoryFormat::Contiguous) const;
  int64_t storage_offset() const { return rtkernels::ask<int64_t>("call_method", *this, "storage_offset"); }

  ScalarType scalar_type() const;
  TypeMeta dtype() const { return {scalar_type()}; }
  int64_t element_size() const { return elementSize(scalar_type()); }
  size_t itemsize() const { return element_size(); }
  size_t nbytes() const { return numel() * element_size(); }
  bool is_floating_point() const { return isFloatingType(scalar_type()); }
  bool is_complex() const { return isComplexType(scalar_type()); }
  Device device() const;
  int get_device() const { return device().index(); }
  bool is_cuda() const { return device().is_cuda(); }
  bool is_cpu() const { return device().is_cpu(); }
  // Python refuses to pass tensors of these kinds.
  bool is_sparse() const { return false; }
  bool is_meta() const { return false; }
  bool is_mps() const { return false; }
  bool is_xpu() const { return false; }
  bool is_quantized() const { return false; }
  bool has_storage() const { return defined(); }
  Layout layout() const { return kStrided; }
  TensorOptions options() const;
  Type type() const { return options(); }
  std::string toString() const { return type().toString(); }

  void* data_ptr() const;
  void* mutable_data_ptr() const { return data_ptr(); }
  const void* const_data_ptr() const { return data_ptr(); }
  template <class T> T* data_ptr() const { return (T*)checked_data(CppTypeToScalarType<T>::value); }
  template <class T> T* mutable_data_ptr() const { return data_ptr<T>(); }
  template <class T> const T* const_data_ptr() const { return data_ptr<T>(); }
  template <class T> T* data() const { return data_ptr<T>(); }
  template <class T, size_t N> TensorAccessor<T, N> accessor() const {
    return {(T*)checked_data(CppTypeToScalarType<T>::value, N), held->shape, held->shape + N};
  }
  template <class T, size_t N, template <class> class P = DefaultPtrTraits, class Index = int64_t>
  GenericPackedTensorAccessor<T, N, P, Index> generic_packed_accessor() const {
    return {(T*)checked_data(CppTypeToScalarType<T>::value, N, sizeof(Index) < 8), held->shape, held->shape + N};
  }
  template <class T, size_t N, template <class> class P = DefaultPtrTraits, class Index = int64_t>
  auto packed_accessor() const { return generic_packed_accessor<T, N, P, Index>(); }
  template <class T, size_t N, template <class> class P = DefaultPtrTraits>
  auto packed_accessor32() const { return generic_packed_accessor<T, N, P, int32_t>(); }
  template <class T, size_t N, template <class> class P = DefaultPtrTraits>
  auto packed_accessor64() const { return generic_packed_accessor<T, N, P, int64_t>(); }

  Scalar item() const;
  template <class T> T item() const { return item().to<T>(); }
  Tensor to(Operand where, Operand = rtkernels::absent, Operand = rtkernels::absent, Operand = rtkernels::absent,
            Operand = rtkernels::absent) const;
  Tensor toType(ScalarType type) const { return to(type); }
  Tensor cpu() const { return to(kCPU); }
  Tensor cuda() const { return to(kCUDA); }
  Tensor index(Operand indices) const;
  Tensor& index_put_(Operand indices, Operand values, Operand accumulate = rtkernels::absent) const;
  Tensor operator[](Operand at) const { return index({at}); }

  bool requires_grad() const { return attribute<bool>("requires_grad"); }
  bool is_leaf() const { return attribute<bool>("is_leaf"); }
  bool is_variable() const { return true; }
  Tensor data() const { return attribute<Tensor>("data"); }
  Tensor variable_data() const { return data(); }
  Tensor grad() const { return attribute<Tensor>("grad"); }
  Tensor& requires_grad_(bool on = true) const {
    return rtkernels::ask("call_method", *this, "requires_grad_", on), self();
  }
  Tensor& set_requires_grad(bool on) const { return requires_grad_(on); }
  void backward(Operand gradient = rtkernels::absent) const {
    rtkernels::ask("call_method", *this, "backward", gradient);
  }
  template <class Stream> void record_stream(Stream) const {}  // everything is on one stream

  RTKERNELS_METHODS
};
}  // namespace at

// An undefined tensor is None in Python. Only an answer of torch's may be None, and not a user's argument.
template <> struct rtkernels::Caster<at::Tensor> {
  static void describe() { put_text("Tensor"); }
  static void put(const at::Tensor& tensor) { put_words(HELD, int64_t(tensor.held)); }
  static at::Tensor take() { return at::Tensor(take_held()); }
};

namespace at {
RTKERNELS_FUNCTIONS

// `name` is that of a function in Python's `operator` module.
Tensor arithmetic(const char* name, Operand a, Operand b = rtkernels::absent);
#define RTKERNELS_BINARY(op, name)                                                                 \
  inline Tensor operator op(const Tensor& a, const Tensor& b) { return arithmetic(name, a, b); }   \
  inline Tensor operator op(const Tensor& a, const Scalar& b) { return arithmetic(name, a, b); }   \
  inline Tensor operator op(const Scalar& a, const Tensor& b) { return arithmetic(name, a, b); }
#define RTKERNELS_ARITHMETIC(op, name)                                                                       \
  RTKERNELS_BINARY(op, name)                                                                                 \
  inline const Tensor& operator op##=(const Tensor& a, Operand b) { return arithmetic("i" name, a, b), a; }
RTKERNELS_ARITHMETIC(+, "add") RTKERNELS_ARITHMETIC(-, "sub") RTKERNELS_ARITHMETIC(*, "mul")
RTKERNELS_ARITHMETIC(/, "truediv") RTKERNELS_ARITHMETIC(%, "mod") RTKERNELS_ARITHMETIC(&, "and")
RTKERNELS_ARITHMETIC(|, "or") RTKERNELS_ARITHMETIC(^, "xor")
RTKERNELS_BINARY(<, "lt") RTKERNELS_BINARY(<=, "le") RTKERNELS_BINARY(>, "gt") RTKERNELS_BINARY(>=, "ge")
RTKERNELS_BINARY(==, "eq") RTKERNELS_BINARY(!=, "ne")
#undef RTKERNELS_ARITHMETIC
#undef RTKERNELS_BINARY
inline Tensor operator-(const Tensor& a) { return arithmetic("neg", a); }
inline Tensor operator~(const Tensor& a) { return arithmetic("invert", a); }
inline std::ostream& operator<<(std::ostream& out, const Tensor& tensor) { return out.number(tensor); }

Tensor tensor(Operand values, const TensorOptions& options = {});
Tensor from_blob(void* data, IntArrayRef sizes, const TensorOptions& options = {});
Tensor from_blob(void* data, IntArrayRef sizes, IntArrayRef strides, const TensorOptions& options = {});
inline int64_t numel(const Tensor& tensor) { return tensor.numel(); }
inline int64_t size(const Tensor& tensor, int64_t axis) { return tensor.size(axis); }
inline bool is_floating_point(const Tensor& tensor) { return tensor.is_floating_point(); }
inline optional<Device> device_of(const Tensor& tensor) { return tensor.device(); }
inline optional<Device> device_of(const optional<Tensor>& tensor) { return tensor ? device_of(*tensor) : nullopt; }

// Python restores the caller's mode if the call fails.
struct GradMode {
  static bool is_enabled() { return rtkernels::ask<bool>("grad_mode"); }
  static void set_enabled(bool on) { rtkernels::ask("grad_mode", on); }
};
struct AutoGradMode {
  bool before = GradMode::is_enabled();
  explicit AutoGradMode(bool on) { GradMode::set_enabled(on); }
  ~AutoGradMode() { GradMode::set_enabled(before); }
};
struct NoGradGuard : AutoGradMode {
  explicit NoGradGuard(bool = true) : AutoGradMode(false) {}
};
using AutoDispatchBelowADInplaceOrView = NoGradGuard;
using AutoDispatchBelowAutograd = NoGradGuard;
using AutoNonVariableTypeMode = NoGradGuard;
using InferenceMode = NoGradGuard;

// Host code has one thread.
template <class F> void parallel_for(int64_t start, int64_t stop, int64_t, const F& f) {
  if (start < stop) f(start, stop);
}
inline int get_num_threads() { return 1; }
inline int get_thread_num() { return 0; }
namespace internal {
constexpr int64_t GRAIN_SIZE = 32768;
}
}  // namespace at
