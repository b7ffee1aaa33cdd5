// The host runtime.
#include <stdlib.h>

#include "machine.h"

using namespace bangsim;

struct cnrtNotifier {
  double seconds;  // 0 until it is placed.
};

namespace {

cnrtRet_t last_error;

cnrtRet_t refuse(cnrtRet_t error = cnrtErrorArgsInvalid) { return last_error = error; }

template <class T> cnrtRet_t give(T* result, T value) {
  if (!result) return refuse();
  *result = value;
  return cnrtSuccess;
}

cnrtRet_t copy(void* dst, const void* src, size_t size, cnrtMemTransDir_t dir, Queue* queue) {
  if (unsigned(dir) > cnrtMemcpyNoDirection) return refuse();
  bool to_device = dir != cnrtMemcpyDevToHost && dir != cnrtMemcpyHostToHost;
  bool from_device = dir != cnrtMemcpyHostToDev && dir != cnrtMemcpyHostToHost;
  if (dir == cnrtMemcpyNoDirection) to_device = is_device_pointer(dst), from_device = is_device_pointer(src);
  host_copy(dst, to_device, src, from_device, size, queue);
  return cnrtSuccess;
}

cnrtRet_t elapsed(cnrtNotifier_t start, cnrtNotifier_t end, float* result, double per_second) {
  if (!start || !end || !start->seconds || !end->seconds) return refuse();
  return give(result, float((end->seconds - start->seconds) * per_second));
}

}  // namespace

void target::reset() { last_error = cnrtSuccess; }

void bangsim::check(cnrtRet_t status, Line line) {
  enter_host("CNRT_CHECK", line);
  if (status != cnrtSuccess) fail("error %d: %s", int(status), cnrtGetErrorStr(status));
}

cnrtRet_t cnrtGetDeviceCount(unsigned* count) { return give(count, 1u); }
cnrtRet_t cnrtSetDevice(int ordinal) { return ordinal ? refuse(cnrtErrorDeviceInvalid) : cnrtSuccess; }
cnrtRet_t cnrtGetDevice(int* ordinal) { return give(ordinal, 0); }

cnrtRet_t cnrtSyncDevice() {
  sync_queue(nullptr);
  return cnrtSuccess;
}

cnrtRet_t cnrtDeviceGetAttribute(int* value, cnrtDeviceAttr_t attr, int ordinal) {
  if (ordinal != 0) return refuse(cnrtErrorDeviceInvalid);
  switch (attr) {
    case cnrtAttrMaxDimX:
    case cnrtAttrMaxDimY:
    case cnrtAttrMaxDimZ: return give(value, int(kMaxDim));
    case cnrtAttrClusterCount: return give(value, device().clusters);
    case cnrtAttrMcorePerCluster: return give(value, kCoresPerCluster);
    case cnrtAttrISAVersion: return give(value, state.arch);
    case cnrtAttrNramSizePerMcore: return give(value, device().nram_kib * 1024);
    case cnrtAttrWramSizePerMcore: return give(value, device().wram_kib * 1024);
    case cnrtAttrSramSizePerMcore: return give(value, device().sram_kib * 1024);
  }
  return refuse();
}

cnrtRet_t cnrtQueueCreate(cnrtQueue_t* queue, Line line) {
  enter_host("cnrtQueueCreate", line);
  return queue ? give(queue, create_queue()) : refuse();
}

cnrtRet_t cnrtQueueSync(cnrtQueue_t queue) {
  if (!is_queue(queue)) return refuse();
  sync_queue(queue);
  return cnrtSuccess;
}

cnrtRet_t cnrtQueueDestroy(cnrtQueue_t queue) {
  if (!is_queue(queue)) return refuse();
  destroy_queue(queue);
  return cnrtSuccess;
}

cnrtRet_t cnrtMalloc(void** pointer, size_t size, Line line) {
  enter_host("cnrtMalloc", line);
  if (!pointer || !size) return refuse();
  return (*pointer = device_malloc(size)) ? cnrtSuccess : refuse(cnrtErrorNoMem);
}

cnrtRet_t cnrtFree(void* pointer, Line line) {
  enter_host("cnrtFree", line);
  device_free(pointer);
  return cnrtSuccess;
}

cnrtRet_t cnrtHostMalloc(void** pointer, size_t size) {
  if (!pointer || !size) return refuse();
  return (*pointer = malloc(size)) ? cnrtSuccess : refuse(cnrtErrorNoMem);
}

cnrtRet_t cnrtFreeHost(void* pointer) {
  free(pointer);
  return cnrtSuccess;
}

cnrtRet_t cnrtMemset(void* pointer, int byte, size_t size, Line line) {
  enter_host("cnrtMemset", line);
  host_fill(pointer, byte, size, nullptr);
  return cnrtSuccess;
}

cnrtRet_t cnrtMemsetAsync(void* pointer, int byte, size_t size, cnrtQueue_t queue, Line line) {
  enter_host("cnrtMemsetAsync", line);
  if (!is_queue(queue)) return refuse();
  host_fill(pointer, byte, size, queue);
  return cnrtSuccess;
}

cnrtRet_t cnrtMemcpy(void* dst, void* src, size_t size, cnrtMemTransDir_t dir, Line line) {
  enter_host("cnrtMemcpy", line);
  return copy(dst, src, size, dir, nullptr);
}

cnrtRet_t cnrtMemcpyAsync(void* dst, void* src, size_t size, cnrtQueue_t queue, cnrtMemTransDir_t dir, Line line) {
  enter_host("cnrtMemcpyAsync", line);
  return is_queue(queue) ? copy(dst, src, size, dir, queue) : refuse();
}

cnrtRet_t cnrtMemcpyAsync_V2(void* dst, void* src, size_t size, cnrtQueue_t queue, cnrtMemTransDir_t dir, Line line) {
  return cnrtMemcpyAsync(dst, src, size, queue, dir, line);
}

cnrtRet_t cnrtNotifierCreate(cnrtNotifier_t* notifier) {
  if (!notifier) return refuse();
  *notifier = static_cast<cnrtNotifier_t>(calloc(1, sizeof(cnrtNotifier)));
  return *notifier ? cnrtSuccess : refuse(cnrtErrorNoMem);
}

cnrtRet_t cnrtPlaceNotifier(cnrtNotifier_t notifier, cnrtQueue_t queue) {
  return notifier && is_queue(queue) ? give(&notifier->seconds, host_seconds()) : refuse();
}

cnrtRet_t cnrtNotifierDuration(cnrtNotifier_t start, cnrtNotifier_t end, float* microseconds) {
  return elapsed(start, end, microseconds, 1e6);
}

cnrtRet_t cnrtNotifierElapsedTime(cnrtNotifier_t start, cnrtNotifier_t end, float* milliseconds) {
  return elapsed(start, end, milliseconds, 1e3);
}

cnrtRet_t cnrtNotifierDestroy(cnrtNotifier_t notifier) {
  free(notifier);
  return cnrtSuccess;
}

cnrtRet_t cnrtPeekAtLastError() { return last_error; }

cnrtRet_t cnrtGetLastError() {
  cnrtRet_t error = last_error;
  last_error = cnrtSuccess;
  return error;
}

const char* cnrtGetErrorStr(cnrtRet_t error) {
  switch (error) {
    case cnrtSuccess: return "success";
    case cnrtErrorDeviceInvalid: return "there is no such device";
    case cnrtErrorArgsInvalid: return "an argument is not valid";
    case cnrtErrorNoMem: return "there is too little memory";
  }
  return "unknown error";
}
