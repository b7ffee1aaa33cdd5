// Intrinsics that work lane by lane, and libdevice.
#include "machine.h"

namespace bangsim {
namespace {

struct Call {
  const char* name;
  Line line;
  Type type;
  void* dst;
  const void* src;
  int64_t n;
};

// Checks what every call here has, and returns the size of a vector in bytes.
uint64_t start(const Call& call, Overlap overlap = Overlap::Same) {
  enter(call.name, call.line);
  positive("the count", call.n);
  uint64_t size = call.n * size_of(call.type);
  destination(call.dst, size);
  source("the first source", call.src, size, call.dst, size, overlap);
  state.counters.vector_flops += call.n;
  return size;
}

#define EACH(formula)                                  \
  for (size_t i = 0; i < n; ++i) {                     \
    [[maybe_unused]] Lane a = left[i], b = right[i];   \
    left[i] = formula;                                 \
  }                                                    \
  break

// `right` is ignored by an operation that takes one operand.
template <class Lane> void compute(Op op, Lane* __restrict left, const Lane* __restrict right, size_t n) {
  switch (op) {
    case Op::Add: EACH(a + b);
    case Op::Sub: EACH(a - b);
    case Op::Mul: EACH(a * b);
    case Op::Max: EACH(beats_max(a, b) ? b : a);
    case Op::Min: EACH(beats_min(a, b) ? b : a);
    case Op::Eq: EACH(a == b);
    case Op::Ne: EACH((a < b) | (a > b));  // On the device, NaN makes even this comparison false.
    case Op::Lt: EACH(a < b);
    case Op::Le: EACH(a <= b);
    case Op::Gt: EACH(a > b);
    case Op::Ge: EACH(a >= b);
    case Op::And: EACH((a != 0) & (b != 0));
    case Op::Or: EACH((a != 0) | (b != 0));
    case Op::Xor: EACH((a != 0) ^ (b != 0));
    case Op::Not: EACH(a == 0);
    case Op::Abs: EACH(a <= 0 ? 0 - a : a);
    case Op::Floor: EACH(__builtin_floorf(a));
    case Op::Recip: EACH(1.0f / a);
    case Op::Sqrt: EACH(__builtin_sqrtf(a));
    case Op::Rsqrt: EACH(1.0f / __builtin_sqrtf(a));
    case Op::Pow2: EACH(__builtin_exp2f(a));
    case Op::Log2: EACH(__builtin_log2f(a));
  }
}
#undef EACH

// The second operand is `period` elements, repeated.
template <class Lane> void apply_as(const Call& call, Op op, const void* second, int64_t period) {
  Lane *left = lanes<Lane>[0], *right = lanes<Lane>[1];
  load(left, call.src, call.type, call.n);
  if (second) {
    load(right, second, call.type, period);
    for (int64_t done = period; done < call.n; done *= 2)
      memcpy(right + done, right, (done < call.n - done ? done : call.n - done) * sizeof(Lane));
  }
  compute(op, left, right, call.n);
  store(call.dst, call.type, left, call.n);
}

void apply(const Call& call, Op op, const void* second, int64_t period) {
  (is_float(call.type) ? apply_as<float> : apply_as<int64_t>)(call, op, second, period);
}

// Not inlined, because hundreds of overloads call these.
[[gnu::noinline]] void binary(const Call& call, Op op, const void* b, Overlap overlap) {
  uint64_t size = start(call);
  source("the second source", b, size, call.dst, size, overlap);
  apply(call, op, b, call.n);
}

[[gnu::noinline]] void simple(const Call& call, Op op, const void* scalar, Overlap overlap) {
  start(call, overlap);
  apply(call, op, scalar, 1);
}

[[gnu::noinline]] void cycle(const Call& call, Op op, const void* seg, unsigned seg_n) {
  uint64_t size = start(call);
  positive("the segment's count", seg_n);
  if (call.n % seg_n) fail("the count %ld is not a multiple of the segment's count %u", call.n, seg_n);
  source("the segment", seg, seg_n * size_of(call.type), call.dst, size, Overlap::Apart);
  apply(call, op, seg, seg_n);
}

void start_pair(const Call& call, const float* b) {
  uint64_t size = start(call);
  source("the second source", b, size, call.dst, size, Overlap::Same);
}

}  // namespace
}  // namespace bangsim

using namespace bangsim;

#define DEFINE(T, name, op, overlap)                                               \
  void name(T* dst, const T* a, const T* b, unsigned n, Line line) {               \
    binary({#name, line, type_of<T>, dst, a, n}, Op::op, b, Overlap::overlap);     \
  }
BANGSIM_BINARY(DEFINE)
#undef DEFINE

#define DEFINE(T, name, op)                                                        \
  void name(T* dst, const T* src, T value, unsigned n, Line line) {                \
    simple({#name, line, type_of<T>, dst, src, n}, Op::op, &value, Overlap::Same); \
  }
BANGSIM_WITH_SCALAR(DEFINE)
#undef DEFINE

#define DEFINE(T, name, op)                                                              \
  void name(T* dst, const T* src, const T* seg, unsigned n, unsigned seg_n, Line line) { \
    cycle({#name, line, type_of<T>, dst, src, n}, Op::op, seg, seg_n);                   \
  }
BANGSIM_CYCLE(DEFINE)
#undef DEFINE

#define DEFINE(T, name, op, overlap)                                                   \
  void name(T* dst, const T* src, unsigned n, Line line) {                             \
    simple({#name, line, type_of<T>, dst, src, n}, Op::op, nullptr, Overlap::overlap); \
  }
BANGSIM_UNARY(DEFINE)
#undef DEFINE

#define DEFINE(name, host)                                                         \
  float __cn_scalar_##name##_f32(float x) { return host(x); }                      \
  void __cn_vector_##name##_f32(int n, float* dst, const float* src, Line line) {  \
    start({"__cn_vector_" #name "_f32", line, Type::Float, dst, src, n});          \
    for (int i = 0; i < n; ++i) dst[i] = host(src[i]);                             \
  }
BANGSIM_LIBDEVICE(DEFINE)
#undef DEFINE

float __cn_scalar_pow_f32(float a, float b) { return powf(a, b); }
float __cn_scalar_mod_f32(float a, float b) { return __builtin_fmodf(a, b); }

void __cn_vector_pow_f32(int n, float* dst, const float* a, const float* b, Line line) {
  start_pair({"__cn_vector_pow_f32", line, Type::Float, dst, a, n}, b);
  for (int i = 0; i < n; ++i) dst[i] = powf(a[i], b[i]);
}

void __cn_vector_div_f32_rn(int n, float* dst, const float* a, const float* b, Line line) {
  start_pair({"__cn_vector_div_f32_rn", line, Type::Float, dst, a, n}, b);
  for (int i = 0; i < n; ++i) dst[i] = a[i] / b[i];
}
