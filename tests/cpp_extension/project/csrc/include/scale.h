#include <torch/extension.h>

torch::Tensor scale(torch::Tensor x);
