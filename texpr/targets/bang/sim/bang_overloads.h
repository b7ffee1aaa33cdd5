// Which element types each vector intrinsic takes. bang.h declares from these tables, and the runtime
// defines from them. A table calls X(type, name, ...) once for each overload.
#pragma once

#if __BANG_ARCH__ >= 592
#define BANGSIM_BFLOAT16(X, ...) X(bfloat16_t, __VA_ARGS__)
#else
#define BANGSIM_BFLOAT16(X, ...)
#endif
#define BANGSIM_WIDE(X, ...) X(float, __VA_ARGS__) BANGSIM_BFLOAT16(X, __VA_ARGS__)
#define BANGSIM_FLOATS(X, ...) BANGSIM_WIDE(X, __VA_ARGS__) X(half, __VA_ARGS__)
#define BANGSIM_SIGNED(X, ...) X(int, __VA_ARGS__) X(short, __VA_ARGS__) X(char, __VA_ARGS__)
#define BANGSIM_UNSIGNED(X, ...) \
  X(unsigned, __VA_ARGS__) X(unsigned short, __VA_ARGS__) X(unsigned char, __VA_ARGS__)
#define BANGSIM_NUMBERS(X, ...) BANGSIM_FLOATS(X, __VA_ARGS__) BANGSIM_SIGNED(X, __VA_ARGS__)
#define BANGSIM_ALL(X, ...) BANGSIM_NUMBERS(X, __VA_ARGS__) BANGSIM_UNSIGNED(X, __VA_ARGS__)

// (dst, a, b, n), with the operation and whether dst may be b. It may always be a.
#define BANGSIM_BINARY(X)                                                                   \
  BANGSIM_NUMBERS(X, __bang_add, Add, Same) BANGSIM_NUMBERS(X, __bang_mul, Mul, Same)       \
  BANGSIM_NUMBERS(X, __bang_sub, Sub, Same) X(unsigned char, __bang_sub, Sub, Same)         \
  BANGSIM_ALL(X, __bang_maxequal, Max, Apart) BANGSIM_ALL(X, __bang_minequal, Min, Apart)   \
  BANGSIM_NUMBERS(X, __bang_eq, Eq, Same) BANGSIM_NUMBERS(X, __bang_ne, Ne, Same)           \
  BANGSIM_ALL(X, __bang_lt, Lt, Same) BANGSIM_ALL(X, __bang_ge, Ge, Same)                   \
  BANGSIM_FLOATS(X, __bang_gt, Gt, Same) BANGSIM_FLOATS(X, __bang_le, Le, Same)             \
  BANGSIM_NUMBERS(X, __bang_and, And, Apart) BANGSIM_NUMBERS(X, __bang_or, Or, Apart)       \
  BANGSIM_NUMBERS(X, __bang_xor, Xor, Apart)

// (dst, src, value, n)
#define BANGSIM_WITH_SCALAR(X)                                                              \
  BANGSIM_NUMBERS(X, __bang_add_scalar, Add) BANGSIM_NUMBERS(X, __bang_sub_scalar, Sub)     \
  BANGSIM_NUMBERS(X, __bang_mul_scalar, Mul)                                                \
  BANGSIM_ALL(X, __bang_maxeq_scalar, Max) BANGSIM_ALL(X, __bang_mineq_scalar, Min)         \
  BANGSIM_NUMBERS(X, __bang_eq_scalar, Eq) BANGSIM_NUMBERS(X, __bang_ne_scalar, Ne)         \
  BANGSIM_ALL(X, __bang_lt_scalar, Lt) BANGSIM_ALL(X, __bang_ge_scalar, Ge)                 \
  BANGSIM_FLOATS(X, __bang_gt_scalar, Gt) BANGSIM_FLOATS(X, __bang_le_scalar, Le)

// (dst, src, seg, n, seg_n)
#define BANGSIM_CYCLE(X)                                                                    \
  BANGSIM_NUMBERS(X, __bang_cycle_add, Add) BANGSIM_NUMBERS(X, __bang_cycle_sub, Sub)       \
  BANGSIM_NUMBERS(X, __bang_cycle_mul, Mul)                                                 \
  BANGSIM_ALL(X, __bang_cycle_maxequal, Max) BANGSIM_ALL(X, __bang_cycle_minequal, Min)

// (dst, src, n), with the operation and whether dst may be src. Both logarithms are to base 2.
#define BANGSIM_UNARY(X)                                                                    \
  BANGSIM_NUMBERS(X, __bang_abs, Abs, Same) BANGSIM_NUMBERS(X, __bang_not, Not, Same)       \
  X(float, __bang_floor, Floor, Apart) BANGSIM_WIDE(X, __bang_recip, Recip, Same)           \
  BANGSIM_WIDE(X, __bang_sqrt, Sqrt, Same) BANGSIM_WIDE(X, __bang_rsqrt, Rsqrt, Same)       \
  BANGSIM_WIDE(X, __bang_pow2, Pow2, Same) BANGSIM_WIDE(X, __bang_log2, Log2, Same)         \
  BANGSIM_WIDE(X, __bang_log, Log2, Same)

// (dst, src, n)
#define BANGSIM_GROUP_SUM(X) BANGSIM_FLOATS(X, __bang_reduce_sum, Add)
#define BANGSIM_EXTREME(X) BANGSIM_FLOATS(X, __bang_argmax, Max) BANGSIM_FLOATS(X, __bang_argmin, Min)

// (dst, src, channels, height, width, kernel_h, kernel_w, stride_w, stride_h)
#define BANGSIM_POOL(X)                                                                     \
  BANGSIM_FLOATS(X, __bang_sumpool, Add) BANGSIM_FLOATS(X, __bang_maxpool, Max)             \
  BANGSIM_FLOATS(X, __bang_minpool, Min)

#define BANGSIM_FILL(X) BANGSIM_NUMBERS(X, __bang_write_value)
#define BANGSIM_TRANSPOSE(X) BANGSIM_ALL(X, __bang_transpose) X(int8_t, __bang_transpose)
#define BANGSIM_RESHAPE_FILTER(X)                                                           \
  X(float, __bang_reshape_filter) X(half, __bang_reshape_filter) X(int8_t, __bang_reshape_filter) \
  BANGSIM_SIGNED(X, __bang_reshape_filter) BANGSIM_UNSIGNED(X, __bang_reshape_filter)
#define BANGSIM_MATMUL(X) X(float, __bang_matmul) X(half, __bang_matmul) X(bfloat16_t, __bang_matmul)

// (dst, src, n). X(to, from, name, rounding, whether dst may be src)
#define BANGSIM_CONVERT(X)                                       \
  X(float, half, __bang_half2float, Nearest, Apart)              \
  X(half, float, __bang_float2half_rn, Nearest, Same)            \
  X(float, bfloat16_t, __bang_bfloat162float, Nearest, Apart)    \
  X(bfloat16_t, float, __bang_float2bfloat16_rn, Nearest, Same)  \
  X(float, unsigned char, __bang_uchar2float, Nearest, Same)     \
  X(unsigned char, float, __bang_float2uchar_tz, ToZero, Same)

// The same, followed by a fixed-point position.
#define BANGSIM_CONVERT_FIXED(X)                                 \
  X(int32_t, float, __bang_float2int32_tz, ToZero, Same)         \
  X(int32_t, float, __bang_float2int32_rn, Nearest, Same)        \
  X(float, int32_t, __bang_int322float_rn, Nearest, Same)        \
  X(int16_t, float, __bang_float2int16_tz, ToZero, Same)         \
  X(float, int16_t, __bang_int162float, Nearest, Apart)          \
  X(int8_t, float, __bang_float2int8_tz, ToZero, Same)           \
  X(int8_t, float, __bang_float2int8_rn, Nearest, Same)          \
  X(float, int8_t, __bang_int82float, Nearest, Apart)
