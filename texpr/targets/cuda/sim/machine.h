// The state of the block that is running, and what the runtime's files share.
#pragma once
#include <vector>

#include "calls.h"
#include "sim_runtime.h"

namespace cudasim {

using sim::Access, sim::bit_cast, sim::fail, sim::is_poison, sim::kPoison32, sim::Region, sim::state;

constexpr int kWarp = 32, kMaxThreads = 1024;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;
constexpr uint32_t kMaxGrid[] = {0x7FFFFFFF, 65535, 65535};
constexpr uint32_t kDefaultShared = 48 << 10;
constexpr uint32_t kDynamicStart = 128 << 10;  // The address of dynamic shared memory.
constexpr sim::Space kShared = sim::kOnChip;

// state.options, as simulator.py packs it. All zeros is a standalone program.
inline bool counting() { return state.options & 1; }
inline int multiprocessors() { return state.options >> 1 ? state.options >> 1 : 4; }
inline uint32_t shared_limit() { return (state.arch >= 90 ? 227 : state.arch >= 80 ? 163 : 64) << 10; }

// One lane's part in a request.
struct Touch {
  const void* address;  // Of the instruction.
  const char* buffer;   // Its start, or null for shared memory.
  uint64_t offset;
  uint8_t size;
  bool write;
};

// A cp.async that has not been waited for.
struct Copy {
  char *dst, data[16];
  uint32_t address, size, group;
};

// One thread's execution of an asm statement.
constexpr int kMaxArguments = 135;
struct Form;
struct Instruction {
  const Form* form;
  int count;
  uint64_t values[kMaxArguments];
  void* places[kMaxArguments];

  bool is_bfloat() const;
  float real(int i) const { return bit_cast<float>(uint32_t(values[i])); }
  template <class T> void set(int i, T value) const { memcpy(places[i], &value, 4); }
};

struct Thread {
  enum Status : uint8_t { Ready, AtBarrier, InWarpCall, Done };
  Status status;
  uint16_t id, lane, warp;
  uint3 index;
  sim::Fiber* fiber;
  uint32_t writer, writer_epoch;  // Its name in the record of accesses to global memory, and when it got that.

  // Where it waits, and with what.
  const char* operation;
  const void* address;
  int line;
  uint32_t mask;
  bool aligned;
  int source;
  uint64_t given, taken;
  const uint16_t* row;
  const Instruction* instruction;

  uint32_t groups;  // Of copies, committed so far.
  std::vector<Copy> copies;
  std::vector<Touch> trace;
};

// Time goes up by one epoch at each barrier of any kind.
struct Clock {
  uint32_t now, barrier;                // The latter is the start of the block, or its last __syncthreads.
  uint32_t warp[kMaxThreads / kWarp];   // The last __syncwarp of all lanes.
  uint32_t pair[kMaxThreads][kWarp];    // The last __syncwarp of some lanes, between a thread and a lane.
};

// block.cc
extern Thread* current;
extern Clock clock;
void enter(const char* operation, const void* return_address);
void run_block(uint3 index, dim3 size, dim3 grid);
// Waits for the lanes of `mask`. The last to come gets the warp's threads and acts for all; the others get null.
Thread* converge(const char* operation, uint32_t mask, bool aligned);

// Whether the running thread is sure to see what `thread` did in `epoch`.
inline bool is_ordered(int thread, uint32_t epoch) {
  if (epoch < clock.barrier || thread == current->id) return true;
  return thread / kWarp == current->warp &&
         (epoch < clock.warp[current->warp] || epoch < clock.pair[current->id][thread % kWarp]);
}

// launch.cc
void opt_in(const void* kernel, int64_t bytes);

// shared.cc
void reset_shared();
void open_shared(uint64_t dynamic_bytes, int64_t opt_in);  // For a launch.
void close_shared();
void poison_shared();  // For a block.
void access_shared(const Region& region, const char* pointer, uint64_t size, Access access);
void atomic_shared(const Region& region, const char* pointer, uint64_t size);
const uint16_t* read_row(uint64_t address, bool used);
void start_copy(uint64_t address, const char* src, uint32_t size, uint32_t valid);
void finish_copies(uint32_t groups);  // Those of the running thread's first `groups` groups.
void store_shared(uint64_t address, const void* data, uint32_t size);
void fence_proxy();
// 16 bytes as wgmma sees them: only what was written and fenced before `barrier`.
const uint16_t* read_by_proxy(uint32_t address, uint32_t barrier);

// warpgroup.cc
void forget_products();  // For a block.
void fence_sums(const Instruction&);
void start_product(const Instruction&);
void commit_products(const Instruction&);
void await_products(const Instruction&);

// global.cc
void open_global(bool typeless);
void forget_writers();  // For a block.
void read_source(const char* src, uint32_t size, uint32_t valid);

// requests.cc
// Checks the alignment of an access at an offset of a buffer, or of shared memory, and adds it to the trace.
void request(const char* buffer, uint64_t offset, uint64_t size, Access access);
void count_requests(Thread* lanes, int width);
void reset_tally();

// ptx.cc
void forget_statements();

// host.cc
void reset_host();
sim::Queue* queue_of(cudaStream_t stream);

}  // namespace cudasim
