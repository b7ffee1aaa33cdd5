// The types that the simulator's headers and its runtime share.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace bangsim {

// A type of its own, so that one argument too many is an error and not a line number.
enum class Line : int {};

float from_half(uint16_t bits);
float from_bfloat16(uint16_t bits);
uint16_t to_half(float value);
uint16_t to_bfloat16(float value);

}  // namespace bangsim

// The last parameter of every checked call: the caller's line.
#define BANGSIM_LINE ::bangsim::Line = ::bangsim::Line(__builtin_LINE())

// How a cast rounds on the device is not documented. Here it rounds to nearest even.
struct half {
  half() = default;
  half(float value) : bits_(bangsim::to_half(value)) {}
  operator float() const { return bangsim::from_half(bits_); }
  uint16_t bits_;
};

struct bfloat16_t {
  bfloat16_t() = default;
  bfloat16_t(float value) : bits_(bangsim::to_bfloat16(value)) {}
  operator float() const { return bangsim::from_bfloat16(bits_); }
  uint16_t bits_;
};
