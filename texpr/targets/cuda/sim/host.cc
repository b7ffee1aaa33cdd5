// CUDA's host runtime.
#include "machine.h"

struct CUevent_st {
  bool live, recorded;
  sim::Queue* queue;
  double seconds;
};

namespace cudasim {
namespace {

cudaError_t last_error;
CUevent_st events[256];

cudaError_t error(cudaError_t code) { return last_error = code; }
void enter_host(const char* call) { sim::enter_host(call, sim::Line(0)); }

sim::Queue* live_queue(cudaStream_t stream) {
  if (!sim::is_queue(queue_of(stream))) fail("the stream was not created, or has been destroyed");
  return queue_of(stream);
}

CUevent_st& live_event(cudaEvent_t event) {
  if (uintptr_t(event) - uintptr_t(events) >= sizeof events || !event->live)
    fail("the event was not created, or has been destroyed");
  return *event;
}

cudaError_t copy(void* dst, const void* src, size_t size, cudaMemcpyKind kind, sim::Queue* queue) {
  sim::host_copy(dst, kind & cudaMemcpyHostToDevice, src, kind & cudaMemcpyDeviceToHost, size, queue);
  return cudaSuccess;
}

}  // namespace

void reset_host() {
  last_error = cudaSuccess;
  memset(events, 0, sizeof events);
}

sim::Queue* queue_of(cudaStream_t stream) {
  return stream ? reinterpret_cast<sim::Queue*>(stream) : sim::default_queue();
}

float narrow(long double value) {
  float near = value;
  if (near == value || value != value) return near;
  return bit_cast<float>((bit_cast<uint32_t>(near) - (__builtin_fabsl(near) > __builtin_fabsl(value))) | 1);
}

}  // namespace cudasim

using namespace cudasim;

cudaError_t cudaGetDeviceCount(int* count) { return count ? (*count = 1, cudaSuccess) : error(cudaErrorInvalidValue); }
cudaError_t cudaGetDevice(int* device) { return device ? (*device = 0, cudaSuccess) : error(cudaErrorInvalidValue); }
cudaError_t cudaSetDevice(int device) { return device ? error(cudaErrorInvalidDevice) : cudaSuccess; }

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  if (device) return error(cudaErrorInvalidDevice);
  if (!value) return error(cudaErrorInvalidValue);
  bool turing = state.arch < 80;
  switch (attr) {
    case cudaDevAttrMaxThreadsPerBlock: *value = kMaxThreads; break;
    case cudaDevAttrMaxGridDimX: *value = kMaxGrid[0]; break;
    case cudaDevAttrMaxGridDimY: *value = kMaxGrid[1]; break;
    case cudaDevAttrMaxGridDimZ: *value = kMaxGrid[2]; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = kDefaultShared; break;
    case cudaDevAttrWarpSize: *value = kWarp; break;
    case cudaDevAttrMultiProcessorCount: *value = multiprocessors(); break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = turing ? 1024 : 2048; break;
    case cudaDevAttrComputeCapabilityMajor: *value = state.arch / 10; break;
    case cudaDevAttrComputeCapabilityMinor: *value = state.arch % 10; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = shared_limit() + (turing ? 0 : 1024); break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = shared_limit(); break;
    default: return error(cudaErrorInvalidValue);
  }
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attr, int value) {
  enter_host("cudaFuncSetAttribute");
  if (attr != cudaFuncAttributeMaxDynamicSharedMemorySize || value < 0) return error(cudaErrorInvalidValue);
  if (uint32_t(value) > shared_limit())
    fail("it asks for %d bytes of shared memory, and a block on sm_%d may have %u", value, state.arch, shared_limit());
  opt_in(kernel, value);
  return cudaSuccess;
}

cudaError_t cudaPeekAtLastError() { return last_error; }

cudaError_t cudaGetLastError() {
  cudaError_t code = last_error;
  last_error = cudaSuccess;
  return code;
}

const char* cudaGetErrorString(cudaError_t code) {
  switch (code) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle: return "invalid resource handle";
  }
  return "unrecognized error code";
}

cudaError_t cudaDeviceSynchronize() {
  enter_host("cudaDeviceSynchronize");
  sim::sync_queue(nullptr);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  enter_host("cudaMalloc");
  if (!pointer) return error(cudaErrorInvalidValue);
  *pointer = sim::device_malloc(size);
  return *pointer || !size ? cudaSuccess : error(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* pointer) {
  enter_host("cudaFree");
  sim::device_free(pointer);
  return cudaSuccess;
}

// These two use the default stream, which waits for every stream of cudaStreamCreate.
cudaError_t cudaMemcpy(void* dst, const void* src, size_t size, cudaMemcpyKind kind) {
  enter_host("cudaMemcpy");
  sim::sync_queue(nullptr);
  return copy(dst, src, size, kind, nullptr);
}

cudaError_t cudaMemset(void* dst, int value, size_t size) {
  enter_host("cudaMemset");
  sim::sync_queue(nullptr);
  sim::host_fill(dst, value, size, nullptr);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  enter_host("cudaMemcpyAsync");
  return copy(dst, src, size, kind, live_queue(stream));
}

cudaError_t cudaMemsetAsync(void* dst, int value, size_t size, cudaStream_t stream) {
  enter_host("cudaMemsetAsync");
  sim::host_fill(dst, value, size, live_queue(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  enter_host("cudaStreamCreate");
  if (!stream) return error(cudaErrorInvalidValue);
  *stream = reinterpret_cast<cudaStream_t>(sim::create_queue());
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  enter_host("cudaStreamSynchronize");
  sim::sync_queue(live_queue(stream));
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  enter_host("cudaStreamDestroy");
  sim::destroy_queue(live_queue(stream));
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  if (!event) return error(cudaErrorInvalidValue);
  for (CUevent_st& spare : events)
    if (!spare.live) return *event = &(spare = {true}), cudaSuccess;
  return error(cudaErrorMemoryAllocation);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  enter_host("cudaEventRecord");
  live_event(event) = {true, true, live_queue(stream), sim::host_seconds()};
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  enter_host("cudaEventSynchronize");
  if (live_event(event).recorded) sim::sync_queue(event->queue);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  enter_host("cudaEventElapsedTime");
  if (!milliseconds) return error(cudaErrorInvalidValue);
  if (!live_event(start).recorded || !live_event(end).recorded) return error(cudaErrorInvalidResourceHandle);
  *milliseconds = 1e3 * (end->seconds - start->seconds);
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  enter_host("cudaEventDestroy");
  live_event(event).live = false;
  return cudaSuccess;
}
