// Shared memory: its arrays and their 32-bit addresses, races, and the copies that are on their way to it.
#include <stdio.h>

#include <algorithm>

#include "machine.h"

namespace cudasim {

constexpr uint32_t kMaxDynamic = 227 << 10;
alignas(1024) char dynamic_shared[kMaxDynamic];

namespace {

constexpr uint32_t kStaticStart = 1024, kEnd = kDynamicStart + kMaxDynamic;

struct Array {
  Region* region;
  uint32_t start;
};
std::vector<Array> arrays;  // The dynamic one, then the static ones that this launch has come to.
uint32_t static_bytes, static_end;
int64_t allowed;  // The kernel's opt-in, or -1.

// The last write to a word, and the reads since the last barrier.
struct Cell {
  uint32_t written, read;  // Epochs.
  uint16_t writer, reading_warp;
  uint32_t reading_lanes;
  bool atomic;  // Whether the write was.
};
constexpr uint32_t kInFlight = UINT32_MAX;   // As `written`: a cp.async is on its way.
constexpr uint32_t kSplit = UINT32_MAX - 1;  // As `written`: the word's bytes have cells of their own.
constexpr uint16_t kManyWarps = UINT16_MAX;
Cell words[kEnd / 4], bytes[kEnd];
int in_flight;
uint32_t unfenced[kMaxThreads];  // The epoch of a thread's first write since its last proxy fence.

const Array* array_at(uint64_t address) {
  const Array* found = nullptr;
  for (const Array& array : arrays)
    if (array.start <= address && (!found || array.start > found->start)) found = &array;
  return found;
}

uint32_t address_of(const Region& region, const char* pointer) {
  const Array* array = arrays.data();
  while (array->region != &region) ++array;
  return array->start + (pointer - region.begin);
}

char* pointer_to(uint64_t address, uint64_t size) {
  const Array* array = address < kEnd ? array_at(address) : nullptr;
  if (!array) fail("the shared address 0x%lx is out of bounds: it is in no array", address);
  uint64_t offset = address - array->start;
  if (offset + size > array->region->size)
    fail("the address is out of bounds: %lu bytes at offset %lu of %s, which has %lu", size, offset,
         array->region->name, array->region->size);
  return array->region->begin + offset;
}

[[noreturn]] void fail_race(uint32_t address, Access access, const char* format, int other) {
  const Array& array = *array_at(address);
  char text[128];
  snprintf(text, sizeof text, format, other);
  fail("a race in shared memory: it %s byte %u of %s, which %s", access == Access::Read ? "reads" : "writes",
       address - array.start, array.region->name, text);
}

void check_writer(const Cell& cell, uint32_t address, Access access) {
  if (cell.written == kInFlight)
    fail_race(address, access, "a cp.async of thread %d has not been waited for to fill", cell.writer);
  if (!is_ordered(cell.writer, cell.written))
    fail_race(address, access, "thread %d writes with no barrier between", cell.writer);
}

inline void note_read(Cell& cell, uint32_t address) {
  if (cell.written >= clock.barrier) check_writer(cell, address, Access::Read);
  int warp = current->warp;
  if (cell.read < clock.barrier || (cell.reading_warp == warp && cell.read < clock.warp[warp])) {
    cell.reading_warp = warp;
    cell.reading_lanes = 0;
  } else if (cell.reading_warp != warp) {
    cell.reading_warp = kManyWarps;
  }
  cell.reading_lanes |= 1u << current->lane;
  cell.read = clock.now;
}

void note_write(Cell& cell, uint32_t address, uint32_t epoch, bool atomic = false) {
  if (cell.written >= clock.barrier && !(atomic && cell.atomic)) check_writer(cell, address, Access::Write);
  if (cell.read >= clock.barrier) {
    if (cell.reading_warp == kManyWarps)
      fail_race(address, Access::Write, "another warp reads with no barrier between", 0);
    for (uint32_t rest = cell.reading_lanes; rest; rest &= rest - 1) {
      int reader = cell.reading_warp * kWarp + __builtin_ctz(rest);
      if (!is_ordered(reader, cell.read))
        fail_race(address, Access::Write, "thread %d reads with no barrier between", reader);
    }
  }
  cell = {epoch, 0, current->id, 0, 0, atomic};
}

// Calls `note` on the cells of a range. After a write of a whole word, its bytes are alike again.
template <bool Write, class Note> inline void each_cell(uint32_t address, uint32_t size, Note note) {
  for (uint32_t end = address + size; address < end;) {
    Cell& word = words[address / 4];
    uint32_t base = address & ~3, stop = std::min(base + 4, end);
    bool whole = stop - address == 4;
    if (whole && word.written != kSplit) {
      note(word, address);
    } else {
      if (word.written != kSplit) std::fill_n(bytes + base, 4, word), word.written = kSplit;
      for (uint32_t byte = address; byte < stop; ++byte) note(bytes[byte], byte);
      if (Write && whole) word = bytes[base];
    }
    address = stop;
  }
}

void note_reads(uint32_t address, uint32_t size) {
  each_cell<false>(address, size, [](Cell& cell, uint32_t at) { note_read(cell, at); });
}

void note_writes(uint32_t address, uint32_t size, uint32_t epoch) {
  unfenced[current->id] = std::min(unfenced[current->id], epoch);
  each_cell<true>(address, size, [=](Cell& cell, uint32_t at) { note_write(cell, at, epoch); });
}

void check_capacity() {
  uint64_t dynamic = arrays[0].region->size;
  if (static_bytes > kDefaultShared || static_end > kDynamicStart)
    fail("the static shared arrays take %u bytes, and may take %u", static_bytes, kDefaultShared);
  if (static_bytes + std::max<int64_t>(dynamic, allowed) > shared_limit())
    fail("it asks for %lu bytes of shared memory, and a block on sm_%d may have %u",
         static_bytes + std::max<int64_t>(dynamic, allowed), state.arch, shared_limit());
  if (allowed >= 0 && dynamic > uint64_t(allowed))
    fail("it takes %lu bytes of dynamic shared memory, and has opted in to %ld", dynamic, allowed);
  if (allowed < 0 && static_bytes + dynamic > kDefaultShared)
    fail("it takes %lu bytes of shared memory, and more than %u needs an opt-in through "
         "cudaFuncAttributeMaxDynamicSharedMemorySize", static_bytes + dynamic, kDefaultShared);
}

}  // namespace

// Old epochs need no clearing, unless a run was cut short with copies in flight or the clock is running out.
void reset_shared() {
  if (!in_flight && clock.now < 1u << 30) return;
  memset(words, 0, sizeof words);
  memset(&clock, 0, sizeof clock);
  in_flight = 0;
}

void open_shared(uint64_t dynamic_bytes, int64_t opt_in) {
  arrays = {{&sim::add_region(dynamic_shared, dynamic_bytes, kShared, true, "dynamic shared memory"), kDynamicStart}};
  static_bytes = 0;
  static_end = kStaticStart;
  allowed = opt_in;
  check_capacity();
}

void close_shared() {
  for (const Array& array : arrays) sim::remove_region(*array.region);
}

void poison_shared() {
  std::fill_n(unfenced, kMaxThreads, UINT32_MAX);
  forget_products();
  for (const Array& array : arrays) sim::poison(array.region->begin, array.region->size);
}

void static_shared(void* begin, size_t size, size_t alignment, const char* name) {
  for (const Array& array : arrays)
    if (array.region->begin == begin) return;
  enter("__shared__", __builtin_return_address(0));
  char title[96];
  snprintf(title, sizeof title, "the shared array %s", name);
  // It gets the alignment that it asks for, and no more.
  uint32_t start = (static_end / (2 * alignment) * 2 + 3) * alignment;
  arrays.push_back({&sim::add_region(begin, size, kShared, true, title), start});
  static_bytes += size;
  static_end = start + size;
  check_capacity();
  sim::poison(begin, size);
}

// Only a use of the address can be out of bounds, so the nearest array gives it.
uint32_t shared_address(const void* pointer) {
  const Array* nearest = nullptr;
  int64_t least = kMaxDynamic;
  for (const Array& array : arrays) {
    int64_t offset = static_cast<const char*>(pointer) - array.region->begin;
    int64_t distance = offset < 0 ? -offset : std::max<int64_t>(offset + 1 - array.region->size, 0);
    if (distance < least) least = distance, nearest = &array;
  }
  if (nearest) return address_of(*nearest->region, static_cast<const char*>(pointer));
  enter("__cvta_generic_to_shared", __builtin_return_address(0));
  fail("the pointer is not into shared memory");
}

void access_shared(const Region& region, const char* pointer, uint64_t size, Access access) {
  uint32_t address = address_of(region, pointer);
  request(nullptr, address, size, access);
  access == Access::Read ? note_reads(address, size) : note_writes(address, size, clock.now);
}

void atomic_shared(const Region& region, const char* pointer, uint64_t size) {
  uint32_t address = address_of(region, pointer);
  request(nullptr, address, size, Access::Write);
  unfenced[current->id] = std::min(unfenced[current->id], clock.now);
  each_cell<true>(address, size, [](Cell& cell, uint32_t at) { note_write(cell, at, clock.now, true); });
}

const uint16_t* read_row(uint64_t address, bool used) {
  const char* row = pointer_to(address, 16);
  if (used) request(nullptr, address, 16, Access::Read), note_reads(address, 16);
  return reinterpret_cast<const uint16_t*>(row);
}

void store_shared(uint64_t address, const void* data, uint32_t size) {
  char* place = pointer_to(address, size);
  request(nullptr, address, size, Access::Write);
  note_writes(address, size, clock.now);
  memcpy(place, data, size);
}

void fence_proxy() { unfenced[current->id] = UINT32_MAX; }

const uint16_t* read_by_proxy(uint32_t address, uint32_t barrier) {
  const char* chunk = pointer_to(address, 16);
  each_cell<false>(address, 16, [=](Cell& cell, uint32_t at) {
    note_read(cell, at);
    if (cell.written >= barrier) fail_race(at, Access::Read, "thread %d writes after the barrier before it", cell.writer);
    if (cell.written >= unfenced[cell.writer])
      fail_race(at, Access::Read, "thread %d wrote with no fence.proxy.async after", cell.writer);
  });
  return reinterpret_cast<const uint16_t*>(chunk);
}

void start_copy(uint64_t address, const char* src, uint32_t size, uint32_t valid) {
  Copy copy = {pointer_to(address, size), {}, uint32_t(address), size, current->groups};
  request(nullptr, address, size, Access::Write);
  read_source(src, size, valid);
  if (valid) memcpy(copy.data, src, valid);
  ++in_flight;
  note_writes(address, size, kInFlight);
  current->copies.push_back(copy);
}

void finish_copies(uint32_t groups) {
  std::vector<Copy>& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < groups; ++copy, --in_flight) {
    unfenced[current->id] = std::min(unfenced[current->id], clock.now);
    memcpy(copy->dst, copy->data, copy->size);
    for (uint32_t i = 0; i < copy->size; i += 4) words[(copy->address + i) / 4].written = clock.now;
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace cudasim
