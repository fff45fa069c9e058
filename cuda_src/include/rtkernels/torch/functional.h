// torch::nn::functional, which is Python's torch.nn.functional. What an options object is made from is passed by
// position, and what it is then told is passed by keyword.
#pragma once
#include <rtkernels/torch/pybind_objects.h>

namespace torch {
constexpr const char *kConstant = "constant", *kReflect = "reflect", *kReplicate = "replicate", *kCircular = "circular";
constexpr const char *kNearest = "nearest", *kLinear = "linear", *kBilinear = "bilinear", *kBicubic = "bicubic";
constexpr const char *kTrilinear = "trilinear", *kArea = "area", *kZeros = "zeros", *kBorder = "border";
constexpr const char *kReflection = "reflection", *kSame = "same", *kValid = "valid";

namespace nn::functional {
struct Options {
  pybind11::list arguments;
  pybind11::dict keywords;
  Options() {}
  template <class T> Options(const T& first) { arguments.append(rtkernels::Value(first)); }
  Options(std::initializer_list<int64_t> first) : Options(IntArrayRef(first)) {}
#define X(name) \
  Options& name(Operand value) { return keywords[#name] = value, *this; }
  X(mode) X(value) X(size) X(scale_factor) X(align_corners) X(padding_mode) X(stride) X(padding) X(dilation) X(groups)
  X(bias) X(weight) X(eps) X(p) X(dim) X(ceil_mode) X(output_padding) X(negative_slope) X(inplace) X(kernel_size)
#undef X
};

template <class... A> Tensor call(const char* name, const Options& options, const A&... tensors) {
  return rtkernels::ask<Tensor>("functional", name, options.arguments, options.keywords, tensors...);
}
#define ONE(name, Name)              \
  using Name##FuncOptions = Options; \
  inline Tensor name(const Tensor& x, const Options& options = {}) { return call(#name, options, x); }
#define TWO(name, Name)              \
  using Name##FuncOptions = Options; \
  inline Tensor name(const Tensor& x, const Tensor& y, const Options& rest = {}) { return call(#name, rest, x, y); }
ONE(pad, Pad) ONE(interpolate, Interpolate) ONE(normalize, Normalize) ONE(unfold, Unfold) ONE(softmax, Softmax)
ONE(log_softmax, LogSoftmax) ONE(relu, ReLU) ONE(leaky_relu, LeakyReLU) ONE(gelu, GELU) ONE(silu, SiLU)
ONE(layer_norm, LayerNorm) ONE(one_hot, OneHot) ONE(max_pool2d, MaxPool2d) ONE(avg_pool2d, AvgPool2d)
ONE(max_pool3d, MaxPool3d) ONE(avg_pool3d, AvgPool3d) ONE(adaptive_avg_pool2d, AdaptiveAvgPool2d)
TWO(conv1d, Conv1d) TWO(conv2d, Conv2d) TWO(conv3d, Conv3d) TWO(conv_transpose2d, ConvTranspose2d)
TWO(grid_sample, GridSample) TWO(linear, Linear)
#undef ONE
#undef TWO
}  // namespace nn::functional
}  // namespace torch
