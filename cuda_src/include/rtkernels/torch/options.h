// The small values that describe a tensor: sizes, device, options, and scalars.
#pragma once
#include <rtkernels/torch/scalar_types.h>

#include <array>
#include <memory>
#include <optional>
#include <ostream>
#include <vector>

namespace at {
using std::make_optional, std::nullopt, std::nullopt_t, std::optional, std::string_view;
template <class T, unsigned = 0> using SmallVector = std::vector<T>;
template <class T> using List = std::vector<T>;
template <class T> using intrusive_ptr = std::shared_ptr<T>;
template <class T, class... A> intrusive_ptr<T> make_intrusive(A&&... all) { return std::make_shared<T>(all...); }
using DimVector = std::vector<int64_t>;
using SymInt = int64_t;

template <class T> class ArrayRef {
  const T* items_ = nullptr;
  size_t size_ = 0;

 public:
  using value_type = T;
  static constexpr bool is_list = true;
  constexpr ArrayRef() {}
  constexpr ArrayRef(const T& item) : items_(&item), size_(1) {}
  template <class P, class = std::enable_if_t<std::is_convertible_v<P*, const T*>>>
  constexpr ArrayRef(P* items, size_t size) : items_(items), size_(size) {}
  constexpr ArrayRef(const std::initializer_list<T>& items) : items_(items.begin()), size_(items.size()) {}
  ArrayRef(const std::vector<T>& items) : items_(items.data()), size_(items.size()) {}
  template <size_t N> constexpr ArrayRef(const std::array<T, N>& items) : items_(items.data()), size_(N) {}
  template <size_t N> constexpr ArrayRef(const T (&items)[N]) : items_(items), size_(N) {}
  const T* data() const { return items_; }
  const T* begin() const { return items_; }
  const T* end() const { return items_ + size_; }
  size_t size() const { return size_; }
  bool empty() const { return !size_; }
  const T& operator[](size_t i) const { return items_[i]; }
  const T& at(size_t i) const {
    if (i >= size_) rtkernels::raise("IndexError", "ArrayRef: invalid index");
    return items_[i];
  }
  const T& front() const { return at(0); }
  const T& back() const { return at(size_ - 1); }
  ArrayRef slice(size_t start, size_t count) const { return ArrayRef(items_ + start, count); }
  ArrayRef slice(size_t start) const { return slice(start, size_ - start); }
  std::vector<T> vec() const { return std::vector<T>(begin(), end()); }
  __noinline__ bool equals(ArrayRef other) const {
    return size_ == other.size_ && std::equal(begin(), end(), other.begin());
  }
  friend bool operator==(ArrayRef a, ArrayRef b) { return a.equals(b); }
  friend bool operator!=(ArrayRef a, ArrayRef b) { return !a.equals(b); }
};
using IntArrayRef = ArrayRef<int64_t>;
using IntList = IntArrayRef;
using SymIntArrayRef = IntArrayRef;
using OptionalIntArrayRef = optional<IntArrayRef>;

enum class DeviceType : int8_t {
  CPU = 0, CUDA = 1, HIP = 6, XLA = 9, Meta = 14, XPU = 12, MPS = 13, PrivateUse1 = 20,
  COMPILE_TIME_MAX_DEVICE_TYPES = 21
};
constexpr rtkernels::Tag wire_tag(DeviceType) { return rtkernels::DEVICE; }
constexpr DeviceType kCPU = DeviceType::CPU, kCUDA = DeviceType::CUDA, kHIP = DeviceType::HIP, kXLA = DeviceType::XLA;
constexpr DeviceType kMeta = DeviceType::Meta, kXPU = DeviceType::XPU, kMPS = DeviceType::MPS;
constexpr DeviceType kPrivateUse1 = DeviceType::PrivateUse1;
using DeviceIndex = int8_t;
std::string DeviceTypeName(DeviceType type, bool lower_case = false);

struct Device {
  using Type = DeviceType;
  DeviceType type_;
  DeviceIndex index_;
  constexpr Device(DeviceType type, int index = -1) : type_(type), index_(index) {}
  Device(const std::string& name);
  Device(const char* name) : Device(std::string(name)) {}
  DeviceType type() const { return type_; }
  DeviceIndex index() const { return index_; }
  bool has_index() const { return index_ >= 0; }
  bool is_cuda() const { return type_ == kCUDA; }
  bool is_cpu() const { return type_ == kCPU; }
  bool is_mps() const { return false; }
  bool is_xpu() const { return false; }
  bool is_meta() const { return false; }
  std::string str() const;
  // One number holds both. The index is stored plus one, so that a bare DeviceType has none.
  rtkernels::Value to_value() const { return rtkernels::Value(rtkernels::DEVICE, int(type_) + 256 * (index_ + 1)); }
  friend bool operator==(Device a, Device b) { return a.type_ == b.type_ && a.index_ == b.index_; }
  friend bool operator!=(Device a, Device b) { return !(a == b); }
};

enum class Layout : int8_t { Strided, Sparse };
constexpr rtkernels::Tag wire_tag(Layout) { return rtkernels::LAYOUT; }
constexpr Layout kStrided = Layout::Strided, kSparse = Layout::Sparse;
enum class MemoryFormat : int8_t { Contiguous, Preserve, ChannelsLast, ChannelsLast3d };
constexpr rtkernels::Tag wire_tag(MemoryFormat) { return rtkernels::FORMAT; }
#define LEGACY_CONTIGUOUS_MEMORY_FORMAT at::MemoryFormat::Contiguous

// What `tensor.dtype()` gives.
struct TypeMeta {
  ScalarType type;
  template <class T> static TypeMeta Make() { return {CppTypeToScalarType<T>::value}; }
  template <class T> bool Match() const { return type == CppTypeToScalarType<T>::value; }
  TypeMeta& operator=(ScalarType other) { return type = other, *this; }
  operator ScalarType() const { return type; }
  ScalarType toScalarType() const { return type; }
  size_t itemsize() const { return elementSize(type); }
  std::string name() const { return toString(type); }
  rtkernels::Value to_value() const { return type; }
};
inline TypeMeta scalarTypeToTypeMeta(ScalarType type) { return {type}; }
inline ScalarType typeMetaToScalarType(TypeMeta meta) { return meta; }

// Each field is -1 until it is set. They cross to Python as one word.
struct alignas(8) TensorOptions {
  int8_t dtype_ = -1, device_type_ = -1, device_index_ = -1, requires_grad_ = -1, pinned_ = -1, format_ = -1;
  int8_t layout_ = -1, unused_ = -1;
  TensorOptions() {}
  TensorOptions(ScalarType type) : dtype_(int8_t(type)) {}
  TensorOptions(TypeMeta meta) : dtype_(int8_t(meta.type)) {}
  TensorOptions(Device device) : device_type_(int8_t(device.type_)), device_index_(device.index_) {}
  TensorOptions(DeviceType type) : device_type_(int8_t(type)) {}
  TensorOptions(DeviceType type, int index) : TensorOptions(Device(type, index)) {}
  TensorOptions(MemoryFormat format) : format_(int8_t(format)) {}
  TensorOptions(Layout layout) : layout_(int8_t(layout)) {}
  TensorOptions with(int8_t TensorOptions::*field, int value) const {
    TensorOptions changed = *this;
    return changed.*field = value, changed;
  }
  TensorOptions dtype(ScalarType type) const { return with(&TensorOptions::dtype_, int(type)); }
  template <class T> TensorOptions dtype() const { return dtype(CppTypeToScalarType<T>::value); }
  TensorOptions device(Device to) const {
    return with(&TensorOptions::device_type_, int(to.type_)).with(&TensorOptions::device_index_, to.index_);
  }
  TensorOptions device(DeviceType type, int index) const { return device(Device(type, index)); }
  TensorOptions device_index(int index) const { return device(kCUDA, index); }
  TensorOptions layout(Layout layout) const { return with(&TensorOptions::layout_, int(layout)); }
  TensorOptions requires_grad(bool on) const { return with(&TensorOptions::requires_grad_, on); }
  TensorOptions pinned_memory(bool on) const { return with(&TensorOptions::pinned_, on); }
  TensorOptions memory_format(MemoryFormat format) const { return with(&TensorOptions::format_, int(format)); }
  TypeMeta dtype() const { return {dtype_ < 0 ? kFloat : ScalarType(dtype_)}; }
  Device device() const { return device_type_ < 0 ? kCPU : Device(DeviceType(device_type_), device_index_); }
  bool requires_grad() const { return requires_grad_ > 0; }
  rtkernels::Value to_value() const {
    int64_t word;
    return memcpy(&word, this, 8), rtkernels::Value(rtkernels::OPTIONS, word);
  }
};
inline TensorOptions dtype(ScalarType type) { return type; }
template <class T> TensorOptions dtype() { return CppTypeToScalarType<T>::value; }
inline TensorOptions device(Device device) { return device; }
inline TensorOptions layout(Layout layout) { return layout; }
inline TensorOptions requires_grad(bool on = true) { return TensorOptions().requires_grad(on); }

// What `tensor.type()` gave, before torch removed it.
struct DeprecatedTypeProperties : TensorOptions {
  DeprecatedTypeProperties(TensorOptions options) : TensorOptions(options) {}
  operator ScalarType() const { return dtype(); }
  ScalarType scalarType() const { return dtype(); }
  bool is_cuda() const { return device().is_cuda(); }
  DeviceType device_type() const { return device().type(); }
  TensorOptions options() const { return *this; }
  DeprecatedTypeProperties toScalarType(ScalarType type) const { return dtype(type); }
  std::string toString() const { return std::string(is_cuda() ? "CUDA" : "CPU") + at::toString(*this) + "Type"; }
  bool operator==(const DeprecatedTypeProperties& other) const {
    return dtype_ == other.dtype_ && device_type_ == other.device_type_;
  }
  bool operator!=(const DeprecatedTypeProperties& other) const { return !(*this == other); }
};
using Type = DeprecatedTypeProperties;
inline Type CPU(ScalarType type) { return device(kCPU).dtype(type); }
inline Type CUDA(ScalarType type) { return device(kCUDA).dtype(type); }

struct Scalar {
  rtkernels::Value value;
  Scalar() : value(0) {}
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<opmath_type<T>>>> Scalar(T number) : value(number) {}
  bool isFloatingPoint() const { return value.tag == rtkernels::REAL; }
  bool isBoolean() const { return value.tag == rtkernels::BOOL; }
  bool isIntegral(bool with_bool = false) const { return !isFloatingPoint() && (with_bool || !isBoolean()); }
  template <class T> T to() const { return isFloatingPoint() ? T(__longlong_as_double(value.first)) : T(value.first); }
  double toDouble() const { return to<double>(); }
  float toFloat() const { return to<float>(); }
  int64_t toLong() const { return to<int64_t>(); }
  int toInt() const { return to<int>(); }
  bool toBool() const { return to<bool>(); }
  rtkernels::Value to_value() const { return value; }
};

inline std::ostream& operator<<(std::ostream& out, ScalarType type) { return out << toString(type); }
inline std::ostream& operator<<(std::ostream& out, const Type& type) { return out << type.toString(); }
inline std::ostream& operator<<(std::ostream& out, Device device) { return out << device.str(); }
inline std::ostream& operator<<(std::ostream& out, DeviceType type) { return out << Device(type); }
inline std::ostream& operator<<(std::ostream& out, const Scalar& number) { return out.number(number); }
inline std::ostream& operator<<(std::ostream& out, IntArrayRef sizes) { return out.number(sizes); }

template <class T> struct integer_range {
  struct iterator {
    T at;
    T operator*() const { return at; }
    void operator++() { ++at; }
    bool operator!=(iterator last) const { return at < last.at; }
  } first, last;
  iterator begin() const { return first; }
  iterator end() const { return last; }
};
template <class T> integer_range<T> irange(T stop) { return {{0}, {stop}}; }
template <class S, class T> integer_range<T> irange(S start, T stop) { return {{T(start)}, {stop}}; }
int64_t maybe_wrap_dim(int64_t axis, int64_t rank);
}  // namespace at

// torch spreads its names over these. Here each has them all.
namespace c10 {
using namespace at;
}
namespace caffe2 {
using at::TypeMeta;
}
