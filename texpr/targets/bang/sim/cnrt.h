// The part of the host runtime that a launcher needs, and what a launch is rewritten to.
#pragma once
#include "bang_types.h"

enum cnrtRet_t { cnrtSuccess = 0, cnrtErrorDeviceInvalid = 100005, cnrtErrorArgsInvalid = 100006 };

enum cnrtFunctionType_t {
  cnrtFuncTypeBlock = 1,
  cnrtFuncTypeUnion1 = 4,
  cnrtFuncTypeUnion2 = 8,
  cnrtFuncTypeUnion4 = 16,
  cnrtFuncTypeUnion8 = 32,
  cnrtFuncTypeUnion16 = 64,
};

enum cnrtDeviceAttr_t {
  cnrtAttrMaxDimX = 0x201,
  cnrtAttrMaxDimY = 0x202,
  cnrtAttrMaxDimZ = 0x203,
  cnrtAttrClusterCount = 0x205,
  cnrtAttrMcorePerCluster = 0x206,
  cnrtAttrISAVersion = 0x20a,
  cnrtAttrNramSizePerMcore = 0x302,
  cnrtAttrWramSizePerMcore = 0x303,
};

struct cnrtDim3_t {
  unsigned x, y, z;
};
namespace sim {
struct Queue;
}
typedef sim::Queue* cnrtQueue_t;

// C++ linkage keeps these apart from a real libcnrt in the same process.
cnrtRet_t cnrtGetDevice(int* device);
cnrtRet_t cnrtDeviceGetAttribute(int* value, cnrtDeviceAttr_t attr, int device);
cnrtRet_t cnrtQueueSync(cnrtQueue_t queue);
cnrtRet_t cnrtGetLastError();
cnrtRet_t cnrtPeekAtLastError();

namespace bangsim {

void run_tasks(const sim::Kernel& kernel, cnrtDim3_t dim, cnrtFunctionType_t type, cnrtQueue_t queue);

template <class Function>
auto launch(const char* name, int line, Function function, cnrtDim3_t dim, cnrtFunctionType_t type,
            cnrtQueue_t queue) {
  return sim::bind(name, line, function, [=](const sim::Kernel& kernel) { run_tasks(kernel, dim, type, queue); });
}

}  // namespace bangsim
