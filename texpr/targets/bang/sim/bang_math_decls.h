// The full-range functions of libdevice. The vector forms take the count first.
#pragma once
#include "bang_types.h"

// Each name with the host's function that computes it.
#define BANGSIM_LIBDEVICE(X)                                                                  \
  X(exp, __builtin_expf) X(log, __builtin_logf) X(tanh, __builtin_tanhf) X(erf, __builtin_erff) \
  X(sin, __builtin_sinf) X(cos, __builtin_cosf) X(sqrt, __builtin_sqrtf)                        \
  X(rsqrt, 1.0f / __builtin_sqrtf) X(floor, __builtin_floorf) X(ceil, __builtin_ceilf)

#define BANGSIM_DECLARE(name, host)      \
  float __cn_scalar_##name##_f32(float x); \
  void __cn_vector_##name##_f32(int n, float* dst, const float* src, SIM_LINE);
BANGSIM_LIBDEVICE(BANGSIM_DECLARE)
#undef BANGSIM_DECLARE

float __cn_scalar_pow_f32(float a, float b);
float __cn_scalar_mod_f32(float a, float b);
void __cn_vector_pow_f32(int n, float* dst, const float* a, const float* b, SIM_LINE);
void __cn_vector_div_f32_rn(int n, float* dst, const float* a, const float* b, SIM_LINE);
