// The state of the simulated device, and the checks that the runtime's files share.
// A broken rule jumps straight out of the run, so no frame here may own anything.
#pragma once
#include "bang.h"
#include "sim_runtime.h"

namespace bangsim {
using namespace sim;

constexpr Space kNram = Space(2), kWram = Space(3);  // As in bang.h.
constexpr size_t kMaxOnChip = 1 << 20;  // No on-chip operand has more bytes or elements.

// launch.cc
enum class Overlap { Apart, Same };  // Same also allows the very same start.
// Checks an NRAM source, and that it keeps clear of the destination.
void source(const char* role, const void* src, uint64_t size, const void* dst, uint64_t dst_size, Overlap);
void destination(const void* dst, uint64_t size);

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
