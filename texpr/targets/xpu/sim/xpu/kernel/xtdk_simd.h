// The 512-bit vector types and their intrinsics, for the chip that __xpu_subarch__ names.
#pragma once
#include <initializer_list>

#include "xtdk.h"
#if __xpu_subarch__ >= 3
#include "xtdk_fp16.h"
#endif

namespace xpusim {

// A scalar converts to a splat, and another vector to the same bits. Operators are left out on purpose.
template <class T> struct alignas(16) Vector {
  using Lane = T;
  static constexpr int kLanes = 64 / sizeof(T);
  T lanes_[kLanes];

  Vector() = default;
  explicit Vector(T value) : Vector(splat(value)) {}
  Vector(std::initializer_list<T> first) : lanes_{} {
    for (size_t i = 0; i < first.size(); ++i) lanes_[i] = first.begin()[i];
  }
  template <class U> explicit Vector(Vector<U> other) { __builtin_memcpy(lanes_, &other, 64); }
  Vector(const Vector&) = default;
  // Written out, so that a store through a pointer is one that the compiler announces.
  Vector& operator=(Vector other) { return *(Whole*)this = *(Whole*)&other, *this; }

 private:
  struct Whole {
    T lanes[kLanes];
  };
  static Vector splat(T value);
};

template <class T> constexpr bool kIsVector = false;
template <class T> constexpr bool kIsVector<Vector<T>> = true;
template <class To, class From> To reinterpret(From&& value) {
  if constexpr (kIsVector<To>) return To(value);
  else return reinterpret_cast<To>(value);
}

}  // namespace xpusim

// The device's vectors are built-in types, between which this cast is allowed.
#define reinterpret_cast ::xpusim::reinterpret

using float32x16_t = xpusim::Vector<float>;
using int32x16_t = xpusim::Vector<int32_t>;
using uint32x16_t = xpusim::Vector<uint32_t>;
using int16x32_t = xpusim::Vector<int16_t>;
using bfloat16x32_t = xpusim::Vector<uint16_t>;
using int8x64_t = xpusim::Vector<int8_t>;
using uint8x64_t = xpusim::Vector<uint8_t>;
#if __xpu_subarch__ >= 3
using float16x32_t = xpusim::Vector<half>;
#else
using float16x32_t = bfloat16x32_t;
#endif

#define XPUSIM_INTRINSIC(Result, name, parameters, ...) Result name(XPUSIM_LIST parameters, SIM_LINE);
#define XPUSIM_DEFAULT(value) = value
#define XPUSIM_ON(chip) (__xpu_subarch__ == chip)
#include "../../intrinsics.h"
#undef XPUSIM_INTRINSIC
#undef XPUSIM_DEFAULT
#undef XPUSIM_ON
