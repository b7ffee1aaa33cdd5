// What cuda_fp16.h and cuda_bf16.h have in common: a 16-bit float, a pair of them, and their conversions.
#pragma once
#include "cuda_runtime.h"

#define CUDASIM_NARROW(T, name)                                                                          \
  struct T {                                                                                             \
    T() = default;                                                                                       \
    T(float x) : bits_(sim::to_##name(x)) {}                                                             \
    template <class N, class = char[__is_class(N) ? -1 : 1], class = decltype(N() * 1.0)>                \
    T(N x) : T(cudasim::narrow(x)) {}                                                                    \
    operator float() const { return sim::from_##name(bits_); }                                           \
    uint16_t bits_;                                                                                      \
  };                                                                                                     \
  struct alignas(4) T##2 { T x, y; CUDASIM_WHOLE_STORES(T##2) };                                         \
  inline T operator+(T a, T b) { return float(a) + float(b); }                                           \
  inline T operator-(T a, T b) { return float(a) - float(b); }                                           \
  inline T operator*(T a, T b) { return float(a) * float(b); }                                           \
  inline T operator/(T a, T b) { return float(a) / float(b); }                                           \
  inline float __##name##2float(T x) { return x; }                                                       \
  inline T __float2##name(float x) { return x; }                                                         \
  inline T __float2##name##_rn(float x) { return x; }                                                    \
  inline T __double2##name(double x) { return x; }                                                       \
  inline T __int2##name##_rn(int x) { return x; }                                                        \
  inline T __uint2##name##_rn(unsigned x) { return x; }                                                  \
  inline T __ll2##name##_rn(long long x) { return x; }                                                   \
  inline T __ull2##name##_rn(unsigned long long x) { return x; }                                         \
  inline T##2 make_##name##2(T x, T y) { return {x, y}; }                                                \
  inline T##2 __halves2##name##2(T x, T y) { return {x, y}; }                                            \
  inline T##2 __floats2##name##2_rn(float x, float y) { return {x, y}; }                                 \
  inline T##2 __float2##name##2_rn(float x) { return {x, x}; }                                           \
  inline T##2 __float22##name##2_rn(float2 v) { return {v.x, v.y}; }                                     \
  inline float2 __##name##22float2(T##2 v) { return {v.x, v.y}; }                                        \
  inline T __low2##name(T##2 v) { return v.x; }                                                          \
  inline T __high2##name(T##2 v) { return v.y; }                                                         \
  inline float __low2float(T##2 v) { return v.x; }                                                       \
  inline float __high2float(T##2 v) { return v.y; }                                                      \
  CUDASIM_BITS(__##name##_as_ushort, T, unsigned short) CUDASIM_BITS(__ushort_as_##name, unsigned short, T) \
  CUDASIM_BITS(__##name##_as_short, T, short) CUDASIM_BITS(__short_as_##name, short, T)                  \
  CUDASIM_SHUFFLES(T, uint16_t) CUDASIM_SHUFFLES(T##2, uint32_t)
