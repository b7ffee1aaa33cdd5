// The core of XPU C for the host's C++ compiler. __xpu_subarch__ chooses the chip.
#pragma once
#include "../../xpusim.h"

#define __global__
#define __device__
#define __host__
#define __local__
#define __simd__ __attribute__((__aligned__(64)))
// Where it is understood, the qualifier is replaced before the text gets here.
#define __shared__ _Pragma("GCC error \"__shared__ is simulated only in a device function's own declarations\"")
// A pointer's space is known from its address.
#define __global_ptr__
#define __shared_ptr__
#define _global_ptr_
#define _shared_ptr_

int core_id(SIM_LINE);
int core_num(SIM_LINE);
int cluster_id(SIM_LINE);
int cluster_num(SIM_LINE);

#define XPUSIM_TRANSFERS(X) X(GM2LM, Lm, In) X(LM2GM, Lm, Out) X(GM2SM, Sm, In) X(SM2GM, Sm, Out)
#define XPUSIM_DECLARE(name, ...)                            \
  void name(const void* src, void* dst, int size, SIM_LINE); \
  void name##_ASYNC(const void* src, void* dst, int size, SIM_LINE);
XPUSIM_TRANSFERS(XPUSIM_DECLARE)
#undef XPUSIM_DECLARE

template <int mask = 7> void mfence(XPUSIM_LINE) {
  static_assert(mask >= 1 && mask <= 7, "a fence's mask is made of LM 1, SM 2 and GM 4");
  xpusim::fence(mask, line);
}
inline void mfence_lm(XPUSIM_LINE) { mfence<1>(line); }
inline void mfence_sm(XPUSIM_LINE) { mfence<2>(line); }
inline void mfence_lm_sm(XPUSIM_LINE) { mfence<3>(line); }
inline void mfence_gm(XPUSIM_LINE) { mfence<4>(line); }
inline void mfence_lm_gm(XPUSIM_LINE) { mfence<5>(line); }
inline void mfence_sm_gm(XPUSIM_LINE) { mfence<6>(line); }
inline void mfence_lm_sm_gm(XPUSIM_LINE) { mfence<7>(line); }

void sync_all(SIM_LINE);
inline void sync_cluster(XPUSIM_LINE) { sync_all(line); }

// A linked load from SM, and a conditional store that gives 0 where it succeeds. Here it always does.
int SM2REG_atomic(const void* src, SIM_LINE);
float SM2REG_atomic(const float* src, SIM_LINE);
int REG2SM_atomic(int* dst, int value, SIM_LINE);
int REG2SM_atomic(float* dst, float value, SIM_LINE);

#if __xpu_subarch__ >= 3
// Atomics in GM. The value comes first, and each gives the old one.
#define XPUSIM_GM_ATOMICS(X)                                                                    \
  X(amoswap, value) X(amoadd, old + value) X(amosub, old - value)                               \
  X(amoand, old & value) X(amoor, old | value) X(amoxor, old ^ value)                           \
  X(amomin, value < old ? value : old) X(amomax, value > old ? value : old)
#define XPUSIM_DECLARE(name, ...) int name(int value, int* pointer, SIM_LINE);
XPUSIM_GM_ATOMICS(XPUSIM_DECLARE)
#undef XPUSIM_DECLARE
#endif
