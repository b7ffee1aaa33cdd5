// The device's math library. The host's computes the values, so the last bits may differ from a GPU's.
#pragma once
#include "calls.h"

#ifndef INFINITY
#define INFINITY (__builtin_inff())
#define NAN (__builtin_nanf(""))
#endif

namespace cudasim {

// fmax drops a NaN. Uninitialised data is a NaN that stands for any number, so it must not hide that way.
CUDASIM_INLINE bool is_poison(float x) { return (__builtin_bit_cast(uint32_t, x) & 0x7FFFFFFF) == 0x7FDA7FDA; }
template <class T> CUDASIM_INLINE T extreme(T a, T b, bool greatest) {
  if (a != a) return is_poison(a) ? a : b;
  if (b != b) return is_poison(b) ? b : a;
  return (a == b ? !__builtin_signbit(a) : a > b) == greatest ? a : b;
}

// A conversion to an integer saturates. NaN gives 0, except that a double or a 64-bit result gives the top bit.
template <class To, class From> To saturate(From x) {
  constexpr To top = To(To(1) << (8 * sizeof(To) - 1)), least = To(-1) < 0 ? top : 0, most = ~least;
  if (x != x) return sizeof(To) == 8 || sizeof(From) == 8 ? top : 0;
  return x <= From(least) ? least : x >= From(most) ? most : To(x);
}

}  // namespace cudasim

// The C library has some of these names too, and must not get their calls.
extern "C" {
CUDASIM_INLINE float fmaxf(float a, float b) noexcept { return cudasim::extreme(a, b, true); }
CUDASIM_INLINE float fminf(float a, float b) noexcept { return cudasim::extreme(a, b, false); }
CUDASIM_INLINE float rsqrtf(float x) noexcept { return 1 / __builtin_sqrt(x); }
CUDASIM_INLINE double rsqrt(double x) noexcept { return 1 / __builtin_sqrtl(x); }
}

#define __expf expf
#define __logf logf
#define __log2f log2f
#define __sinf sinf
#define __cosf cosf
#define __powf powf

// The overloads are templates, so that they do not clash with a standard header's.
#define CUDASIM_MATH1(name)                                                  \
  extern "C" { float name##f(float) noexcept; double name(double) noexcept; } \
  template <class = void> float name(float x) { return name##f(x); }
#define CUDASIM_MATH2(name)                                                                 \
  extern "C" { float name##f(float, float) noexcept; double name(double, double) noexcept; } \
  template <class = void> float name(float a, float b) { return name##f(a, b); }
CUDASIM_MATH1(fabs) CUDASIM_MATH1(sqrt) CUDASIM_MATH1(cbrt)
CUDASIM_MATH1(ceil) CUDASIM_MATH1(floor) CUDASIM_MATH1(round) CUDASIM_MATH1(trunc)
CUDASIM_MATH1(rint) CUDASIM_MATH1(nearbyint)
CUDASIM_MATH1(exp) CUDASIM_MATH1(exp2) CUDASIM_MATH1(exp10) CUDASIM_MATH1(expm1)
CUDASIM_MATH1(log) CUDASIM_MATH1(log2) CUDASIM_MATH1(log10) CUDASIM_MATH1(log1p)
CUDASIM_MATH1(sin) CUDASIM_MATH1(cos) CUDASIM_MATH1(tan) CUDASIM_MATH1(asin) CUDASIM_MATH1(acos) CUDASIM_MATH1(atan)
CUDASIM_MATH1(sinh) CUDASIM_MATH1(cosh) CUDASIM_MATH1(tanh)
CUDASIM_MATH1(asinh) CUDASIM_MATH1(acosh) CUDASIM_MATH1(atanh)
CUDASIM_MATH1(erf) CUDASIM_MATH1(erfc) CUDASIM_MATH1(lgamma) CUDASIM_MATH1(tgamma)
CUDASIM_MATH2(pow) CUDASIM_MATH2(fmod) CUDASIM_MATH2(remainder) CUDASIM_MATH2(atan2) CUDASIM_MATH2(hypot)
CUDASIM_MATH2(copysign) CUDASIM_MATH2(nextafter)

extern "C" {
float fmaf(float, float, float) noexcept;
double fma(double, double, double) noexcept;
double fmax(double, double) noexcept;
double fmin(double, double) noexcept;
float ldexpf(float, int) noexcept;
double ldexp(double, int) noexcept;
}
template <class = void> float fma(float a, float b, float c) { return fmaf(a, b, c); }
template <class = void> float fmax(float a, float b) { return fmaxf(a, b); }
template <class = void> float fmin(float a, float b) { return fminf(a, b); }
template <class = void> float rsqrt(float x) { return rsqrtf(x); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline float min(float a, float b) { return fminf(a, b); }
inline double max(double a, double b) { return cudasim::extreme(a, b, true); }
inline double min(double a, double b) { return cudasim::extreme(a, b, false); }

template <class T> bool isnan(T x) { return __builtin_isnan(x); }
template <class T> bool isinf(T x) { return __builtin_isinf(x); }
template <class T> bool isfinite(T x) { return __builtin_isfinite(x); }
template <class T> bool signbit(T x) { return __builtin_signbit(x); }
template <class T> auto abs(T x) { return x <= 0 ? 0 - x : x; }

#define CUDASIM_ROUNDED(T, letter)                                     \
  inline T __##letter##add_rn(T a, T b) { return a + b; }              \
  inline T __##letter##sub_rn(T a, T b) { return a - b; }              \
  inline T __##letter##mul_rn(T a, T b) { return a * b; }              \
  inline T __##letter##div_rn(T a, T b) { return a / b; }              \
  inline T __##letter##rcp_rn(T x) { return 1 / x; }                   \
  inline T __##letter##sqrt_rn(T x) { return sqrt(x); }
CUDASIM_ROUNDED(float, f) CUDASIM_ROUNDED(double, d)
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __fma_rn(double a, double b, double c) { return fma(a, b, c); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * (0 / b) : a / b; }
inline float __double2float_rn(double x) { return x; }

#define CUDASIM_INTEGER(name, T)                                                          \
  inline T __float2##name##_rz(float x) { return cudasim::saturate<T>(x); }               \
  inline T __float2##name##_rn(float x) { return cudasim::saturate<T>(rintf(x)); }        \
  inline T __double2##name##_rz(double x) { return cudasim::saturate<T>(x); }             \
  inline T __double2##name##_rn(double x) { return cudasim::saturate<T>(rint(x)); }       \
  inline float __##name##2float_rn(T x) { return x; }                                     \
  inline double __##name##2double_rn(T x) { return x; }
CUDASIM_INTEGER(int, int) CUDASIM_INTEGER(uint, unsigned)
CUDASIM_INTEGER(ll, long long) CUDASIM_INTEGER(ull, unsigned long long)
