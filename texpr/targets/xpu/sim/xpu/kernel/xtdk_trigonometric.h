// The vendor builds these from exp, log and sqrt by the textbook identities, so they overflow and cancel
// here as they do there. The functions that it takes from short series, such as tan, are left out.
#pragma once
#include "xtdk_math.h"

#define PI 3.14159274f
#define LN2 0.693147182f
#define LN10 2.30258512f

inline float rsqrt(float x) { return 1 / sqrt(x); }
inline float expm1(float x) { return exp(x) - 1; }
inline float log2(float x) { return log(x) / LN2; }
inline float log10(float x) { return log(x) / LN10; }
inline float sinh(float x) { return 0.5f * (exp(x) - 1 / exp(x)); }
inline float cosh(float x) { return 0.5f * (exp(x) + 1 / exp(x)); }
inline float tanh(float x) { return sinh(x) / cosh(x); }
inline float asinh(float x) { return log(x + sqrt(x * x + 1)); }

#if __xpu_subarch__ >= 3
float sin(float x);
float cos(float x);
#endif
