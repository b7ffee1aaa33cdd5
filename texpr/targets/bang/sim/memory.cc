// Address spaces, bounds, races between tasks, and poison.
#include <stdlib.h>

#include "machine.h"

namespace bangsim {
namespace {

int64_t offset_in(const Region& region, const void* pointer) {
  return uintptr_t(pointer) - uintptr_t(region.begin);
}

// The index of the first word that equals `pattern` under `mask`, or else `count`.
template <class Word> uint64_t find_word(const char* data, uint64_t count, Word pattern, Word mask) {
  auto matches = [&](uint64_t i) {
    Word word;
    memcpy(&word, data + i * sizeof word, sizeof word);
    return ((word ^ pattern) & mask) == 0;
  };
  Word any = 0;
  for (uint64_t i = 0; i < count; ++i) any |= matches(i);  // Without an early exit, this vectorises.
  if (!any) return count;
  uint64_t index = 0;
  while (!matches(index)) ++index;
  return index;
}

uint64_t find_poison(const char* data, uint64_t count, int width) {
  // Arithmetic may change a NaN's sign and its quiet bit.
  return width == 2 ? find_word<uint16_t>(data, count, kPoison16, 0x7FFF)
                    : find_word<uint32_t>(data, count, kPoison32, 0x7FBFFFFF);
}

// Only float buffers are watched: as an integer the pattern is an ordinary number.
void check_poison(const Region& region, uint64_t offset, uint64_t size) {
  if (!machine.watch_poison || !region.floating) return;
  uint64_t width = region.item_size, first = (offset + width - 1) / width, end = (offset + size) / width;
  if (first >= end) return;
  uint64_t index = first + find_poison(region.begin + first * width, end - first, width);
  if (index < end)
    fail("element %lu of %s gets a value that comes from uninitialised memory", index, region.name);
}

void check_race(const Region& region, uint64_t offset, uint64_t size, const char* verb) {
  const uint32_t* writers = region.writers + offset;
  uint32_t first = machine.first_serial, earlier = machine.serial - first, any = 0;
  for (uint64_t i = 0; i < size; ++i) any |= writers[i] - first < earlier;
  if (!any) return;
  uint64_t i = 0;
  while (writers[i] - first >= earlier) ++i;
  fail("it %s byte %lu of %s, which another task of this launch writes", verb, offset + i, region.name);
}

}  // namespace

const char* name_of(Space space) {
  constexpr const char* names[] = {"GDRAM", "NRAM", "WRAM", "constant memory"};
  return names[int(space)];
}

uint64_t times(uint64_t a, uint64_t b) {
  uint64_t product;
  return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

// Buffers may be views of the same memory, so one that allows the access is preferred.
Region* find_region(const void* pointer, uint64_t size, Access access) {
  Region* found = nullptr;
  for (Region* region = machine.regions; region != machine.regions + machine.region_count; ++region) {
    uint64_t offset = offset_in(*region, pointer);
    if (offset >= region->size || size > region->size - offset) continue;
    if (region->writable) return region;
    found = region;
  }
  if (found && access == Access::Write) fail("it writes to %s, which is read-only", found->name);
  return found;
}

void fail_access(const char* role, const void* pointer, uint64_t size) {
  const Region* nearest = nullptr;
  uint64_t least = 1 << 16;  // From further away, naming a region would only mislead.
  for (const Region* region = machine.regions; region != machine.regions + machine.region_count; ++region) {
    int64_t offset = offset_in(*region, pointer), past = offset - region->size;
    uint64_t distance = offset < 0 ? 1 - offset : past < 0 ? 0 : 1 + past;
    if (region->space != Space::Constant && distance < least) least = distance, nearest = region;
  }
  if (!nearest) fail("%s is out of bounds: it points to no GDRAM buffer or on-chip array", role);
  fail("%s is out of bounds: %lu bytes at offset %ld of %s, which has %lu", role, size,
       offset_in(*nearest, pointer), nearest->name, nearest->size);
}

Region& operand(const char* role, const void* pointer, uint64_t size, Space space, Access access) {
  Region* region = find_region(pointer, size, access);
  if (!region) fail_access(role, pointer, size);
  if (region->space != space)
    fail("%s must be in %s, but is in %s (%s)", role, name_of(space), name_of(region->space), region->name);
  return *region;
}

void destination(const void* dst, uint64_t size) { operand("dst", dst, size, Space::Nram, Access::Write); }

void source(const char* role, const void* src, uint64_t size, const void* dst, uint64_t dst_size,
            Overlap rule) {
  operand(role, src, size, Space::Nram, Access::Read);
  uintptr_t from = uintptr_t(src), to = uintptr_t(dst);
  if (from >= to + dst_size || to >= from + size) return;
  if (rule == Overlap::Apart) fail("dst must not overlap %s", role);
  if (from != to) fail("dst overlaps %s in part; it must be the same or apart", role);
}

void positive(const char* role, int64_t count) {
  if (count <= 0) fail("%s is %ld, and must be above 0", role, count);
}

void read_gdram(Region& region, const char* pointer, uint64_t size) {
  machine.report.gdram_read += size;
  if (region.writers) check_race(region, pointer - region.begin, size, "reads");
}

void wrote_gdram(Region& region, const char* pointer, uint64_t size, bool changed) {
  uint64_t offset = pointer - region.begin;
  machine.report.gdram_written += size;
  if (!region.writers) region.writers = static_cast<uint32_t*>(calloc(region.size, sizeof(uint32_t)));
  if (!region.writers) fail("the host has too little memory to track writes to %s", region.name);
  if (changed) check_race(region, offset, size, "writes");
  uint32_t *writers = region.writers + offset, serial = machine.serial;
  for (uint64_t i = 0; i < size; ++i) writers[i] = serial;
  check_poison(region, offset, size);
}

void poison(Region& region) {
  char* data = region.begin;
  uint64_t size = region.size;
  for (uint64_t i = 0; i < size / 2; ++i) memcpy(data + 2 * i, &kPoison16, 2);
  if (size % 2) data[size - 1] = char(kPoison16);
}

void prepare_buffers() {
  Region *begin = machine.regions, *end = begin + machine.region_count;
  // Where real data holds the very pattern, a report could be false, so there are none.
  machine.watch_poison = true;
  for (Region* region = begin; region != end; ++region) {
    if (region->space != Space::Gdram || region->scratch) continue;
    int width = region->item_size == 2 ? 2 : 4;
    uint64_t count = region->size / width;
    if (find_poison(region->begin, count, width) < count) machine.watch_poison = false;
  }
  for (Region* region = begin; region != end; ++region)
    if (region->scratch) poison(*region);
}

}  // namespace bangsim
