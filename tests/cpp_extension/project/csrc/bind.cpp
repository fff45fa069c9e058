#include <scale.h>

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("scale", &scale);
  m.attr("greeting") = GREETING;
}
