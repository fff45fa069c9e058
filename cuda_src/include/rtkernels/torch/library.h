// TORCH_LIBRARY and RegisterOperators. cpp_extension/operators.py registers what they declare.
#pragma once
#include <rtkernels/torch/functions.h>

namespace at {
enum class DispatchKey { CPU, CUDA, Meta, Autograd, AutogradCPU, AutogradCUDA, Autocast, AutocastCPU, AutocastCUDA,
                         CompositeImplicitAutograd, CompositeExplicitAutograd };
enum class Tag { pt2_compliant_tag, needs_fixed_stride_order, nondeterministic_seeded, flexible_layout };

struct Library {
  const char *space, *key;
  Library& def(const std::string& schema, std::initializer_list<Tag> = {}) {
    return rtkernels::ask("define_operator", space, schema), *this;
  }
  template <class F> Library& def(const std::string& name_or_schema, F f) {
    return rtkernels::ask("define_operator", space, name_or_schema, rtkernels::function(f)), *this;
  }
  template <class F> Library& impl(const std::string& name, F f) {
    return rtkernels::ask("implement_operator", space, name, key, rtkernels::function(f)), *this;
  }
  template <class F> Library& impl(const std::string& name, DeviceType device, F f) {
    return Library{space, device == kCPU ? "CPU" : device == kMeta ? "Meta" : "CUDA"}.impl(name, f), *this;
  }
  template <class F> Library& impl(const std::string& name, DispatchKey device, F f) {
    return impl(name, device == DispatchKey::CPU ? kCPU : device == DispatchKey::Meta ? kMeta : kCUDA, f);
  }
  Library& set_python_module(const char*, const char* = "") { return *this; }
};

struct RegisterOperators {
  RegisterOperators() {}
  template <class F> RegisterOperators(const std::string& name, F f) { op(name, f); }
  template <class F> RegisterOperators& op(const std::string& name, F f) { return Library{""}.def(name, f), *this; }
};
namespace jit {
using at::RegisterOperators;
}
}  // namespace at

#define RTKERNELS_TEXT(name) #name
#define RTKERNELS_LIBRARY(space, key, m, body)       \
  static void body(at::Library&);                    \
  RTKERNELS_AT_START(body) {                         \
    at::Library library{RTKERNELS_TEXT(space), key}; \
    body(library);                                   \
  }                                                  \
  static void body(at::Library& m)
#define TORCH_LIBRARY(space, m) RTKERNELS_LIBRARY(space, "", m, RTKERNELS_JOIN(library_, __LINE__))
#define TORCH_LIBRARY_FRAGMENT TORCH_LIBRARY
#define TORCH_LIBRARY_IMPL(space, key, m) RTKERNELS_LIBRARY(space, #key, m, RTKERNELS_JOIN(library_##key, __LINE__))
#define TORCH_FN(...) __VA_ARGS__
#define TORCH_SELECTIVE_NAME(name) name
#define TORCH_SELECTIVE_SCHEMA(schema) schema
