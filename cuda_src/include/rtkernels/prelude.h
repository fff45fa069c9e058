// What nvcc gives every .cu file unasked, and NVRTC does not.
#pragma once
#include <limits.h>
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <algorithm>
#include <limits>
#include <type_traits>
#include <utility>

using uint = unsigned int;
using ushort = unsigned short;
using ulong = unsigned long;
