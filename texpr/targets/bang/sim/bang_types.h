// The types that the simulator's headers and its runtime share.
#pragma once
#include "sim.h"

// How a cast rounds on the device is not documented. Here it rounds to nearest even.
struct half {
  half() = default;
  half(float value) : bits_(sim::to_half(value)) {}
  operator float() const { return sim::from_half(bits_); }
  uint16_t bits_;
};

struct bfloat16_t {
  bfloat16_t() = default;
  bfloat16_t(float value) : bits_(sim::to_bfloat16(value)) {}
  operator float() const { return sim::from_bfloat16(bits_); }
  uint16_t bits_;
};
