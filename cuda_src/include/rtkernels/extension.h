// Comes before every file of an extension. NVRTC takes all its code for device code, so the marks mean nothing.
#pragma once
#undef __host__
#define __host__
#undef __device__
#define __device__

#include <float.h>
#include <rtkernels/prelude.h>

#include <rtkernels/host/c_library.h>
#include <rtkernels/host/cuda_runtime.h>
#include <rtkernels/host/dialects.h>
#include <rtkernels/host/language.h>

// NVRTC defines `assert` before it has seen a source's macros.
#ifdef NDEBUG
#undef assert
#define assert(...) static_cast<void>(0)
#endif
