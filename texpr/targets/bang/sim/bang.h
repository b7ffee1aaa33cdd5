// The device side of BANG C for the host's C++ compiler. __BANG_ARCH__ chooses the overloads.
#pragma once
#include "bang_math_decls.h"
#include "bang_overloads.h"
#include "bang_types.h"
#include "cnrt.h"
#include "math.h"

#if __BANG_ARCH__ >= 592
#define __MLU_NRAM_SIZE__ 512
#define __MLU_WRAM_SIZE__ 512
#else
#define __MLU_NRAM_SIZE__ 768
#define __MLU_WRAM_SIZE__ 1024
#endif

#define __mlu_global__
#define __mlu_entry__
#define __mlu_func__ inline
#define __mlu_device__

#define __nram__ SIM_ON_CHIP(2)
#define __wram__ SIM_ON_CHIP(3)

namespace bangsim {
// Axes 0 to 2 are X, Y and Z, and axis 3 is the flattened grid.
int task_id(int axis, SIM_LINE);
int task_dim(int axis, SIM_LINE);
}  // namespace bangsim

#define taskIdX (::bangsim::task_id(0))
#define taskIdY (::bangsim::task_id(1))
#define taskIdZ (::bangsim::task_id(2))
#define taskId (::bangsim::task_id(3))
#define taskDimX (::bangsim::task_dim(0))
#define taskDimY (::bangsim::task_dim(1))
#define taskDimZ (::bangsim::task_dim(2))
#define taskDim (::bangsim::task_dim(3))

float __half2float(half value);
half __float2half_rn(float value);
float __bfloat162float(bfloat16_t value);
bfloat16_t __float2bfloat16_rn(float value);

enum mluMemcpyDirection_t {
  GDRAM2GDRAM, GDRAM2NRAM, GDRAM2WRAM, NRAM2GDRAM, NRAM2NRAM, NRAM2WRAM, WRAM2GDRAM, WRAM2NRAM,
};

// Sizes and strides are in bytes, and segnum is the number of segments minus one.
void __memcpy(void* dst, const void* src, unsigned size, mluMemcpyDirection_t dir, SIM_LINE);
void __memcpy(void* dst, const void* src, unsigned size, mluMemcpyDirection_t dir, unsigned dst_stride,
              int src_stride, unsigned segnum, SIM_LINE);

// Every copy is synchronous, so these have nothing to wait for.
inline void __sync() {}
inline void __sync_io() {}
inline void __sync_move() {}
inline void __sync_compute() {}

#define BANGSIM_DECLARE(T, name, ...) void name(T* dst, const T* a, const T* b, unsigned n, SIM_LINE);
BANGSIM_BINARY(BANGSIM_DECLARE)
#undef BANGSIM_DECLARE

#define BANGSIM_DECLARE(T, name, ...) void name(T* dst, const T* src, T value, unsigned n, SIM_LINE);
BANGSIM_WITH_SCALAR(BANGSIM_DECLARE)
#undef BANGSIM_DECLARE

#define BANGSIM_DECLARE(T, name, ...) \
  void name(T* dst, const T* src, const T* seg, unsigned n, unsigned seg_n, SIM_LINE);
BANGSIM_CYCLE(BANGSIM_DECLARE)
#undef BANGSIM_DECLARE

#define BANGSIM_DECLARE(T, name, ...) void name(T* dst, const T* src, unsigned n, SIM_LINE);
BANGSIM_UNARY(BANGSIM_DECLARE)
BANGSIM_GROUP_SUM(BANGSIM_DECLARE)
BANGSIM_EXTREME(BANGSIM_DECLARE)
#undef BANGSIM_DECLARE

#define BANGSIM_DECLARE(T, name, ...)                                                                    \
  void name(T* dst, const T* src, unsigned channels, unsigned height, unsigned width, unsigned kernel_h, \
            unsigned kernel_w, unsigned stride_w, unsigned stride_h, SIM_LINE);
BANGSIM_POOL(BANGSIM_DECLARE)
#undef BANGSIM_DECLARE

// The type of the value, not of dst, sets the element width.
#define BANGSIM_DECLARE(T, name) void name(void* dst, unsigned n, T value, SIM_LINE);
BANGSIM_FILL(BANGSIM_DECLARE)
#undef BANGSIM_DECLARE

#define BANGSIM_DECLARE(T, name) \
  void name(T* dst, const T* src, unsigned height, unsigned width, SIM_LINE);
BANGSIM_TRANSPOSE(BANGSIM_DECLARE)
#undef BANGSIM_DECLARE

#define BANGSIM_DECLARE(T, name) \
  void name(T* dst, const T* src, unsigned n, unsigned h, unsigned w, unsigned c, SIM_LINE);
BANGSIM_RESHAPE_FILTER(BANGSIM_DECLARE)
#undef BANGSIM_DECLARE

#define BANGSIM_DECLARE(T, name) \
  void name(float* dst, const T* a, const T* b, unsigned m, unsigned k, unsigned n, SIM_LINE);
BANGSIM_MATMUL(BANGSIM_DECLARE)
#undef BANGSIM_DECLARE

#define BANGSIM_DECLARE(To, From, name, ...) void name(To* dst, const From* src, unsigned n, SIM_LINE);
BANGSIM_CONVERT(BANGSIM_DECLARE)
#undef BANGSIM_DECLARE

#define BANGSIM_DECLARE(To, From, name, ...) \
  void name(To* dst, const From* src, unsigned n, int position, SIM_LINE);
BANGSIM_CONVERT_FIXED(BANGSIM_DECLARE)
#undef BANGSIM_DECLARE
