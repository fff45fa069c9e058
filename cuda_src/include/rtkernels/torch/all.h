// What any header of torch, ATen, c10, THC or pybind11 stands for. cpp_extension/includes.py adds the rarer parts.
#pragma once
#include <rtkernels/torch/checks.h>
#include <rtkernels/torch/cuda.h>
#include <rtkernels/torch/library.h>

#include <numeric>

#define TORCH_VERSION_MAJOR 2
#define TORCH_VERSION_MINOR 7
#define TORCH_VERSION_PATCH 0
