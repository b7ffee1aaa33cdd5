// Number formats, and the conversions between them.
#include "machine.h"

namespace bangsim {

// Poison stays poison in every format, and no other NaN turns into it.

float from_half(uint16_t bits) {
  uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = bits & 0x7FFF;
  if (rest == kPoison16) return bit_cast<float>(sign | kPoison32);
  if (rest >= 0x7C00) return bit_cast<float>(sign | 0x7F800000 | rest << 13);
  if (rest >= 0x0400) return bit_cast<float>(sign | ((rest << 13) + ((127 - 15) << 23)));
  return bit_cast<float>(sign | bit_cast<uint32_t>(rest * 0x1p-24f));
}

uint16_t to_half(float value) {
  uint32_t bits = bit_cast<uint32_t>(value), sign = bits >> 16 & 0x8000, rest = bits & 0x7FFFFFFF;
  float size = __builtin_fabsf(value);
  if (value != value) return sign | (is_poison(value) ? kPoison16 : 0x7E00);
  if (size >= 65520.0f) return sign | 0x7C00;
  if (size < 0x1p-14f) return sign | uint32_t(__builtin_rintf(size * 0x1p24f));
  return sign | (rest - ((127 - 15) << 23) + 0xFFF + (rest >> 13 & 1)) >> 13;
}

float from_bfloat16(uint16_t bits) {
  return bit_cast<float>(uint32_t(bits) << 16 | ((bits & 0x7FFF) == kPoison16 ? kPoison32 : 0));
}

uint16_t to_bfloat16(float value) {
  uint32_t bits = bit_cast<uint32_t>(value);
  if (value != value) return (bits >> 16 & 0x8000) | (is_poison(value) ? kPoison16 : 0x7FC0);
  return (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

namespace {

template <class To, class From> void cast(void* dst, const void* src, size_t n) {
  for (size_t i = 0; i < n; ++i) static_cast<To*>(dst)[i] = To(static_cast<const From*>(src)[i]);
}

enum class Rounding { Nearest, ToZero };

// Saturates, and NaN does so too.
int64_t to_integer(float value, Type type, Rounding rounding) {
  int bits = 8 * size_of(type);
  int64_t low = type >= Type::Uint32 ? 0 : -(int64_t(1) << (bits - 1)), high = low + (int64_t(1) << bits) - 1;
  if (value != value) return __builtin_signbit(value) ? low : high;
  double whole = rounding == Rounding::Nearest ? __builtin_rintf(value) : value;
  return whole <= low ? low : whole >= high ? high : int64_t(whole);
}

void convert(const char* name, Line line, void* dst, Type to, const void* src, Type from, unsigned n,
             int position, Rounding rounding, Overlap overlap) {
  enter(name, line);
  positive("the count", n);
  if (position != 0) fail("the position is %d, and only 0 is simulated", position);
  destination(dst, n * size_of(to));
  source("src", src, n * size_of(from), dst, n * size_of(to), overlap);
  machine.report.vector_elements += n;
  float* reals = lanes<float>[0];
  int64_t* integers = lanes<int64_t>[0];
  if (is_float(from)) {
    load(reals, src, from, n);
  } else {
    load(integers, src, from, n);
    cast<float, int64_t>(reals, integers, n);
  }
  if (is_float(to)) return store(dst, to, reals, n);
  for (size_t i = 0; i < n; ++i) integers[i] = to_integer(reals[i], to, rounding);
  store(dst, to, integers, n);
}

}  // namespace

uint64_t size_of(Type type) {
  constexpr uint64_t sizes[] = {4, 2, 2, 4, 2, 1, 4, 2, 1};
  return sizes[int(type)];
}

void load(float* lanes, const void* src, Type type, size_t n) {
  if (type == Type::Half) return cast<float, half>(lanes, src, n);
  if (type == Type::Bfloat16) return cast<float, bfloat16_t>(lanes, src, n);
  memcpy(lanes, src, n * sizeof(float));
}

void store(void* dst, Type type, const float* lanes, size_t n) {
  if (type == Type::Half) return cast<half, float>(dst, lanes, n);
  if (type == Type::Bfloat16) return cast<bfloat16_t, float>(dst, lanes, n);
  memcpy(dst, lanes, n * sizeof(float));
}

void load(int64_t* lanes, const void* src, Type type, size_t n) {
  switch (type) {
    case Type::Int32: return cast<int64_t, int32_t>(lanes, src, n);
    case Type::Int16: return cast<int64_t, int16_t>(lanes, src, n);
    case Type::Int8: return cast<int64_t, int8_t>(lanes, src, n);
    case Type::Uint32: return cast<int64_t, uint32_t>(lanes, src, n);
    case Type::Uint16: return cast<int64_t, uint16_t>(lanes, src, n);
    default: return cast<int64_t, uint8_t>(lanes, src, n);
  }
}

void store(void* dst, Type type, const int64_t* lanes, size_t n) {
  switch (size_of(type)) {
    case 4: return cast<uint32_t, int64_t>(dst, lanes, n);
    case 2: return cast<uint16_t, int64_t>(dst, lanes, n);
    default: return cast<uint8_t, int64_t>(dst, lanes, n);
  }
}

}  // namespace bangsim

using namespace bangsim;

float __half2float(half value) { return value; }
half __float2half_rn(float value) { return value; }
float __bfloat162float(bfloat16_t value) { return value; }
bfloat16_t __float2bfloat16_rn(float value) { return value; }

#define DEFINE(To, From, name, rounding, overlap)                                                          \
  void name(To* dst, const From* src, unsigned n, Line line) {                                             \
    convert(#name, line, dst, type_of<To>, src, type_of<From>, n, 0, Rounding::rounding, Overlap::overlap); \
  }
BANGSIM_CONVERT(DEFINE)
#undef DEFINE

#define DEFINE(To, From, name, rounding, overlap)                                                 \
  void name(To* dst, const From* src, unsigned n, int position, Line line) {                      \
    convert(#name, line, dst, type_of<To>, src, type_of<From>, n, position, Rounding::rounding,   \
            Overlap::overlap);                                                                    \
  }
BANGSIM_CONVERT_FIXED(DEFINE)
#undef DEFINE
