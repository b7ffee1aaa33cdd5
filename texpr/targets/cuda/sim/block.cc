// Runs one block. Each thread is a fiber, and a warp runs until all of its lanes are at a barrier or done.
#include <stdio.h>

#include <algorithm>

#include "machine.h"

namespace cudasim {

uint3 thread_index __asm__("cudasim_thread_index"), block_index __asm__("cudasim_block_index");
uint3 block_size __asm__("cudasim_block_size"), grid_size __asm__("cudasim_grid_size");
Thread* current;
Clock clock;

namespace {

constexpr size_t kPoisonedStack = 2048;  // Enough for the register arrays of a kernel that does not spill.

Thread threads[kMaxThreads];
int thread_count;
uint32_t waiting;  // The lanes of the running warp that are in a warp-level call.

int width_of(int warp) { return std::min(kWarp, thread_count - warp * kWarp); }
uint32_t lanes_of(int warp) { return kAllLanes >> (kWarp - width_of(warp)); }

void wait(Thread::Status status) {
  current->status = status;
  sim::yield();
}

[[noreturn]] void fail_divergent(Thread& stuck, const Thread& absent) {
  current = &stuck;
  thread_index = stuck.index;
  state.operation = stuck.operation;
  state.address = stuck.address;
  state.line = sim::Line(0);
  if (absent.status == Thread::Done) fail("it is divergent: thread %d has returned without reaching it", absent.id);
  if (absent.status == Thread::AtBarrier)
    fail("it is divergent: thread %d waits at the __syncthreads of line %d instead", absent.id, absent.line);
  fail("it is divergent: thread %d waits at another %s, with the mask 0x%08x", absent.id, absent.operation,
       absent.mask);
}

bool in_same_call(const Thread& a, const Thread& b) {
  return b.status == Thread::InWarpCall && a.operation == b.operation && a.mask == b.mask &&
         (!a.aligned || a.address == b.address);
}

const Thread* first_absent(const Thread& thread) {
  const Thread* lanes = &thread - thread.lane;
  for (uint32_t rest = thread.mask & lanes_of(thread.warp); rest; rest &= rest - 1)
    if (!in_same_call(thread, lanes[__builtin_ctz(rest)])) return lanes + __builtin_ctz(rest);
  return nullptr;
}

void run_warp(int warp) {
  Thread* lanes = threads + warp * kWarp;
  int width = width_of(warp), order[kWarp];
  sim::shuffle(order, width);
  waiting = 0;
  for (bool moved = true; moved;) {
    moved = false;
    for (int i = 0; i < width; ++i) {
      Thread& thread = lanes[order[i]];
      if (thread.status != Thread::Ready) continue;
      moved = true;
      current = &thread;
      thread_index = thread.index;
      state.writer = thread.writer;
      sim::resume(*thread.fiber);
      if (thread.fiber->done) thread.status = Thread::Done;
    }
  }
  if (waiting) fail_divergent(lanes[__builtin_ctz(waiting)], *first_absent(lanes[__builtin_ctz(waiting)]));
  count_requests(lanes, width);
}

// False when all threads are done.
bool pass_barrier() {
  Thread* end = threads + thread_count;
  Thread* first = std::find_if(threads, end, [](Thread& thread) { return thread.status == Thread::AtBarrier; });
  if (first == end) return false;
  for (Thread* thread = threads; thread != end; ++thread)
    if (thread->status != Thread::AtBarrier || thread->line != first->line) fail_divergent(*first, *thread);
  for (Thread* thread = threads; thread != end; ++thread) thread->status = Thread::Ready;
  clock.barrier = ++clock.now;
  return true;
}

int print_index(char* text, size_t size, const char* title, uint3 index, uint3 extent) {
  if (extent.y == 1 && extent.z == 1) return snprintf(text, size, "%s %u", title, index.x);
  return snprintf(text, size, "%s (%u, %u, %u)", title, index.x, index.y, index.z);
}

}  // namespace

void enter(const char* operation, const void* return_address) {
  sim::enter(operation, sim::Line(0));
  state.address = static_cast<const char*>(return_address) - 1;
}

void run_block(uint3 index, dim3 size, dim3 grid) {
  static const std::vector<uint32_t> poison(kPoisonedStack / 4, kPoison32);
  block_index = index;
  block_size = {size.x, size.y, size.z};
  grid_size = {grid.x, grid.y, grid.z};
  thread_count = size.x * size.y * size.z;
  clock.barrier = ++clock.now;
  poison_shared();
  forget_writers();
  Thread* thread = threads;
  for (unsigned z = 0; z < size.z; ++z) {
    for (unsigned y = 0; y < size.y; ++y) {
      for (unsigned x = 0; x < size.x; ++x, ++thread) {
        thread->status = Thread::Ready;
        thread->id = thread - threads;
        thread->lane = thread->id % kWarp;
        thread->warp = thread->id / kWarp;
        thread->index = {x, y, z};
        thread->writer = thread->writer_epoch = thread->groups = 0;
        thread->copies.clear();
        thread->trace.clear();
        auto body = [](void*) {
          sim::call_kernel();
          finish_copies(UINT32_MAX);
        };
        thread->fiber = &sim::start_fiber(thread->id, body, nullptr);
        memcpy(static_cast<char*>(thread->fiber->saved) - kPoisonedStack, poison.data(), kPoisonedStack);
      }
    }
  }
  int warps = (thread_count + kWarp - 1) / kWarp, order[kMaxThreads / kWarp];
  do {
    sim::shuffle(order, warps);
    for (int i = 0; i < warps; ++i) run_warp(order[i]);
  } while (pass_barrier());
}

Thread* converge(const char* operation, uint32_t mask, bool aligned) {
  Thread& self = *current;
  uint32_t present = mask & lanes_of(self.warp);
  if (!(mask >> self.lane & 1)) fail("the mask 0x%08x does not name lane %d, which calls it", mask, self.lane);
  if (aligned && present != mask) fail("it needs a whole warp, and this one has %d threads", width_of(self.warp));
  self.operation = operation;
  self.address = state.address;
  self.mask = mask;
  self.aligned = aligned;
  self.status = Thread::InWarpCall;
  waiting |= 1u << self.lane;
  if ((present & ~waiting) || first_absent(self)) return wait(Thread::InWarpCall), nullptr;
  Thread* lanes = &self - self.lane;
  waiting &= ~present;
  for (uint32_t rest = present; rest; rest &= rest - 1) lanes[__builtin_ctz(rest)].status = Thread::Ready;
  if (present == lanes_of(self.warp)) count_requests(lanes, width_of(self.warp));
  return lanes;
}

void launch_bounds(int threads, int) {
  if (thread_count <= threads) return;
  enter("launch", __builtin_return_address(0));
  fail("a block has %d threads, and __launch_bounds__ allows %d", thread_count, threads);
}

// By line, as the host's compiler may make two copies of one call.
void sync_threads(int line) {
  enter("__syncthreads", __builtin_return_address(0));
  current->operation = state.operation;
  current->address = state.address;
  current->line = line;
  wait(Thread::AtBarrier);
}

void sync_warp(unsigned mask) {
  enter("__syncwarp", __builtin_return_address(0));
  if (!converge(state.operation, mask, false)) return;
  int warp = current->warp;
  ++clock.now;
  if (!(lanes_of(warp) & ~mask)) return void(clock.warp[warp] = clock.now);
  // Order is transitive: each of these lanes now sees all that any of them saw.
  uint32_t seen[kWarp] = {};
  auto* rows = clock.pair + warp * kWarp;
  for (uint32_t rest = mask & lanes_of(warp); rest; rest &= rest - 1) {
    int lane = __builtin_ctz(rest);
    for (int other = 0; other < kWarp; ++other) seen[other] = std::max(seen[other], rows[lane][other]);
    seen[lane] = clock.now;
  }
  for (uint32_t rest = mask; rest; rest &= rest - 1) memcpy(rows[__builtin_ctz(rest)], seen, sizeof seen);
}

// A shuffle moves values and orders no memory. What it takes from a lane that has no part in it is undefined.
uint64_t shuffle(Shuffle kind, unsigned mask, uint64_t bits, int operand, int width) {
  static const char* const names[] = {"__shfl_sync", "__shfl_up_sync", "__shfl_down_sync", "__shfl_xor_sync"};
  enter(names[int(kind)], __builtin_return_address(0));
  if (width < 1 || width > kWarp || width & (width - 1)) fail("the width %d is not a power of 2 up to 32", width);
  Thread& self = *current;
  int lane = self.lane, first = lane & -width, step = operand & (kWarp - 1);
  int source = kind == Shuffle::Index  ? first + (step & (width - 1))
               : kind == Shuffle::Up   ? lane - step
               : kind == Shuffle::Down ? lane + step
                                       : lane ^ step;
  self.source = source >= first + width || (kind == Shuffle::Up && source < first) ? lane : source;
  self.given = bits;
  if (Thread* lanes = converge(state.operation, mask, false)) {
    uint32_t present = mask & lanes_of(self.warp);
    for (uint32_t rest = present; rest; rest &= rest - 1) {
      Thread& thread = lanes[__builtin_ctz(rest)];
      thread.taken = present >> thread.source & 1 ? lanes[thread.source].given : kPoison32 * 0x100000001ul;
    }
  }
  return self.taken;
}

}  // namespace cudasim

void sim::target::describe(char* text, size_t size) {
  using namespace cudasim;
  int used = print_index(text, size, "block", block_index, grid_size);
  print_index(text + used, size - used, ", thread", thread_index, block_size);
}
