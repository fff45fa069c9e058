// What a tensor can say without asking Python, and the checks that torch offers.
#include <rtkernels/library/shared.h>
#include <rtkernels/torch/checks.h>

using rtkernels::ask, rtkernels::Held, rtkernels::shared;

namespace at {
__noinline__ const char* toString(ScalarType type) {
#define X(T, name, number, bytes) if (type == ScalarType::name) return #name;
  RTKERNELS_SCALAR_TYPES(X) X(, Float8_e5m2, , ) X(, Float8_e4m3fn, , )
#undef X
  return "Undefined";
}
size_t elementSize(ScalarType type) {
#define X(T, name, number, bytes) if (type == ScalarType::name) return bytes;
  RTKERNELS_SCALAR_TYPES(X)
#undef X
  return 1;
}

// These messages are put together in Python, since most programs reach them and so would have to translate them.
[[noreturn]] static __noinline__ void complain(const char* kind, const char* format, Operand a, Operand b = 0,
                                               Operand c = 0) {
  ask("fail", kind, format, a, b, c), __trap();
}
void not_dispatched(const char* name, ScalarType type) {
  complain("", "\"{}\" not implemented for '{}'", name, toString(type));
}

__noinline__ int64_t maybe_wrap_dim(int64_t axis, int64_t rank) {
  if (axis < -rank || axis >= rank)
    complain("IndexError", "Dimension out of range (expected to be in range of [{}, {}], but got {})", -rank, rank - 1,
             axis);
  return axis < 0 ? axis + rank : axis;
}

std::string DeviceTypeName(DeviceType type, bool lower) {
  return type == kCPU ? lower ? "cpu" : "CPU" : lower ? "cuda" : "CUDA";
}
Device::Device(const std::string& name) : Device(ask<Device>("named_device", name)) {}
std::string Device::str() const {
  return DeviceTypeName(type_, true) + (has_index() ? ":" + std::to_string(index_) : "");
}

static const Held& asked(const Tensor& tensor) { return ++shared->questions, *tensor.held; }
int64_t Tensor::dim() const { return asked(*this).dim; }
int64_t Tensor::size(int64_t axis) const { return held->shape[maybe_wrap_dim(axis, dim())]; }
int64_t Tensor::stride(int64_t axis) const { return held->shape[held->dim + maybe_wrap_dim(axis, dim())]; }
ScalarType Tensor::scalar_type() const { return ScalarType(asked(*this).dtype); }
Device Tensor::device() const {
  shared->located = held, shared->located_at = ++shared->questions;
  return Device(DeviceType(held->device_type), held->device_index);
}
TensorOptions Tensor::options() const { return at::dtype(scalar_type()).device(device()); }
__noinline__ int64_t Tensor::numel() const {
  int64_t count = 1;
#pragma unroll 1
  for (int64_t length : sizes()) count *= length;
  return count;
}

__noinline__ bool Tensor::is_contiguous(MemoryFormat format) const {
  int64_t rank = dim(), expected = 1;
  bool channels_last = format >= MemoryFormat::ChannelsLast;
  if (channels_last && rank != (format == MemoryFormat::ChannelsLast ? 4 : 5)) return false;
#pragma unroll 1
  for (int64_t step = rank - 1; step >= 0; --step) {
    int64_t axis = !channels_last || !step ? step : step == rank - 1 ? 1 : step + 1;
    if (held->shape[axis] != 1 && held->shape[rank + axis] != expected) return !numel();
    expected *= held->shape[axis];
  }
  return true;
}
bool Tensor::is_non_overlapping_and_dense() const { return is_contiguous() || ask<bool>("is_dense", *this); }
MemoryFormat Tensor::suggest_memory_format(bool exact) const {
  return ask<MemoryFormat>("suggested_format", *this, exact);
}
Tensor Tensor::contiguous(MemoryFormat format) const {
  return is_contiguous(format) ? *this : ask<Tensor>("method", "contiguous", *this, format);
}

void* Tensor::data_ptr() const { return held->exposed = 1, asked(*this).data; }
__noinline__ void* Tensor::checked_data(ScalarType type, int64_t rank, bool small) const {
  if (type != scalar_type())
    complain("", "expected scalar type {} but found {}", at::toString(type), at::toString(scalar_type()));
  if (rank >= 0 && rank != dim()) complain("", "TensorAccessor expected {} dims but tensor has {}", rank, dim());
  if (small && numel() > INT_MAX) complain("", "a tensor of {} elements needs packed_accessor64", numel());
  return data_ptr();
}

Scalar Tensor::item() const { return ask<Scalar>("call_method", *this, "item"); }
Tensor Tensor::to(Operand where, Operand a, Operand b, Operand c, Operand d) const {
  return ask<Tensor>("to", *this, where, a, b, c, d);
}
Tensor Tensor::index(Operand indices) const { return ask<Tensor>("index", *this, indices); }
Tensor& Tensor::index_put_(Operand indices, Operand values, Operand accumulate) const {
  return ask("index_put", *this, indices, values, accumulate), self();
}
Tensor arithmetic(const char* name, Operand a, Operand b) { return ask<Tensor>("arithmetic", name, a, b); }
Tensor tensor(Operand values, const TensorOptions& options) {
  return ask<Tensor>("tensor_of", values, Operand(options));
}

Tensor from_blob(void* data, IntArrayRef sizes, IntArrayRef strides, const TensorOptions& options) {
  int64_t last = 0;
  for (size_t axis = 0; axis < sizes.size() && last >= 0; ++axis)
    last = sizes[axis] ? last + (sizes[axis] - 1) * strides[axis] : -1;
  int64_t bytes = (last + 1) * options.dtype().itemsize();
  return ask<Tensor>("from_blob", rtkernels::cudart::checked(data, bytes), bytes, Operand(sizes), Operand(strides),
                     Operand(options));
}
Tensor from_blob(void* data, IntArrayRef sizes, const TensorOptions& options) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (size_t axis = sizes.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * sizes[axis];
  return from_blob(data, sizes, strides, options);
}

static __noinline__ void expect(bool holds, CheckedFrom function, const TensorArg& tensor, const std::string& what) {
  if (!holds) complain("", "{}: expected the tensor '{}' to {}", function, tensor.name, what);
}
void checkAllSameGPU(CheckedFrom function, ArrayRef<TensorArg> tensors) {
  for (auto& each : tensors) {
    bool holds = !each->defined() || (each->is_cuda() && each->device() == tensors[0]->device());
    expect(holds, function, each, "be on the same GPU as the others");
  }
}
void checkAllSameType(CheckedFrom function, ArrayRef<TensorArg> tensors) {
  for (auto& each : tensors)
    if (each->defined()) checkScalarType(function, each, tensors[0]->scalar_type());
}
void checkAllContiguous(CheckedFrom function, ArrayRef<TensorArg> tensors) {
  for (auto& each : tensors) expect(each->is_contiguous(), function, each, "be contiguous");
}
void checkScalarType(CheckedFrom function, const TensorArg& tensor, ScalarType type) {
  if (tensor->scalar_type() != type) expect(false, function, tensor, std::string("have scalar type ") + toString(type));
}
void checkDim(CheckedFrom function, const TensorArg& tensor, int64_t rank) {
  if (tensor->dim() != rank) expect(false, function, tensor, "have " + std::to_string(rank) + " dimensions");
}
void checkSize(CheckedFrom function, const TensorArg& tensor, IntArrayRef sizes) {
  if (tensor->sizes() != sizes) expect(false, function, tensor, str("have sizes ", sizes));
}
}  // namespace at
