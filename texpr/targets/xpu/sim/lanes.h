// What the vector operations do to one lane.
//
// A lane that holds the poison pattern is junk, and so is whatever is computed from it. Only operations that
// move or keep whole bytes treat it as plain bits, so that good data can be packed beside it.
#pragma once
#include <type_traits>

#include "machine.h"
#include "xpu/kernel/xtdk_simd.h"

namespace xpusim {

enum Op { Add, Sub, Mul, Min, Max, And, Or, Xor, Nor, Xnor, Sll, Srl, Sra, Lt, Le, Eq, Ne };

// A lane of uint16_t is a bfloat16.
template <class T> constexpr bool kIsFloat = std::is_same_v<T, float> || sizeof(T) == 2;
template <class T> using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

template <class T> auto value_of(T lane) {
  if constexpr (std::is_same_v<T, uint16_t>) return from_bfloat16(lane);
  else if constexpr (std::is_same_v<T, half>) return float(lane);
  else return lane;
}

template <class T, class Value> T lane_of(Value value) {
  if constexpr (std::is_same_v<T, uint16_t>) return to_bfloat16(value);
  else return T(value);
}

// As an integer the pattern is an ordinary number, so it is junk only while no real data has held it.
inline bool is_junk(uint32_t bits) { return state.watch_poison & ((bits & 0x7FFFFFFF) == kPoison32); }

// Whether `and` with this keeps whole bytes, or makes a small number, such as a safe index, of anything.
inline bool is_harmless(uint32_t mask) { return mask == (mask & 0x01010101) * 0xFF || mask <= 0xFFFF; }

template <Op op> uint32_t bitwise(uint32_t a, uint32_t b) {
  if constexpr (op == And)
    return (is_junk(a) && !is_harmless(b)) || (is_junk(b) && !is_harmless(a)) ? kPoison32 : a & b;
  if constexpr (op == Sll || op == Srl || op == Sra) {
    if (a > 31 || (is_junk(b) && a % 8)) return kPoison32;  // What a larger count does is not documented.
    return op == Sll ? b << a : op == Srl ? b >> a : uint32_t(int32_t(b) >> a);
  }
  uint32_t result = op == Or || op == Nor ? a | b : a ^ b;
  return is_junk(a) || is_junk(b) ? kPoison32 : op == Nor || op == Xnor ? ~result : result;
}

template <Op op, class T> T extreme(T a, T b) {
  T result = (op == Min ? b < a : b > a) ? b : a;
  // On integers these are the way to clamp an index, so there junk does not last.
  if constexpr (std::is_same_v<T, float>) {
    if (a != a || b != b) result = is_poison(a) ? a : is_poison(b) ? b : (a != a) == extremes_keep_nan ? a : b;
  }
  return result;
}

template <Op op, class T> T apply(T a, T b) {
  if constexpr (op >= And) {
    return bit_cast<T>(Bits<T>(bitwise<op>(bit_cast<Bits<T>>(a), bit_cast<Bits<T>>(b))));
  } else if constexpr (op >= Min) {
    return lane_of<T>(extreme<op>(value_of(a), value_of(b)));
  } else {
    auto x = value_of(a), y = value_of(b);
    T result = lane_of<T>(op == Add ? x + y : op == Sub ? x - y : x * y);
    if constexpr (!kIsFloat<T>) result = is_junk(a) || is_junk(b) ? kPoison32 : result;
    return result;
  }
}

template <Op op, class T> bool holds(T a, T b) {
  auto x = value_of(a), y = value_of(b);
  return op == Lt ? x < y : op == Le ? x <= y : op == Eq ? x == y : x != y;
}

}  // namespace xpusim
