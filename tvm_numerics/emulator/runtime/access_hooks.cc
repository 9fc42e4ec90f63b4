// Kernels are compiled with -fsanitize=thread, which puts a call before every load and store.
// These functions take the place of the sanitizer's library.
#include <cstring>

#include "device.h"
#include "memory.h"
#include "scheduler.h"

namespace emu {

void keep_in_step(const void* address) {
  Region* region = region_at(address);
  if (region && region->owner) step_together();
}

static void check_volatile_access(const void* address, size_t bytes, Use use) {
  keep_in_step(address);
  check_access(address, bytes, bytes, use);
}

#define HOOKS_OF_SIZE(verb, use, bytes)                                                   \
  void __tsan_##verb##bytes(void* at) { check_access(at, bytes, bytes, use); }            \
  void __tsan_unaligned_##verb##bytes(void* at) { check_access(at, bytes, 1, use); }      \
  void __tsan_volatile_##verb##bytes(void* at) { check_volatile_access(at, bytes, use); } \
  void __tsan_unaligned_volatile_##verb##bytes(void* at) { check_access(at, bytes, 1, use); }

#define HOOKS(verb, use)       \
  HOOKS_OF_SIZE(verb, use, 1)  \
  HOOKS_OF_SIZE(verb, use, 2)  \
  HOOKS_OF_SIZE(verb, use, 4)  \
  HOOKS_OF_SIZE(verb, use, 8)  \
  HOOKS_OF_SIZE(verb, use, 16) \
  void __tsan_##verb##_range(void* at, size_t bytes) { check_access(at, bytes, 1, use); }

extern "C" {

HOOKS(read, Use::kRead)
HOOKS(write, Use::kWrite)

void* __tsan_memcpy(void* to, const void* from, size_t bytes) {
  checked_copy(to, from, bytes, 1);
  return to;
}

void* __tsan_memmove(void* to, const void* from, size_t bytes) {
  return __tsan_memcpy(to, from, bytes);
}

void* __tsan_memset(void* to, int value, size_t bytes) {
  check_access(to, bytes, 1, Use::kWrite);
  return std::memset(to, value, bytes);
}

void __tsan_init() {}

}  // extern "C"
}  // namespace emu
