// Stands in for CUDA's header of that name.
#pragma once
#include "narrow_types.h"

CUDASIM_NARROW(__half, half)
typedef __half half;
typedef __half2 half2;
