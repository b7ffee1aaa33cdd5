// Stands in for CUDA's header of that name.
#pragma once
#include "narrow_types.h"

CUDASIM_NARROW(__nv_bfloat16, bfloat16)
typedef __nv_bfloat16 nv_bfloat16;
typedef __nv_bfloat162 nv_bfloat162;
