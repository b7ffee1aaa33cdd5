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
typedef struct cnrtQueue* cnrtQueue_t;

// C++ linkage keeps these apart from a real libcnrt in the same process.
cnrtRet_t cnrtGetDevice(int* device);
cnrtRet_t cnrtDeviceGetAttribute(int* value, cnrtDeviceAttr_t attr, int device);
cnrtRet_t cnrtQueueSync(cnrtQueue_t queue);
cnrtRet_t cnrtGetLastError();
cnrtRet_t cnrtPeekAtLastError();

namespace bangsim {

struct Launch {
  const char* kernel;
  Line line;
  cnrtDim3_t dim;
  cnrtFunctionType_t type;
  cnrtQueue_t queue;
};

// Calls `task` on a copy of `arguments` once for each point of the grid.
void run_tasks(const Launch& launch, void (*task)(const void*), const void* arguments, size_t size);

// `k<<<dim, type, queue>>>(args)` becomes `launch("k", line, a lambda that calls k, dim, type, queue)(args)`.
template <class Kernel>
auto launch(const char* name, int line, Kernel kernel, cnrtDim3_t dim, cnrtFunctionType_t type,
            cnrtQueue_t queue) {
  return [=](auto... arguments) {
    auto call = [=] { kernel(arguments...); };
    auto task = [](const void* copy) { (*static_cast<const decltype(call)*>(copy))(); };
    run_tasks({name, Line(line), dim, type, queue}, task, &call, sizeof call);
  };
}

}  // namespace bangsim
