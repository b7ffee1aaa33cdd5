// CUDA's vector types, with their alignments.
#pragma once
#include <stddef.h>
#include <stdint.h>

#define CUDASIM_INLINE inline __attribute__((always_inline))

// GCC would store `*p = float4{a, b, c, d}` one member at a time. As a template, this leaves the type trivial.
#define CUDASIM_WHOLE_STORES(V)       \
  V& operator=(const V&) = default;   \
  template <class = void> CUDASIM_INLINE V& operator=(V&& value) { return *this = static_cast<const V&>(value); }

#define CUDASIM_VECTORS(name, T)                                                                    \
  struct alignas(2 * sizeof(T)) name##2 { T x, y; CUDASIM_WHOLE_STORES(name##2) };                  \
  struct name##3 { T x, y, z; };                                                                    \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; CUDASIM_WHOLE_STORES(name##4) }; \
  CUDASIM_INLINE name##2 make_##name##2(T x, T y) { return {x, y}; }                                \
  CUDASIM_INLINE name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                        \
  CUDASIM_INLINE name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
CUDASIM_VECTORS(char, signed char) CUDASIM_VECTORS(uchar, unsigned char)
CUDASIM_VECTORS(short, short) CUDASIM_VECTORS(ushort, unsigned short)
CUDASIM_VECTORS(int, int) CUDASIM_VECTORS(uint, unsigned)
CUDASIM_VECTORS(longlong, long long) CUDASIM_VECTORS(ulonglong, unsigned long long)
CUDASIM_VECTORS(float, float) CUDASIM_VECTORS(double, double)
#undef CUDASIM_VECTORS

struct dim3 {
  unsigned x, y, z;
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  constexpr dim3(uint3 v) : x(v.x), y(v.y), z(v.z) {}
};
