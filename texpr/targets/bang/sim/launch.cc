// The device's properties, the host calls that ask for them, and the running of a grid of tasks.
#include <stdlib.h>

#include "machine.h"

namespace bangsim {
namespace {

struct Device {
  int clusters, nram_kib, wram_kib;
};
// Cards differ in their cluster counts. Six is one that exists, and it exposes more tails than eight.
Device device() { return machine.arch >= 592 ? Device{8, 512, 512} : Device{6, 768, 1024}; }

constexpr int kCoresPerCluster = 4;
constexpr unsigned kMaxDim = 65535;
constexpr uint64_t kMaxTasks = 1 << 24;

char* arguments_copy;
size_t arguments_size;
int* order;

template <class T> void resize(T*& array, size_t count) {
  free(array);
  array = static_cast<T*>(aligned_alloc(128, (count * sizeof(T) + 127) / 128 * 128));
  if (!array) fail("the host has too little memory to simulate it");
}

void check_capacity(Space space, int limit_kib) {
  unsigned long total = 0;
  for (int i = 0; i < machine.region_count; ++i)
    if (machine.regions[i].space == space) total += (machine.regions[i].size + 63) / 64 * 64;
  if (total > limit_kib * 1024ul)
    fail("the %s arrays take %lu bytes, and a kernel on arch %d may have %lu", name_of(space), total,
         machine.arch, limit_kib * 1024ul);
}

int check_launch(const Launch& launch) {
  auto [x, y, z] = launch.dim;
  if (launch.type != cnrtFuncTypeBlock) fail("only Block tasks are simulated");
  if (launch.queue != the_queue()) fail("the queue is not the one that the launcher was given");
  if (x - 1 >= kMaxDim || y - 1 >= kMaxDim || z - 1 >= kMaxDim)
    fail("the dims are (%u, %u, %u), and each must be from 1 to %u", x, y, z, kMaxDim);
  if (uint64_t(x) * y * z > kMaxTasks) fail("a grid of (%u, %u, %u) is too large to simulate", x, y, z);
  check_capacity(Space::Nram, device().nram_kib - kNramReserveKib);
  check_capacity(Space::Wram, device().wram_kib);
  return x * y * z;
}

void shuffle(int count) {
  resize(order, count);
  for (int i = 0; i < count; ++i) {
    machine.seed = machine.seed * 6364136223846793005u + 1442695040888963407u;
    int j = (machine.seed >> 33) % (i + 1);
    order[i] = j == i ? i : order[j];
    order[j] = i;
  }
}

cnrtRet_t host_error(cnrtRet_t error) { return machine.last_error = error; }

}  // namespace

void run_tasks(const Launch& launch, void (*task)(const void*), const void* arguments, size_t size) {
  finish_store();
  machine.operation = "launch";
  machine.line = launch.line;
  if (machine.launch) fail("a kernel cannot launch another");
  machine.launch = &launch;
  int count = check_launch(launch);
  // A kernel may read its arguments, but nothing else on the host's stack.
  resize(arguments_copy, size);
  memcpy(arguments_copy, arguments, arguments_size = size);
  machine.stack_top = static_cast<const char*>(__builtin_frame_address(0));
  machine.first_serial = machine.serial + 1;
  shuffle(count);
  for (int i = 0; i < count; ++i) {
    for (int r = 0; r < machine.region_count; ++r) {
      Region& region = machine.regions[r];
      if (region.space == Space::Nram || region.space == Space::Wram) poison(region);
    }
    forget_weights();
    machine.task = order[i];
    ++machine.serial;
    task(arguments_copy);
    finish_store();
  }
  machine.task = -1;
  machine.launch = nullptr;
}

bool is_argument(const void* pointer, uint64_t size) {
  uint64_t offset = uintptr_t(pointer) - uintptr_t(arguments_copy);
  return offset < arguments_size && size <= arguments_size - offset;
}

void enter(const char* intrinsic, Line line) {
  finish_store();
  machine.operation = intrinsic;
  machine.line = line;
  if (machine.task < 0) fail("it exists only in a launched kernel");
}

int task_id(int axis, Line line) {
  enter("taskId", line);
  auto [x, y, z] = machine.launch->dim;
  unsigned id = machine.task;
  return axis == 0 ? id % x : axis == 1 ? id / x % y : axis == 2 ? id / x / y : id;
}

int task_dim(int axis, Line line) {
  enter("taskDim", line);
  auto [x, y, z] = machine.launch->dim;
  return axis == 0 ? x : axis == 1 ? y : axis == 2 ? z : x * y * z;
}

}  // namespace bangsim

using namespace bangsim;

cnrtRet_t cnrtGetDevice(int* ordinal) {
  if (!ordinal) return host_error(cnrtErrorArgsInvalid);
  *ordinal = 0;
  return cnrtSuccess;
}

cnrtRet_t cnrtDeviceGetAttribute(int* value, cnrtDeviceAttr_t attr, int ordinal) {
  if (ordinal != 0) return host_error(cnrtErrorDeviceInvalid);
  if (!value) return host_error(cnrtErrorArgsInvalid);
  switch (attr) {
    case cnrtAttrMaxDimX:
    case cnrtAttrMaxDimY:
    case cnrtAttrMaxDimZ: *value = kMaxDim; break;
    case cnrtAttrClusterCount: *value = device().clusters; break;
    case cnrtAttrMcorePerCluster: *value = kCoresPerCluster; break;
    case cnrtAttrISAVersion: *value = machine.arch; break;
    case cnrtAttrNramSizePerMcore: *value = device().nram_kib * 1024; break;
    case cnrtAttrWramSizePerMcore: *value = device().wram_kib * 1024; break;
    default: return host_error(cnrtErrorArgsInvalid);
  }
  return cnrtSuccess;
}

cnrtRet_t cnrtQueueSync(cnrtQueue_t queue) {
  return queue == the_queue() ? cnrtSuccess : host_error(cnrtErrorArgsInvalid);
}

cnrtRet_t cnrtPeekAtLastError() { return machine.last_error; }

cnrtRet_t cnrtGetLastError() {
  cnrtRet_t error = machine.last_error;
  machine.last_error = cnrtSuccess;
  return error;
}
