// The state of the simulated device, and the checks that the runtime's files share.
// A broken rule jumps straight out of the run, so no frame here may own anything.
#pragma once
#include <string.h>

#include "bang.h"

namespace bangsim {

enum class Space : int32_t { Gdram, Nram, Wram, Constant };

// Region, Report and Run are mirrored in simulator.py.
struct Region {
  char* begin;
  uint64_t size;
  const char* name;
  Space space;
  int32_t item_size;
  bool writable, scratch, floating;
  uint32_t* writers;  // For each GDRAM byte, the serial number of the last task that wrote it.
};

struct Report {
  uint64_t gdram_read, gdram_written, vector_elements, multiply_adds;
  uint64_t address;  // Of the instruction at fault, where the line is not known.
  int32_t line, task;
  char kernel[256], message[512];
};

struct Run {
  cnrtRet_t (*entry)(cnrtQueue_t, const int64_t*, void* const*);
  const int64_t* dims;
  void* const* buffers;
  Region* regions;
  int32_t region_count, arch;
  uint64_t seed;
};

struct Machine : Run {
  Report report;
  bool running;
  const Launch* launch;  // Null in host code.
  int task;              // -1 outside a task.
  uint32_t serial;       // Counts the tasks of a run from 1.
  uint32_t first_serial; // Of this launch.
  const char* stack_top; // Of this task.
  bool watch_poison;
  cnrtRet_t last_error;
  // What is being executed, for messages.
  const char* operation;
  Line line;
  const void* address;
};
extern Machine machine;

// run.cc
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
cnrtQueue_t the_queue();

// launch.cc
constexpr int kNramReserveKib = 128;  // What the vendor's own kernels leave for the compiler and the stack.
constexpr size_t kMaxOnChip = 1 << 20;  // No on-chip operand has more bytes or elements.
void enter(const char* intrinsic, Line line);  // Starts every intrinsic.
bool is_argument(const void* pointer, uint64_t size);

// memory.cc
enum class Access { Read, Write };
enum class Overlap { Apart, Same };  // Same also allows the very same start.
const char* name_of(Space space);
Region* find_region(const void* pointer, uint64_t size, Access access);
[[noreturn]] void fail_access(const char* role, const void* pointer, uint64_t size);
Region& operand(const char* role, const void* pointer, uint64_t size, Space space, Access access);
// Checks an NRAM source, and that it keeps clear of the destination.
void source(const char* role, const void* src, uint64_t size, const void* dst, uint64_t dst_size, Overlap);
void destination(const void* dst, uint64_t size);
void positive(const char* role, int64_t count);
uint64_t times(uint64_t a, uint64_t b);  // Saturates, so that a huge size cannot pass for a small one.
void read_gdram(Region& region, const char* pointer, uint64_t size);
void wrote_gdram(Region& region, const char* pointer, uint64_t size, bool changed = true);

// Uninitialised memory holds a pattern that is a quiet NaN as float, half and bfloat16.
constexpr uint16_t kPoison16 = 0x7FDA;
constexpr uint32_t kPoison32 = 0x7FDA7FDA;
void poison(Region& region);
void prepare_buffers();

template <class To, class From> To bit_cast(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}
inline bool is_poison(float value) { return (bit_cast<uint32_t>(value) & 0x7FFFFFFF) == kPoison32; }

// scalar.cc
void finish_store();
void forget_store();

// copy.cc
void forget_weights();
uint64_t weights_at(const void* pointer);  // The size of the flat copy that WRAM holds from there, or 0.

// convert.cc. Intrinsics compute in float or int64_t whatever their type, to keep the runtime quick to build.
enum class Type { Float, Half, Bfloat16, Int32, Int16, Int8, Uint32, Uint16, Uint8 };
template <class T> constexpr Type type_of = Type::Float;
template <> inline constexpr Type type_of<half> = Type::Half;
template <> inline constexpr Type type_of<bfloat16_t> = Type::Bfloat16;
template <> inline constexpr Type type_of<int> = Type::Int32;
template <> inline constexpr Type type_of<short> = Type::Int16;
template <> inline constexpr Type type_of<char> = Type::Int8;
template <> inline constexpr Type type_of<int8_t> = Type::Int8;
template <> inline constexpr Type type_of<unsigned> = Type::Uint32;
template <> inline constexpr Type type_of<unsigned short> = Type::Uint16;
template <> inline constexpr Type type_of<unsigned char> = Type::Uint8;
inline bool is_float(Type type) { return type <= Type::Bfloat16; }
uint64_t size_of(Type type);
void load(float* lanes, const void* src, Type type, size_t n);
void load(int64_t* lanes, const void* src, Type type, size_t n);
void store(void* dst, Type type, const float* lanes, size_t n);
void store(void* dst, Type type, const int64_t* lanes, size_t n);
template <class Lane> inline Lane lanes[3][kMaxOnChip];  // Working space.

enum class Op {
  Add, Sub, Mul, Max, Min, Eq, Ne, Lt, Le, Gt, Ge, And, Or, Xor,
  Abs, Not, Floor, Recip, Sqrt, Rsqrt, Pow2, Log2,
};

// The device keeps a when either is NaN. Poison stands for any number, so it must not hide that way.
inline bool beats_max(float a, float b) { return (b > a) | is_poison(b); }
inline bool beats_min(float a, float b) { return (b < a) | is_poison(b); }
inline bool beats_max(int64_t a, int64_t b) { return b > a; }
inline bool beats_min(int64_t a, int64_t b) { return b < a; }

}  // namespace bangsim
