// The calls from device text into the runtime. rewrite.py and device_functions.h lead here.
#pragma once
#include "cuda_runtime_api.h"
#include "sim.h"

// For glue whose loads and stores are not the kernel's.
#define CUDASIM_UNCHECKED __attribute__((noinline, no_sanitize("thread")))

namespace cudasim {

// A kernel, callable with an array of pointers to its arguments.
struct Kernel {
  const void* function;
  void (*call)(const void* function, void* const* arguments);
  int32_t count;
  const int32_t* sizes;
};

template <class... P> struct Signature {
  static constexpr int32_t sizes[] = {sizeof(P)..., 0};

  template <size_t... I> CUDASIM_UNCHECKED static void call(const void* function, void* const* arguments) {
    reinterpret_cast<void (*)(P...)>(function)(*static_cast<P*>(arguments[I])...);
  }
  template <size_t... I> static Kernel describe(void (*function)(P...)) {
    if constexpr (sizeof...(I) < sizeof...(P)) return describe<I..., sizeof...(I)>(function);
    else return {reinterpret_cast<const void*>(function), call<I...>, sizeof...(P), sizes};
  }
};
template <class... P> Kernel describe(void (*function)(P...)) { return Signature<P...>::describe(function); }

struct Launch {
  const char* name;
  int32_t line;
  Kernel kernel;
  dim3 grid, block;
  uint64_t shared_bytes;
  cudaStream_t stream;
  void* const* arguments;
};
void run_grid(const Launch& launch);
int run_packed(const char* name, Kernel kernel, const int64_t* words);  // For Simulator.launch.

template <class... P> struct Launcher {
  Launch launch;
  CUDASIM_UNCHECKED void operator()(P... values) {
    void* arguments[] = {&values..., nullptr};
    launch.arguments = arguments;
    run_grid(launch);
  }
};

template <class... P>
CUDASIM_UNCHECKED Launcher<P...> launch(const char* name, int line, void (*kernel)(P...), dim3 grid, dim3 block,
                                        size_t shared_bytes = 0, cudaStream_t stream = nullptr) {
  return {{name, line, describe(kernel), grid, block, shared_bytes, stream, nullptr}};
}

void launch_bounds(int threads, int blocks = 1);

extern char dynamic_shared[];
void static_shared(void* begin, size_t size, size_t alignment, const char* name);
#define CUDASIM_SHARED(name) ::cudasim::static_shared(&name, sizeof name, __alignof__(name), #name)
uint32_t shared_address(const void* pointer);

enum class Shuffle { Index, Up, Down, Xor };
uint64_t shuffle(Shuffle kind, unsigned mask, uint64_t bits, int lane, int width);
void sync_threads(int line);
void sync_warp(unsigned mask);

// An operand of an asm statement. An output has a place, and anything else a value.
struct Operand {
  char letter, mode;
  void* place;
  uint64_t bits;
};

template <char Letter, char Mode, class T> CUDASIM_INLINE Operand operand(const T& value) {
  constexpr size_t size = Letter == 'h' ? 2 : Letter == 'r' || Letter == 'f' ? 4 : 8;
  static_assert(Letter == 'n' || sizeof(T) == size, "the asm operand's size does not match its constraint");
  static_assert(!__is_class(T), "an asm operand must have a scalar type");
  if constexpr (Mode != 0) return {Letter, Mode, const_cast<T*>(&value), 0};
  else if constexpr (Letter == 'f') return {Letter, 0, nullptr, __builtin_bit_cast(uint32_t, float(value))};
  else if constexpr (Letter == 'd') return {Letter, 0, nullptr, __builtin_bit_cast(uint64_t, double(value))};
  else if constexpr (Letter == 'r') return {Letter, 0, nullptr, uint32_t(value)};
  else return {Letter, 0, nullptr, uint64_t(value)};
}

void execute(const char* text, const Operand* operands, int count, const void* return_address);

template <class... Operands> CUDASIM_UNCHECKED void ptx(const char* text, Operands... operands) {
  const Operand all[] = {operands..., {}};
  execute(text, all, sizeof...(operands), __builtin_return_address(0));
}

// Rounds to odd, so that a second rounding to a narrower type is as good as a single one.
__attribute__((const)) float narrow(long double value);

}  // namespace cudasim
