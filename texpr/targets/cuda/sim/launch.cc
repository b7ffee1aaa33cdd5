// A launch: its limits, and the order of its blocks.
#include <stdio.h>

#include "machine.h"

namespace cudasim {
namespace {

constexpr uint64_t kMaxBlocks = 1 << 24;
constexpr size_t kMaxStack = 512 << 10;  // A thread's local memory.
constexpr int kMaxArgumentBytes = 4096;

struct OptIn {
  const void* kernel;
  int64_t bytes;
};
std::vector<OptIn> opt_ins;

int64_t opt_in_of(const void* kernel) {
  for (const OptIn& known : opt_ins)
    if (known.kernel == kernel) return known.bytes;
  return -1;
}

void check_limits(const Launch& launch) {
  auto [x, y, z] = launch.block;
  if (x - 1 >= kMaxThreads || y - 1 >= kMaxThreads || z - 1 >= 64 || x * y * z > kMaxThreads)
    fail("a block of (%u, %u, %u) must have from 1 to %d threads, and at most 64 along z", x, y, z, kMaxThreads);
  dim3 grid = launch.grid;
  if (grid.x - 1 >= kMaxGrid[0] || grid.y - 1 >= kMaxGrid[1] || grid.z - 1 >= kMaxGrid[2])
    fail("a grid of (%u, %u, %u) must be from (1, 1, 1) to (%u, %u, %u)", grid.x, grid.y, grid.z, kMaxGrid[0],
         kMaxGrid[1], kMaxGrid[2]);
  if (uint64_t(grid.x) * grid.y * grid.z > kMaxBlocks)
    fail("a grid of (%u, %u, %u) is too large to simulate", grid.x, grid.y, grid.z);
  int bytes = 0;
  for (int i = 0; i < launch.kernel.count; ++i) bytes += launch.kernel.sizes[i];
  if (bytes > kMaxArgumentBytes) fail("the arguments take %d bytes, and may take %d", bytes, kMaxArgumentBytes);
}

void begin(const Launch& launch) {
  auto call = [](const void* copy) {
    const Launch& launch = *static_cast<const Launch*>(copy);
    launch.kernel.call(launch.kernel.function, launch.arguments);
  };
  sim::begin_launch({launch.name, sim::Line(launch.line), call, &launch, sizeof launch}, queue_of(launch.stream),
                    kMaxStack);
}

void run_blocks(const Launch& launch, int64_t opt_in, bool typeless) {
  check_limits(launch);
  open_shared(launch.shared_bytes, opt_in);
  open_global(typeless);
  auto [x, y, z] = launch.grid;
  static std::vector<int> order;
  order.resize(x * y * z);
  sim::shuffle(order.data(), order.size());
  for (unsigned block : order) run_block({block % x, block / x % y, block / x / y}, launch.block, launch.grid);
  sim::end_launch();
  close_shared();
}

}  // namespace

void opt_in(const void* kernel, int64_t bytes) {
  for (OptIn& known : opt_ins)
    if (known.kernel == kernel) return void(known.bytes = bytes);
  opt_ins.push_back({kernel, bytes});
}

void run_grid(const Launch& launch) {
  begin(launch);
  run_blocks(launch, opt_in_of(launch.kernel.function), false);
}

// The words are the grid, the block, the dynamic shared bytes, the opt-in and the number of arguments.
// Each argument follows as its size, and its bytes in whole words.
int run_packed(const char* name, Kernel kernel, const int64_t* words) {
  static std::vector<void*> arguments;
  arguments.assign(kernel.count, nullptr);
  Launch launch = {name, 0, kernel, dim3(words[0], words[1], words[2]), dim3(words[3], words[4], words[5]),
                   uint64_t(words[6]), nullptr, arguments.data()};
  begin(launch);
  if (words[8] != kernel.count) fail("it takes %d arguments, and was given %ld", kernel.count, words[8]);
  const int64_t* next = words + 9;
  for (int i = 0; i < kernel.count; next += 1 + (*next + 7) / 8, ++i) {
    if (*next != kernel.sizes[i]) fail("argument %d has %d bytes, and was given %ld", i, kernel.sizes[i], *next);
    arguments[i] = const_cast<int64_t*>(next + 1);
    Region* region = *next == 8 ? sim::find_region(bit_cast<void*>(next[1]), 1, Access::Read) : nullptr;
    if (region) snprintf(region->name, sizeof region->name, "the allocation of argument %d", i);
  }
  // These allocations outlive the run and have no type, so the pattern in them is poison, as after cudaMalloc.
  state.watch_poison = true;
  for (int i = 0; i < state.region_count; ++i) state.regions[i]->float_size = 4;
  run_blocks(launch, words[7], true);
  return 0;
}

}  // namespace cudasim

void sim::target::reset() {
  using namespace cudasim;
  opt_ins.clear();
  reset_host();
  reset_shared();
  reset_tally();
  forget_statements();
}
