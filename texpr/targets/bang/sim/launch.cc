// The device's properties, the host calls that ask for them, and the running of a grid of tasks.
#include <stdio.h>

#include "machine.h"

namespace bangsim {
namespace {

struct Device {
  int clusters, nram_kib, wram_kib;
};
// Cards differ in their cluster counts. Six is one that exists, and it exposes more tails than eight.
Device device() { return state.arch >= 592 ? Device{8, 512, 512} : Device{6, 768, 1024}; }

constexpr int kCoresPerCluster = 4;
constexpr unsigned kMaxDim = 65535;
constexpr uint64_t kMaxTasks = 1 << 24;

constexpr int kNramReserveKib = 128;  // What the vendor's own kernels leave for the compiler and the stack.

cnrtDim3_t grid;
int task;
cnrtRet_t last_error;

void check_capacity(Space space, int limit_kib) {
  if (space_size(space) > limit_kib * 1024ul)
    fail("the %s arrays take %lu bytes, and a kernel on arch %d may have %lu", target::space_name(space),
         space_size(space), state.arch, limit_kib * 1024ul);
}

cnrtRet_t host_error(cnrtRet_t error) { return last_error = error; }

}  // namespace

void run_tasks(const Kernel& kernel, cnrtDim3_t dim, cnrtFunctionType_t type, cnrtQueue_t queue) {
  begin_launch(kernel, queue, kNramReserveKib * 1024);
  auto [x, y, z] = grid = dim;
  if (type != cnrtFuncTypeBlock) fail("only Block tasks are simulated");
  if (x - 1 >= kMaxDim || y - 1 >= kMaxDim || z - 1 >= kMaxDim)
    fail("the dims are (%u, %u, %u), and each must be from 1 to %u", x, y, z, kMaxDim);
  if (uint64_t(x) * y * z > kMaxTasks) fail("a grid of (%u, %u, %u) is too large to simulate", x, y, z);
  check_capacity(kNram, device().nram_kib - kNramReserveKib);
  check_capacity(kWram, device().wram_kib);
  static int* order;
  int count = x * y * z;
  order = static_cast<int*>(reallocate(order, count * sizeof(int)));
  shuffle(order, count);
  for (int i = 0; i < count; ++i) {
    reset_space(kNram);
    reset_space(kWram);
    forget_weights();
    task = order[i];
    new_writer();
    call_kernel();
  }
  end_launch();
}

int task_id(int axis, Line line) {
  enter("taskId", line);
  auto [x, y, z] = grid;
  return axis == 0 ? task % x : axis == 1 ? task / x % y : axis == 2 ? task / x / y : task;
}

int task_dim(int axis, Line line) {
  enter("taskDim", line);
  auto [x, y, z] = grid;
  return axis == 0 ? x : axis == 1 ? y : axis == 2 ? z : x * y * z;
}

void destination(const void* dst, uint64_t size) { operand("dst", dst, size, kNram, Access::Write); }

void source(const char* role, const void* src, uint64_t size, const void* dst, uint64_t dst_size, Overlap rule) {
  operand(role, src, size, kNram, Access::Read);
  uintptr_t from = uintptr_t(src), to = uintptr_t(dst);
  if (from >= to + dst_size || to >= from + size) return;
  if (rule == Overlap::Apart) fail("dst must not overlap %s", role);
  if (from != to) fail("dst overlaps %s in part; it must be the same or apart", role);
}

}  // namespace bangsim

using namespace bangsim;

const char* const target::kWriter = "task";
void target::reset() { last_error = cnrtSuccess; }
void target::describe(char* text, size_t size) { snprintf(text, size, "task %d", task); }
bool target::is_ordered(uint32_t) { return false; }

const char* target::space_name(Space space) {
  constexpr const char* names[] = {"GDRAM", "constant memory", "NRAM", "WRAM"};
  return names[space];
}

void target::access(const char* pointer, uint64_t size, Access access) {
  Region* region = scalar_region(pointer, size, access);
  if (!region) return;
  if (region->space == kWram) fail("only copies and matrix calls can reach WRAM");
  if (region->space == kGlobal) scalar_global(*region, pointer, size, access);
}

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
    case cnrtAttrISAVersion: *value = state.arch; break;
    case cnrtAttrNramSizePerMcore: *value = device().nram_kib * 1024; break;
    case cnrtAttrWramSizePerMcore: *value = device().wram_kib * 1024; break;
    default: return host_error(cnrtErrorArgsInvalid);
  }
  return cnrtSuccess;
}

cnrtRet_t cnrtQueueSync(cnrtQueue_t queue) {
  if (!is_queue(queue)) return host_error(cnrtErrorArgsInvalid);
  sync_queue(queue);
  return cnrtSuccess;
}

cnrtRet_t cnrtPeekAtLastError() { return last_error; }

cnrtRet_t cnrtGetLastError() {
  cnrtRet_t error = last_error;
  last_error = cnrtSuccess;
  return error;
}
