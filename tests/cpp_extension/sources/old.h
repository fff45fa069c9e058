#pragma once
#include <THC/THC.h>
#include <torch/serialize/tensor.h>

#define N 64  // a name that our own headers use
#define CHECK_CUDA(x) do { if (!x.type().is_cuda()) { fprintf(stderr, "%s must be on a GPU at line %d\n", #x, __LINE__); exit(-1); } } while (0)
#define CHECK_INPUT(x) CHECK_CUDA(x); AT_CHECK(x.is_contiguous(), #x, " must be contiguous")

void scale_launcher(const float* x, float* y, int count, float factor);
at::Tensor above_cuda(const at::Tensor& x, float threshold);
void overrun(at::Tensor x, int read_at, int write_at);
at::Tensor racy_reverse(at::Tensor x);
