// Calls the machine code in @OBJECTS@ as a device's launcher is called.
#pragma once
#include <limits.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>

#include "platform.hpp"

extern "C" void @ENTRY@(const void* words);  // the dims, the number of threads, and the buffers
extern "C" void texprResetPool() asm("texpr.reset");

namespace native {
namespace {

// A feature of the processor that the code needs and this one lacks, or null.
const char* missing_feature() {
#define REQUIRE(name) if (!__builtin_cpu_supports(name)) return name
  @FEATURES@
#undef REQUIRE
  return nullptr;
}

// It never changes, because the size of a workspace follows from it.
int workers() {
  static const int count = [] {
    const char* chosen = getenv("TEXPR_THREADS");
    long count = chosen ? strtol(chosen, nullptr, 10) : 0;
    if (count < 1) count = @THREADS@;
    cpu_set_t cores;
    if (count < 1 && !sched_getaffinity(0, sizeof cores, &cores)) count = CPU_COUNT(&cores);
    pthread_atfork(nullptr, nullptr, texprResetPool);  // a child has none of the pool's threads
    return int(std::clamp<long>(count, 1, @MOST_THREADS@));
  }();
  return count;
}
@IF MPI@

thread_local MPI_Comm group;
thread_local int error;

// The numbers of the kinds and the types are those that the machine code passes.
int64_t exchange(int64_t kind, int64_t peer, const void* from, void* to, int64_t count, int64_t dtype) {
  enum { kGather = 4, kBroadcast, kSend, kRecv };
  const MPI_Op reductions[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX};
  const MPI_Datatype types[] = {MPI_BYTE, MPI_INT32_T, MPI_INT64_T, MPI_FLOAT, MPI_DOUBLE}, type = types[dtype];
  if (error || count > INT_MAX) return error = error ? error : MPI_ERR_COUNT;
  switch (kind) {
    case kGather: return error = MPI_Allgather(from, count, type, to, count, type, group);
    case kBroadcast: return error = MPI_Bcast(__builtin_memcpy(to, from, count), count, type, peer, group);
    case kSend: return error = MPI_Send(from, count, type, peer, 0, group);
    case kRecv: return error = MPI_Recv(to, count, type, peer, 0, group, MPI_STATUS_IGNORE);
    default: return error = MPI_Allreduce(from, to, count, type, reductions[kind], group);
  }
}
@END@

template <int kDims, size_t kBuffers> int launch(const int64_t* dims, void* const (&buffers)[kBuffers], size_t count) {
  int64_t words[kDims + 1 + kBuffers];
  int64_t* next = std::copy_n(dims, kDims, words);
  *next++ = workers();
  for (size_t i = 0; i < count; ++i) *next++ = int64_t(buffers[i]);
@IF MPI@
  static const auto function = exchange;
  group = *platform::Communicator(buffers[count - 1]), error = 0, next[-1] = int64_t(&function);
  return @ENTRY@(words), error;
@END@
@UNLESS MPI@
  return @ENTRY@(words), 0;
@END@
}

}  // namespace
}  // namespace native
