// Stands in for the header that nvcc and NVRTC include in every file.
#pragma once
#include "cuda_runtime_api.h"
#include "device_functions.h"
#include "math_functions.h"
