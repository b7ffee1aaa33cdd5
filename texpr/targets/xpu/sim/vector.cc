// The vector intrinsics. intrinsics.h defines each in terms of the functions here.
#include <fenv.h>

#include "lanes.h"

namespace xpusim {

template <class T> Vector<T> Vector<T>::splat(T value) {
  Vector result;
  for (T& lane : result.lanes_) lane = value;
  return result;
}
template struct Vector<float>;
template struct Vector<int32_t>;
template struct Vector<uint32_t>;
template struct Vector<int16_t>;
template struct Vector<uint16_t>;
template struct Vector<int8_t>;
template struct Vector<uint8_t>;
template struct Vector<half>;

namespace {

// Hundreds of intrinsics share these, so inlining them would only slow the build.
#define SHARED [[gnu::noinline]]

template <class T> void count(int operations = 1) {
  if (kIsFloat<T>) state.counters.vector_flops += operations * Vector<T>::kLanes;
}

// On XPU2 the scalar beside bfloat16 lanes is an int that holds its bits.
template <class T, class A> Vector<T> spread(const A& a) {
  if constexpr (kIsVector<A>) return a;
  else return Vector<T>(T(a));
}

template <class T> SHARED Vector<T> select(uint64_t mask, const Vector<T>& a, const Vector<T>& b) {
  Vector<T> result;
  for (int i = 0; i < a.kLanes; ++i) result.lanes_[i] = mask >> i & 1 ? a.lanes_[i] : b.lanes_[i];
  return result;
}

template <Op op, class T> SHARED Vector<T> lanewise(const Vector<T>& a, const Vector<T>& b) {
  Vector<T> result;
  for (int i = 0; i < a.kLanes; ++i) result.lanes_[i] = apply<op>(a.lanes_[i], b.lanes_[i]);
  count<T>(op < And);
  return result;
}

template <Op op, class A, class T> Vector<T> binary(const A& a, const Vector<T>& b) {
  if constexpr (op >= Sll && !kIsVector<A>)
    if (uint32_t(a) > 31) fail("the count is %d, and must be from 0 to 31", int(a));
  return lanewise<op>(spread<T>(a), b);
}

// It is not known to be fused, so the product is rounded.
template <class A, class T> Vector<T> mac(const A& a, const Vector<T>& b, const Vector<T>& c) {
  return lanewise<Add>(lanewise<Mul>(spread<T>(a), b), c);
}

template <Op op, class T> SHARED int compare_lanes(const Vector<T>& a, const Vector<T>& b, int mask, int hold) {
  uint32_t bits = 0;
  for (int i = 0; i < a.kLanes; ++i) bits |= uint32_t(holds<op>(a.lanes_[i], b.lanes_[i])) << i;
  count<T>();
  bits = (bits & mask) | (hold & ~mask);
  // Above the lanes lies garbage, which is neither all zeros nor all ones.
  return a.kLanes == 32 ? bits : (bits & 0xFFFF) | (1 + random_below(0xFFFE)) << 16;
}

template <Op op, class A, class T> int compare(const A& a, const Vector<T>& b, int mask, int hold) {
  return compare_lanes<op>(spread<T>(a), b, mask, hold);
}

// From a bit for each lane to a bit for each byte.
uint64_t bytes_of(uint64_t mask, int width) {
  if (mask == ~0ull) return mask;
  uint64_t bytes = 0;
  for (int i = 0; i < 64 / width; ++i) bytes |= (mask >> i & 1) * ((1ull << width) - 1) << i * width;
  return bytes;
}

// A masked access is not known to be allowed past its array, so all 64 bytes must be inside.
template <class V> SHARED V load(Memory memory, const void* pointer, uint64_t mask = ~0ull) {
  const Array& array = locate_simd(pointer, 64, memory);
  touch_line(memory, &array, uintptr_t(pointer), bytes_of(mask, 64 / V::kLanes), VectorLoad);
  return *static_cast<const V*>(pointer);
}

template <class V> V load(Memory memory, const void* pointer, const V& hold, uint64_t mask) {
  return select(mask, load<V>(memory, pointer, mask), hold);
}

template <class V> SHARED void store(Memory memory, void* pointer, const V& v, uint64_t mask) {
  const Array& array = locate_simd(pointer, 64, memory);
  uint64_t bytes = bytes_of(mask, 64 / V::kLanes), junk = 0;
  touch_line(memory, &array, uintptr_t(pointer), bytes, VectorStore);
  V& target = *static_cast<V*>(pointer);
  target = mask == ~0ull ? v : select(mask, v, target);
  uint32x16_t words(target);
  uint32_t any = 0;
  for (uint32_t word : words.lanes_) any |= word == kPoison32;
  if (!any || !state.watch_poison) return;
  for (int i = 0; i < 16; ++i) junk |= uint64_t(words.lanes_[i] == kPoison32) << i;
  mark_written(uintptr_t(pointer), bytes, ~bytes_of(junk, 4));
}

template <class T, class I> T& element(Memory memory, const void* base, I offset, Use use) {
  if (is_junk(offset)) fail("an offset comes from uninitialised memory");
  char* pointer = const_cast<char*>(static_cast<const char*>(base)) + offset;
  const Array* array = locate("the address", base, 1, memory);
  if (&locate_simd(pointer, sizeof(T), memory) != array) fail("an offset leads out of bounds, into another array");
  touch(memory, array, pointer, sizeof(T), use);
  return *static_cast<T*>(static_cast<void*>(pointer));
}

template <class T, class I>
SHARED Vector<T> gather(Memory memory, const void* base, const I& at, Vector<T> v, int mask) {
  for (int i = 0; i < v.kLanes; ++i)
    if (mask >> i & 1) v.lanes_[i] = element<T>(memory, base, at.lanes_[i], VectorLoad);
  return v;
}

template <class T, class I> SHARED void scatter(Memory memory, void* base, const I& at, const Vector<T>& v, int mask) {
  for (int i = 0; i < v.kLanes; ++i) {
    if (!(mask >> i & 1)) continue;
    for (int j = 0; j < i; ++j)
      if (mask >> j & 1 && at.lanes_[j] == at.lanes_[i]) fail("lanes %d and %d overlap: they have one offset", j, i);
    element<T>(memory, base, at.lanes_[i], VectorStore) = v.lanes_[i];
  }
}

template <class V> SHARED V interleave(const V& a, const V& b, int part) {
  V result;
  for (int i = 0; i < V::kLanes; ++i) result.lanes_[i] = (i % 2 ? b : a).lanes_[(part * V::kLanes + i) / 2];
  return result;
}

// Moves the whole register, and fills with zeros.
template <class V> SHARED V slide(const V& v, int bits, bool up) {
  if (bits < 0 || bits >= 512 || bits % 8)
    fail("the count is %d bits, and only whole bytes below 512 are simulated", bits);
  uint8x64_t from(v), to{};
  memcpy(to.lanes_ + (up ? bits / 8 : 0), from.lanes_ + (up ? 0 : bits / 8), 64 - bits / 8);
  return V(to);
}

template <class T> T extract(const Vector<T>& v, int mask) {
  if (mask != 1) fail("the mask is %d, and only 1, for lane 0, is simulated", mask);
  return v.lanes_[0];
}

template <class F, class V> SHARED float32x16_t widen(const V& v, int part) {
  float32x16_t result;
  for (int i = 0; i < 16; ++i) result.lanes_[i] = value_of(bit_cast<F>(v.lanes_[16 * part + i]));
  count<float>();
  return result;
}

template <class F, class V> SHARED V narrow(const float32x16_t& v, V result, int part) {
  for (int i = 0; i < 16; ++i) result.lanes_[16 * part + i] = bit_cast<typename V::Lane>(lane_of<F>(v.lanes_[i]));
  count<float>();
  return result;
}

// What the device gives out of range is not documented, so that is junk.
SHARED int32x16_t to_integers(const float32x16_t& v) {
  int32x16_t result;
  for (int i = 0; i < 16; ++i)
    result.lanes_[i] = v.lanes_[i] >= -0x1p31f && v.lanes_[i] < 0x1p31f ? __builtin_lrintf(v.lanes_[i]) : kPoison32;
  count<float>();
  return result;
}

template <class T> SHARED float32x16_t to_floats(const Vector<T>& v, int part) {
  float32x16_t result;
  for (int i = 0; i < 16; ++i) {
    T lane = v.lanes_[16 * part + i];
    result.lanes_[i] = is_junk(lane) ? bit_cast<float>(kPoison32) : float(lane);
  }
  count<float>();
  return result;
}

// Only a whole number in range has a known result.
template <class T> SHARED Vector<T> to_bytes(const float32x16_t& v, Vector<T> result, int part) {
  for (int i = 0; i < 16; ++i) {
    float lane = v.lanes_[i];
    bool exact = __builtin_fabsf(lane) < 256 && T(int(lane)) == lane;
    result.lanes_[16 * part + i] = exact ? T(lane) : T(kPoison16 >> i % 2 * 8);
  }
  count<float>();
  return result;
}

template <class T> Vector<T> absolute(Vector<T> v) {
  for (T& lane : v.lanes_) lane = __builtin_signbit(double(lane)) ? -lane : lane;
  count<T>();
  return v;
}

template <class T> T largest(const Vector<T>& v) {
  T result = v.lanes_[0];
  for (T lane : v.lanes_) result = extreme<Max>(result, lane);
  count<T>();
  return result;
}

enum Rounding { Nearest = FE_TONEAREST, TowardZero = FE_TOWARDZERO, Upward = FE_UPWARD, Downward = FE_DOWNWARD };

// The arithmetic is in calls with effects of their own, which the compiler cannot move past the change of mode.
template <Rounding mode> struct Rounded {
  Rounded() { mode == Nearest || fesetround(mode); }
  ~Rounded() { mode == Nearest || fesetround(Nearest); }
};
#define ROUNDED(mode, value) (Rounded<mode>(), value)

}  // namespace
}  // namespace xpusim

using namespace xpusim;

#define XPUSIM_INTRINSIC(Result, name, parameters, ...) \
  Result name(XPUSIM_LIST parameters, Line line) { return enter(#name, line), __VA_ARGS__; }
#define XPUSIM_DEFAULT(value)
#define XPUSIM_ON(chip) 1
#include "intrinsics.h"
