// Plain loads and stores. A kernel is compiled with the sanitizers' call-outs but without their
// libraries, and this file takes the calls.
#include "machine.h"

namespace bangsim {
namespace {

// A call-out comes before its store, so the stored value is looked at on the next entry to the runtime.
struct Store {
  Region* region;
  const char* pointer;
  uint64_t size;
  const void* address;
  char before[16];
} pending;

void blame(const char* operation, const void* return_address) {
  machine.operation = operation;
  machine.line = Line(0);
  machine.address = static_cast<const char*>(return_address) - 1;
}

void check(const void* target, uint64_t size, Access access, const void* return_address) {
  if (!machine.running || size == 0) return;
  const char* pointer = static_cast<const char*>(target);
  bool in_task = machine.task >= 0;
  if (in_task && pointer > __builtin_frame_address(0) && pointer < machine.stack_top &&
      size <= uint64_t(machine.stack_top - pointer))
    return;
  // A struct assignment announces its store and then its load, before doing either.
  if (access == Access::Write) finish_store();
  blame(access == Access::Read ? "scalar load" : "scalar store", return_address);
  Region* region = find_region(pointer, size, access);
  if (!in_task) {
    if (region && region->space != Space::Constant) fail("host code cannot touch %s", region->name);
  } else if (!region) {
    if (access == Access::Write || !is_argument(pointer, size)) fail_access("the address", pointer, size);
  } else if (region->space == Space::Wram) {
    fail("only copies and matrix calls can reach WRAM");
  } else if (region->space == Space::Gdram && access == Access::Read) {
    read_gdram(*region, pointer, size);
  } else if (region->space == Space::Gdram) {
    pending = {region, pointer, size, return_address, {}};
    if (size <= sizeof pending.before) memcpy(pending.before, pointer, size);
  }
}

void* checked_move(void* dst, const void* src, size_t size, const void* return_address) {
  check(src, size, Access::Read, return_address);
  check(dst, size, Access::Write, return_address);
  return memmove(dst, src, size);
}

void* checked_fill(void* dst, int value, size_t size, const void* return_address) {
  check(dst, size, Access::Write, return_address);
  return memset(dst, value, size);
}

struct Location {
  const char* file;
  uint32_t line, column;
};

[[noreturn]] void fail_at(const Location* location, const char* message) {
  machine.operation = nullptr;
  machine.line = Line(location->line);
  fail("%s", message);
}

}  // namespace

void forget_store() { pending.region = nullptr; }

void finish_store() {
  if (!pending.region) return;
  Region& region = *pending.region;
  forget_store();
  blame("scalar store", pending.address);
  // Tasks that all store the same value, such as an error flag, do not race.
  bool changed = pending.size > sizeof pending.before ||
                 memcmp(pending.before, pending.pointer, pending.size);
  wrote_gdram(region, pending.pointer, pending.size, changed);
}

#define CALLER __builtin_return_address(0)
#define CALL_OUTS(prefix, size)                                                      \
  void prefix##read##size(void* p) { check(p, size, Access::Read, CALLER); }          \
  void prefix##write##size(void* p) { check(p, size, Access::Write, CALLER); }
// The compiler turns some loops and assignments into these calls. GCC's reach here through --wrap.
#define LIBRARY_CALLS(prefix)                                                                         \
  void* prefix##memcpy(void* d, const void* s, size_t n) { return checked_move(d, s, n, CALLER); }    \
  void* prefix##memmove(void* d, const void* s, size_t n) { return checked_move(d, s, n, CALLER); }   \
  void* prefix##memset(void* d, int value, size_t n) { return checked_fill(d, value, n, CALLER); }

extern "C" {
CALL_OUTS(__tsan_, 1) CALL_OUTS(__tsan_, 2) CALL_OUTS(__tsan_, 4) CALL_OUTS(__tsan_, 8) CALL_OUTS(__tsan_, 16)
CALL_OUTS(__tsan_unaligned_, 2) CALL_OUTS(__tsan_unaligned_, 4)
CALL_OUTS(__tsan_unaligned_, 8) CALL_OUTS(__tsan_unaligned_, 16)
LIBRARY_CALLS(__tsan_) LIBRARY_CALLS(__wrap_)
void __tsan_read_range(void* p, size_t size) { check(p, size, Access::Read, CALLER); }
void __tsan_write_range(void* p, size_t size) { check(p, size, Access::Write, CALLER); }
void __tsan_init() {}
void __tsan_func_entry(void*) {
  const char* frame = static_cast<const char*>(__builtin_frame_address(0));
  if (!machine.running || machine.task < 0 || machine.stack_top - frame <= kNramReserveKib * 1024) return;
  blame(nullptr, CALLER);
  fail("the stack is full: it has at most %d KiB of NRAM", kNramReserveKib);
}
void __tsan_func_exit() {}

void __ubsan_handle_divrem_overflow(void* data, void*, void*) {
  fail_at(static_cast<Location*>(data), "an integer is divided by zero");
}
void __ubsan_handle_out_of_bounds(void* data, void*) {
  fail_at(static_cast<Location*>(data), "an array subscript is out of bounds");
}
}

}  // namespace bangsim
