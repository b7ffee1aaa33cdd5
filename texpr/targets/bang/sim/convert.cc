// Number formats, and the conversions between them.
#include "machine.h"

namespace bangsim {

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
  state.counters.vector_flops += n;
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
