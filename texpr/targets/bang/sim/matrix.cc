// Transposition, the packing of weights, and matrix multiplication.
#include "machine.h"

namespace bangsim {
namespace {

// Where row r of n lies once packed: WRAM's 16 banks take four rows each in turn.
uint64_t packed_row(uint64_t r, uint64_t n) { return r % 64 / 4 * (n / 16) + r / 64 * 4 + r % 4; }

template <class Word> void transpose_words(void* dst, const void* src, size_t height, size_t width) {
  for (size_t y = 0; y < height; ++y)
    for (size_t x = 0; x < width; ++x)
      static_cast<Word*>(dst)[x * height + y] = static_cast<const Word*>(src)[y * width + x];
}

[[gnu::noinline]] void transpose(Line line, size_t item, void* dst, const void* src, uint64_t height,
                                 uint64_t width) {
  enter("__bang_transpose", line);
  positive("the height", height);
  positive("the width", width);
  uint64_t size = times(height * width, item);
  destination(dst, size);
  source("src", src, size, dst, size, Overlap::Apart);
  state.counters.vector_flops += height * width;
  if (item == 4) transpose_words<uint32_t>(dst, src, height, width);
  if (item == 2) transpose_words<uint16_t>(dst, src, height, width);
  if (item == 1) transpose_words<uint8_t>(dst, src, height, width);
}

[[gnu::noinline]] void reshape_filter(Line line, size_t item, void* dst, const void* src, uint64_t n,
                                      uint64_t row_length) {
  enter("__bang_reshape_filter", line);
  positive("n", n);
  positive("h * w * c", row_length != 0);
  uint64_t row = times(row_length, item), size = times(n, row);
  if (n % 64) fail("n is %lu, and must be a multiple of 64", n);
  if (row % 32) fail("h * w * c is %lu bytes, and must be a multiple of 32", row);
  destination(dst, size);
  source("src", src, size, dst, size, Overlap::Apart);
  state.counters.vector_flops += n * row_length;
  for (uint64_t r = 0; r < n; ++r)
    memcpy(static_cast<char*>(dst) + packed_row(r, n) * row, static_cast<const char*>(src) + r * row, row);
}

// Adds up over k in order, for one row of a and 16 columns of b that lie as [k][16].
void multiply_panel(float* dst, size_t count, const float* a, const float* panel, size_t k) {
  typedef float Four __attribute__((vector_size(16), aligned(4)));
  const Four* b = reinterpret_cast<const Four*>(panel);
  Four sums[4] = {};
  for (size_t i = 0; i < k; ++i)
    for (int j = 0; j < 4; ++j) sums[j] += a[i] * b[4 * i + j];
  memcpy(dst, sums, count * sizeof(float));
}

[[gnu::noinline]] void matmul(Line line, Type type, float* dst, const void* a, const void* b, uint64_t m,
                              uint64_t k, uint64_t n) {
  enter("__bang_matmul", line);
  positive("M", m);
  positive("K", k);
  positive("N", n);
  uint64_t row = k * size_of(type), padded = (n + 63) / 64 * 64, b_size = times(padded, row);
  if (row % 64) fail("K is %lu, and must be a multiple of %lu", k, 64 / size_of(type));
  destination(dst, times(m * n, sizeof(float)));
  source("a", a, times(m, row), dst, m * n * sizeof(float), Overlap::Apart);
  operand("b, with N rounded up to 64,", b, b_size, kWram, Access::Read);
  if (uintptr_t(b) % 32) fail("b must be aligned to 32 bytes");
  // A flat copy is dealt out to the banks by its size, so any other size would scramble the rows.
  if (weights_at(b) != b_size)
    fail("b must come from one flat copy of %lu bytes, but comes from one of %lu", b_size, weights_at(b));
  state.counters.multiply_adds += m * k * n;
  float *left = lanes<float>[0], *right = lanes<float>[1], *panel = lanes<float>[2];
  load(left, a, type, m * k);
  load(right, b, type, padded * k);
  for (uint64_t first = 0; first < n; first += 16) {
    for (uint64_t j = 0; j < 16; ++j) {
      const float* column = right + packed_row(first + j, padded) * k;
      for (uint64_t i = 0; i < k; ++i) panel[16 * i + j] = column[i];
    }
    for (uint64_t r = 0; r < m; ++r)
      multiply_panel(dst + r * n + first, n - first < 16 ? n - first : 16, left + r * k, panel, k);
  }
}

}  // namespace
}  // namespace bangsim

using namespace bangsim;

#define DEFINE(T, name)                                                         \
  void name(T* dst, const T* src, unsigned height, unsigned width, Line line) { \
    transpose(line, sizeof(T), dst, src, height, width);                        \
  }
BANGSIM_TRANSPOSE(DEFINE)
#undef DEFINE

#define DEFINE(T, name)                                                                        \
  void name(T* dst, const T* src, unsigned n, unsigned h, unsigned w, unsigned c, Line line) { \
    reshape_filter(line, sizeof(T), dst, src, n, times(uint64_t(h) * w, c));                   \
  }
BANGSIM_RESHAPE_FILTER(DEFINE)
#undef DEFINE

#define DEFINE(T, name)                                                                          \
  void name(float* dst, const T* a, const T* b, unsigned m, unsigned k, unsigned n, Line line) { \
    matmul(line, type_of<T>, dst, a, b, m, k, n);                                                \
  }
BANGSIM_MATMUL(DEFINE)
#undef DEFINE
