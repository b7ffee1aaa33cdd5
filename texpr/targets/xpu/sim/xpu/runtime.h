// The host runtime. C++ linkage keeps it apart from a real libxpurt in the same process.
#pragma once
#include "../xpusim.h"

typedef void* XPUStream;
typedef void* XPUEvent;

// A call that fails returns the negative of one of these.
enum XPUError_t { XPU_SUCCESS = 0, XPUERR_INVALID_DEVICE = 701, XPUERR_NOMEM = 705, XPUERR_INVALID_PARAM = 707 };
enum XPUMemoryKind { XPU_MEM_MAIN = 0, XPU_MEM_L3 = 1 };
enum XPUMemcpyKind { XPU_DEVICE_TO_HOST = 0, XPU_HOST_TO_DEVICE = 1, XPU_DEVICE_TO_DEVICE = 2 };
enum XPUDeviceAttr { XPUATTR_MODEL = 4, XPUATTR_NUM_CLUSTER = 7 };
enum DeviceModel { KL2_BEGIN = 2, R200 = 2, KL2_END = 299, KL3_BEGIN = 300, KL3 = 300, KL3_END = 599 };

const char* xpu_strerror(int error);
int xpu_device_count(int* count);
int xpu_set_device(int device);
int xpu_current_device(int* device);
int xpu_device_get_attr(uint64_t* value, XPUDeviceAttr attr, int device);

int xpu_malloc(void** pointer, uint64_t size, XPUMemoryKind kind = XPU_MEM_MAIN, SIM_LINE);
int xpu_free(void* pointer, SIM_LINE);
int xpu_memcpy(void* dst, const void* src, uint64_t size, XPUMemcpyKind kind, SIM_LINE);
int xpu_memcpy_async(void* dst, const void* src, uint64_t size, XPUMemcpyKind kind, XPUStream stream, SIM_LINE);

int xpu_stream_create(XPUStream* stream, SIM_LINE);
int xpu_stream_destroy(XPUStream stream, SIM_LINE);
int xpu_wait(XPUStream stream = nullptr, SIM_LINE);

int xpu_event_create(XPUEvent* event, SIM_LINE);
int xpu_event_destroy(XPUEvent event, SIM_LINE);
int xpu_event_record(XPUEvent event, XPUStream stream = nullptr, SIM_LINE);
int xpu_event_wait(XPUEvent event, SIM_LINE);
int xpu_stream_wait_event(XPUStream stream, XPUEvent event, SIM_LINE);
