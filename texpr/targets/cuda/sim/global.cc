// A kernel's plain loads and stores, and who has written what in global memory.
#include <stdlib.h>

#include "machine.h"

namespace cudasim {
namespace {

struct Writer {
  uint32_t thread, epoch;
};
std::vector<Writer> writers;  // Of this block.
uint32_t first_writer;
bool typeless;
std::vector<bool> atomic_writers;  // Of this launch. Each atomic operation is a writer of its own.
bool in_atomic;

// Any thread may read or write the fault word. Among allocations with no order, any of its size may be it.
bool is_fault_word(const Region& region) {
  if (region.size != 4) return false;
  int last = state.region_count - 1;
  while (state.regions[last]->space != sim::kGlobal) --last;
  return typeless || region.allocated || state.regions[last] == &region;
}

// The common runtime finds a read that comes after a racing write. For one that comes before, each byte keeps the
// first reader that nothing has been ordered after.
void check_readers(Region& region, const char* pointer, uint64_t size, Access access) {
  if (!region.writable) return;
  if (current->writer_epoch != clock.now) {
    current->writer = sim::new_writer();
    current->writer_epoch = clock.now;
    writers.push_back({current->id, clock.now});
  }
  if (!region.extra && access == Access::Write) return;
  if (!region.extra) region.extra = calloc(region.size, sizeof(uint32_t));
  if (!region.extra) fail("the host has too little memory to track reads of %s", region.name);
  uint64_t offset = pointer - region.begin;
  uint32_t *readers = static_cast<uint32_t*>(region.extra) + offset, previous = 0;
  bool ordered = true;
  for (uint64_t i = 0; i < size; ++i) {
    if (readers[i] != previous) {
      previous = readers[i];
      ordered = previous < state.first_writer || sim::target::is_ordered(previous);
    }
    if (ordered && access == Access::Read) readers[i] = current->writer;
    if (!ordered && access == Access::Write)
      fail("it writes byte %lu of %s, which another thread of this launch reads", offset + i, region.name);
  }
}

void access_global(Region& region, const char* pointer, uint64_t size, Access access) {
  request(region.begin, pointer - region.begin, size, access);
  if (is_fault_word(region)) {
    (access == Access::Read ? state.counters.global_read : state.counters.global_written) += size;
    if (access == Access::Read && region.bytes_read) *region.bytes_read += size;
    (access == Access::Read ? region.reading : region.writing) = state.queue;
    return;
  }
  check_readers(region, pointer, size, access);
  sim::scalar_global(region, pointer, size, access);
}

// It races with plain accesses as a store would, but not with other atomic operations.
void atomic_global(Region& region, const char* pointer, uint64_t size) {
  request(region.begin, pointer - region.begin, size, Access::Write);
  check_readers(region, pointer, size, Access::Write);
  uint32_t own = state.writer, number = sim::new_writer() - state.first_writer;
  writers.push_back({current->id, clock.now});
  atomic_writers.resize(number + 1);
  atomic_writers[number] = in_atomic = true;
  sim::wrote_global(region, pointer, size);
  in_atomic = false;
  state.writer = own;
}

}  // namespace

void open_global(bool is_typeless) {
  typeless = is_typeless;
  atomic_writers.clear();
  in_atomic = false;
}

void announce_atomic(const char* name, const void* address, uint64_t size, const void* return_address) {
  enter(name, return_address);
  const char* pointer = static_cast<const char*>(address);
  Region* region = sim::scalar_region(pointer, size, Access::Write);
  if (region && region->space == kShared) atomic_shared(*region, pointer, size);
  else if (region && region->space == sim::kGlobal) atomic_global(*region, pointer, size);
  else fail("the address must be in global or shared memory");
}

void forget_writers() {
  writers.clear();
  first_writer = state.last_writer + 1;
}

void read_source(const char* src, uint32_t size, uint32_t valid) {
  if (uintptr_t(src) % size) fail("the source is misaligned: its address is not a multiple of %u", size);
  if (!valid) return;
  Region& region = sim::operand("the source", src, valid, sim::kGlobal, Access::Read);
  request(region.begin, src - region.begin, size, Access::Read);
  check_readers(region, src, valid, Access::Read);
  sim::read_global(region, src, valid);
}

}  // namespace cudasim

using namespace cudasim;

const char* const sim::target::kWriter = "thread";

const char* sim::target::space_name(Space space) {
  return space == kGlobal ? "global memory" : space == kShared ? "shared memory" : "constant memory";
}

bool sim::target::is_ordered(uint32_t earlier) {
  uint32_t number = earlier - state.first_writer;
  if (in_atomic && number < atomic_writers.size() && atomic_writers[number]) return true;
  if (earlier < first_writer) return false;
  const Writer& writer = writers[earlier - first_writer];
  return cudasim::is_ordered(writer.thread, writer.epoch);
}

void sim::target::access(const char* pointer, uint64_t size, Access access) {
  state.operation = access == Access::Read ? "load" : "store";
  Region* region = scalar_region(pointer, size, access);
  if (!region) return;
  if (region->space == kShared) access_shared(*region, pointer, size, access);
  else if (region->space == kGlobal) access_global(*region, pointer, size, access);
}
