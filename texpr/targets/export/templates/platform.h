// The calls of the vendor's runtime that this folder uses. Each returns 0 on success.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include <vector>

#include <@HEADER@>

namespace platform {
namespace {

using Queue = @QUEUE@;
using Status = @STATUS@;

inline int create_queue(Queue* queue) { return @CREATE_QUEUE@; }
inline int destroy_queue(Queue queue) { return @DESTROY_QUEUE@; }
inline int wait(Queue queue) { return @WAIT@; }
inline int allocate(void** pointer, size_t bytes) { return @ALLOCATE@; }
inline int release(void* pointer) { return @RELEASE@; }

// These two have finished when they return.
inline int upload(void* to, const void* from, size_t bytes) {
  return bytes ? int(@UPLOAD@) : 0;
}
inline int download(void* to, const void* from, size_t bytes) {
  return bytes ? int(@DOWNLOAD@) : 0;
}

// Writes zeros, in order with the queue's other work.
inline int clear(Queue queue, void* to, size_t bytes) {
  return @CLEAR@;
}

}  // namespace
}  // namespace platform
