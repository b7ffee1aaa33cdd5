// The vector intrinsics, each as XPUSIM_INTRINSIC(result, name, (parameters), meaning). xtdk_simd.h reads this
// list for the declarations, and vector.cc for the definitions. Bit i of a mask governs lane i: where it is
// clear, an _mz form gives zero and an _mh form gives the lane of its hold operand.

#define XPUSIM_LIST(...) __VA_ARGS__
#define XPUSIM_MASK int mask XPUSIM_DEFAULT(-1)

// Memory. The offsets of gathers and scatters are in bytes.
#define XPUSIM_MASKED_MEMORY(s, S, t, V, Mask)                                                                  \
  XPUSIM_INTRINSIC(V, vload_##s##_##t##_mz, (const void* p, Mask), load(S, p, V{}, mask))                       \
  XPUSIM_INTRINSIC(V, vload_##s##_##t##_mh, (const void* p, V hold, Mask), load(S, p, hold, mask))              \
  XPUSIM_INTRINSIC(void, vstore_##s##_##t##_mz, (void* p, V v, Mask), store(S, p, select(mask, v, V{}), -1))    \
  XPUSIM_INTRINSIC(void, vstore_##s##_##t##_mh, (void* p, V v, Mask), store(S, p, v, mask))
#define XPUSIM_MEMORY_IN(s, S, t, V, I)                                                                         \
  XPUSIM_MASKED_MEMORY(s, S, t, V, XPUSIM_MASK)                                                                 \
  XPUSIM_INTRINSIC(V, vload_##s##_##t, (const void* p), load<V>(S, p))                                          \
  XPUSIM_INTRINSIC(void, vstore_##s##_##t, (void* p, V v), store(S, p, v, -1))                                  \
  XPUSIM_INTRINSIC(V, vgather_##s##_##t, (const void* p, I at), gather(S, p, at, V{}, -1))                      \
  XPUSIM_INTRINSIC(V, vgather_##s##_##t##_mz, (const void* p, I at, XPUSIM_MASK), gather(S, p, at, V{}, mask))  \
  XPUSIM_INTRINSIC(V, vgather_##s##_##t##_mh, (const void* p, I at, V hold, XPUSIM_MASK),                       \
                   gather(S, p, at, hold, mask))                                                                \
  XPUSIM_INTRINSIC(void, vscatter_##s##_##t, (void* p, V v, I at), scatter(S, p, at, v, -1))                    \
  XPUSIM_INTRINSIC(void, vscatter_##s##_##t##_mh, (void* p, V v, I at, XPUSIM_MASK), scatter(S, p, at, v, mask))
#define XPUSIM_MEMORY(t, I) XPUSIM_MEMORY_IN(lm, Lm, t, t##_t, I) XPUSIM_MEMORY_IN(sm, Sm, t, t##_t, I)

// Arithmetic. An sv form takes a scalar S first, and r is a rounding suffix with its mode.
#define XPUSIM_BINARY_ON(name, Op, A, V, r, mode)                                                               \
  XPUSIM_INTRINSIC(V, name##r, (A a, V b), ROUNDED(mode, binary<Op>(a, b)))                                     \
  XPUSIM_INTRINSIC(V, name##_mz##r, (A a, V b, XPUSIM_MASK), select(mask, ROUNDED(mode, binary<Op>(a, b)), V{})) \
  XPUSIM_INTRINSIC(V, name##_mh##r, (A a, V b, V hold, XPUSIM_MASK),                                            \
                   select(mask, ROUNDED(mode, binary<Op>(a, b)), hold))
#define XPUSIM_ROUNDED(op, Op, t, S, r, mode) \
  XPUSIM_BINARY_ON(vv##op##_##t, Op, t##_t, t##_t, r, mode) XPUSIM_BINARY_ON(sv##op##_##t, Op, S, t##_t, r, mode)
#define XPUSIM_BINARY(op, Op, t, S) XPUSIM_ROUNDED(op, Op, t, S, , Nearest)
#define XPUSIM_MAC_ON(name, A, V, r, mode)                                                                       \
  XPUSIM_INTRINSIC(V, name##r, (A a, V b, V c), ROUNDED(mode, mac(a, b, c)))                                     \
  XPUSIM_INTRINSIC(V, name##_mz##r, (A a, V b, V c, XPUSIM_MASK), select(mask, ROUNDED(mode, mac(a, b, c)), V{})) \
  XPUSIM_INTRINSIC(V, name##_mh##r, (A a, V b, V c, XPUSIM_MASK), select(mask, ROUNDED(mode, mac(a, b, c)), c))
#define XPUSIM_SUMS(t, S, r, mode)                                                                               \
  XPUSIM_ROUNDED(add, Add, t, S, r, mode) XPUSIM_ROUNDED(sub, Sub, t, S, r, mode)                                \
  XPUSIM_ROUNDED(mul, Mul, t, S, r, mode)                                                                        \
  XPUSIM_MAC_ON(vvmac_##t, t##_t, t##_t, r, mode) XPUSIM_MAC_ON(svmac_##t, S, t##_t, r, mode)

// A comparison gives a mask, and its hold operand comes last.
#define XPUSIM_COMPARE_ON(name, Op, A, V)                                                                       \
  XPUSIM_INTRINSIC(int, name, (A a, V b), compare<Op>(a, b, -1, 0))                                             \
  XPUSIM_INTRINSIC(int, name##_mz, (A a, V b, XPUSIM_MASK), compare<Op>(a, b, mask, 0))                         \
  XPUSIM_INTRINSIC(int, name##_mh, (A a, V b, XPUSIM_MASK, int hold XPUSIM_DEFAULT(-1)),                        \
                   compare<Op>(a, b, mask, hold))
#define XPUSIM_COMPARE(op, Op, t, S) \
  XPUSIM_COMPARE_ON(vv##op##_##t, Op, t##_t, t##_t) XPUSIM_COMPARE_ON(sv##op##_##t, Op, S, t##_t)

#define XPUSIM_ARITHMETIC(t, S)                                                                                 \
  XPUSIM_SUMS(t, S, , Nearest) XPUSIM_BINARY(min, Min, t, S) XPUSIM_BINARY(max, Max, t, S)                      \
  XPUSIM_BINARY(and, And, t, S) XPUSIM_BINARY(or, Or, t, S) XPUSIM_BINARY(xor, Xor, t, S)                       \
  XPUSIM_BINARY(nor, Nor, t, S) XPUSIM_BINARY(xnor, Xnor, t, S)                                                 \
  XPUSIM_COMPARE(lt, Lt, t, S) XPUSIM_COMPARE(le, Le, t, S)                                                     \
  XPUSIM_COMPARE(eq, Eq, t, S) XPUSIM_COMPARE(neq, Ne, t, S)                                                    \
  XPUSIM_INTRINSIC(t##_t, vvmerge_l_##t, (t##_t a, t##_t b), interleave(a, b, 0))                               \
  XPUSIM_INTRINSIC(t##_t, vvmerge_h_##t, (t##_t a, t##_t b), interleave(a, b, 1))                               \
  XPUSIM_INTRINSIC(t##_t, vsllp_##t, (int bits, t##_t v), slide(v, bits, true))                                 \
  XPUSIM_INTRINSIC(t##_t, vsrlp_##t, (int bits, t##_t v), slide(v, bits, false))                                \
  XPUSIM_INTRINSIC(S, vextract_##t, (t##_t v, int mask XPUSIM_DEFAULT(1)), extract(v, mask))

// Between 16 floats and the low or the high half of 32 narrow ones, of format F.
#define XPUSIM_NARROW(f, F, V)                                                                                  \
  XPUSIM_INTRINSIC(float32x16_t, v##f##2float_l, (V v), widen<F>(v, 0))                                         \
  XPUSIM_INTRINSIC(float32x16_t, v##f##2float_h, (V v), widen<F>(v, 1))                                         \
  XPUSIM_INTRINSIC(V, vfloat2##f##_l, (float32x16_t v, V hold), narrow<F>(v, hold, 0))                          \
  XPUSIM_INTRINSIC(V, vfloat2##f##_h, (float32x16_t v, V hold), narrow<F>(v, hold, 1))                          \
  XPUSIM_INTRINSIC(V, vfloat2##f##_lh, (float32x16_t low, float32x16_t high),                                   \
                   narrow<F>(high, narrow<F>(low, V{}, 0), 1))

XPUSIM_MEMORY(float32x16, int32x16_t)
XPUSIM_MEMORY(int32x16, int32x16_t)
XPUSIM_MEMORY(uint32x16, int32x16_t)
XPUSIM_MEMORY(int16x32, int16x32_t)
XPUSIM_MEMORY(bfloat16x32, int16x32_t)

XPUSIM_ARITHMETIC(float32x16, float)
XPUSIM_ARITHMETIC(int32x16, int32_t)
XPUSIM_ARITHMETIC(uint32x16, uint32_t)
XPUSIM_SUMS(float32x16, float, _rz, TowardZero)
XPUSIM_SUMS(float32x16, float, _ru, Upward)
XPUSIM_SUMS(float32x16, float, _rd, Downward)

// The count comes first, in the vv forms too.
XPUSIM_BINARY(sll, Sll, int32x16, int32_t) XPUSIM_BINARY(sll, Sll, uint32x16, uint32_t)
XPUSIM_BINARY(srl, Srl, int32x16, int32_t) XPUSIM_BINARY(srl, Srl, uint32x16, uint32_t)
XPUSIM_BINARY(sra, Sra, int32x16, int32_t)

// XPU3's headers declare most of these too, but there they are reported to be illegal instructions.
#if XPUSIM_ON(2)
XPUSIM_ARITHMETIC(bfloat16x32, int32_t)
XPUSIM_NARROW(fp16, half, bfloat16x32_t)
XPUSIM_NARROW(bf16, uint16_t, bfloat16x32_t)
#endif

#if XPUSIM_ON(3)
XPUSIM_MEMORY(float16x32, int16x32_t)
XPUSIM_ARITHMETIC(float16x32, half)
// Only the result's type tells the two chips' vfloat2fp16_lh apart, so each needs a namespace for its symbol.
inline namespace xpusim_xpu3 {
XPUSIM_NARROW(fp16, half, float16x32_t)
}

#define XPUSIM_FIXED(r, mode)                                                                                   \
  XPUSIM_INTRINSIC(int32x16_t, vfloat2fix##r, (float32x16_t v), ROUNDED(mode, to_integers(v)))                  \
  XPUSIM_INTRINSIC(float32x16_t, vfix2float##r, (int32x16_t v), ROUNDED(mode, to_floats(v, 0)))
XPUSIM_FIXED(, Nearest) XPUSIM_FIXED(_rz, TowardZero) XPUSIM_FIXED(_ru, Upward) XPUSIM_FIXED(_rd, Downward)

XPUSIM_INTRINSIC(float32x16_t, vabs_float32x16, (float32x16_t v), absolute(v))
XPUSIM_INTRINSIC(int32x16_t, vabs_int32x16, (int32x16_t v), absolute(v))
XPUSIM_INTRINSIC(float, vrmax_float32x16, (float32x16_t v), largest(v))
XPUSIM_INTRINSIC(int32_t, vrmax_int32x16, (int32x16_t v), largest(v))
XPUSIM_INTRINSIC(uint32_t, vrmax_uint32x16, (uint32x16_t v), largest(v))

#define XPUSIM_WIDE_MASK unsigned long long mask XPUSIM_DEFAULT(-1)
XPUSIM_MASKED_MEMORY(lm, Lm, int8x64, int8x64_t, XPUSIM_WIDE_MASK)
XPUSIM_MASKED_MEMORY(sm, Sm, int8x64, int8x64_t, XPUSIM_WIDE_MASK)
#define XPUSIM_BYTES(q, quarter)                                                                                \
  XPUSIM_INTRINSIC(float32x16_t, vfix82float_##q, (int8x64_t v), to_floats(v, quarter))                         \
  XPUSIM_INTRINSIC(float32x16_t, vufix82float_##q, (uint8x64_t v), to_floats(v, quarter))                       \
  XPUSIM_INTRINSIC(int8x64_t, vfloat2fix8_##q, (int8x64_t hold, float32x16_t v), to_bytes(v, hold, quarter))    \
  XPUSIM_INTRINSIC(uint8x64_t, vfloat2ufix8_##q, (uint8x64_t hold, float32x16_t v), to_bytes(v, hold, quarter))
XPUSIM_BYTES(ll, 0) XPUSIM_BYTES(lh, 1) XPUSIM_BYTES(hl, 2) XPUSIM_BYTES(hh, 3)
#endif
