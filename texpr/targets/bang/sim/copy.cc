// __memcpy and fills.
#include "machine.h"

namespace bangsim {
namespace {

struct Direction {
  const char* name;
  Space from, to;
};
// In the order of mluMemcpyDirection_t.
constexpr Direction kDirections[] = {
    {"__memcpy GDRAM2GDRAM", kGlobal, kGlobal}, {"__memcpy GDRAM2NRAM", kGlobal, kNram},
    {"__memcpy GDRAM2WRAM", kGlobal, kWram},   {"__memcpy NRAM2GDRAM", kNram, kGlobal},
    {"__memcpy NRAM2NRAM", kNram, kNram},     {"__memcpy NRAM2WRAM", kNram, kWram},
    {"__memcpy WRAM2GDRAM", kWram, kGlobal},   {"__memcpy WRAM2NRAM", kWram, kNram},
};

struct Copy {
  char* dst;
  const char* src;
  int64_t size, dst_stride, src_stride, count;
};

// The flat copies that WRAM holds intact. Each covers at least 16 bytes of its own.
struct Weights {
  const char* begin;
  uint64_t size;
} weights[kMaxOnChip / 16];
size_t weights_count;

void note_weights(const char* begin, uint64_t size, bool flat) {
  size_t kept = 0;
  for (size_t i = 0; i < weights_count; ++i)
    if (weights[i].begin >= begin + size || weights[i].begin + weights[i].size <= begin)
      weights[kept++] = weights[i];
  if (flat) weights[kept++] = {begin, size};
  weights_count = kept;
}

const Direction& enter_copy(mluMemcpyDirection_t dir, unsigned size, Line line) {
  enter("__memcpy", line);
  if (unsigned(dir) >= sizeof kDirections / sizeof *kDirections) fail("%d is not a direction", int(dir));
  state.operation = kDirections[dir].name;
  positive("size", size);
  return kDirections[dir];
}

// Segments may interleave, so each source segment is compared with the next destination segment.
void check_apart(const Copy& copy) {
  for (int64_t i = 0; i < copy.count; ++i) {
    int64_t begin = copy.src + i * copy.src_stride - copy.dst;
    int64_t next = begin < copy.size ? 0 : (begin - copy.size) / copy.dst_stride + 1;
    if (next < copy.count && next * copy.dst_stride < begin + copy.size) fail("dst must not overlap src");
  }
}

void transfer(const Copy& copy, const Direction& direction, bool flat) {
  int64_t last = copy.count - 1, reach = last * copy.src_stride;
  uint64_t dst_span = last * copy.dst_stride + copy.size;
  Region& to = operand("dst", copy.dst, dst_span, direction.to, Access::Write);
  Region& from = reach < 0 ? operand("src", copy.src + reach, copy.size - reach, direction.from, Access::Read)
                           : operand("src", copy.src, copy.size + reach, direction.from, Access::Read);
  bool to_wram = to.space == kWram, from_wram = from.space == kWram;
  if ((to_wram && uintptr_t(copy.dst) % 8) || (from_wram && uintptr_t(copy.src) % 8))
    fail("a WRAM address must be a multiple of 8 bytes");
  if (flat && (to_wram || from_wram) && copy.size % 16)
    fail("size is %ld, and a WRAM copy must be a multiple of 16 bytes", copy.size);
  if (to_wram && copy.dst_stride % 8) fail("a WRAM stride must be a multiple of 8 bytes");
  if (to.space == from.space) check_apart(copy);
  if (to_wram) note_weights(copy.dst, dst_span, flat);
  for (int64_t i = 0; i < copy.count; ++i) {
    char* dst = copy.dst + i * copy.dst_stride;
    const char* src = copy.src + i * copy.src_stride;
    if (from.space == kGlobal) read_global(from, src, copy.size);
    memcpy(dst, src, copy.size);
    if (to.space == kGlobal) wrote_global(to, dst, copy.size);
  }
}

template <class T> void fill(void* dst, unsigned n, T value, Line line) {
  enter("__bang_write_value", line);
  positive("the count", n);
  destination(dst, n * sizeof value);
  state.counters.vector_flops += n;
  for (size_t i = 0; i < n; ++i) static_cast<T*>(dst)[i] = value;
}

}  // namespace

void forget_weights() { weights_count = 0; }

uint64_t weights_at(const void* pointer) {
  for (size_t i = 0; i < weights_count; ++i)
    if (weights[i].begin == pointer) return weights[i].size;
  return 0;
}

}  // namespace bangsim

using namespace bangsim;

void __memcpy(void* dst, const void* src, unsigned size, mluMemcpyDirection_t dir, Line line) {
  const Direction& direction = enter_copy(dir, size, line);
  transfer({static_cast<char*>(dst), static_cast<const char*>(src), size, size, size, 1}, direction, true);
}

void __memcpy(void* dst, const void* src, unsigned size, mluMemcpyDirection_t dir, unsigned dst_stride,
              int src_stride, unsigned segnum, Line line) {
  const Direction& direction = enter_copy(dir, size, line);
  if (segnum > 65535) fail("segnum is %d, and must be from 0 to 65535", int(segnum));
  if (dst_stride < size) fail("dst_stride is %u, which is below the size of %u", dst_stride, size);
  transfer({static_cast<char*>(dst), static_cast<const char*>(src), size, dst_stride, src_stride, segnum + 1},
           direction, false);
}

#define DEFINE(T, name) \
  void name(void* dst, unsigned n, T value, Line line) { fill(dst, n, value, line); }
BANGSIM_FILL(DEFINE)
#undef DEFINE
