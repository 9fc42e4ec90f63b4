// What a back end's device header builds on: threads, barriers and checked memory.
// Every kernel compiles this file, so it includes nothing of the C++ library.
#pragma once
#include <stddef.h>
#include <stdint.h>

namespace emu {

struct Dim3 {
  unsigned x, y, z;
};

// Ends the launch with a message that the Python side raises, prefixed with the running thread.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

// Records the line of the emitted source that the running thread has reached.
void at_line(unsigned line);

Dim3 thread_index();
Dim3 block_index();
Dim3 index_in_cluster();
Dim3 block_size();
Dim3 grid_size();
Dim3 cluster_size();
unsigned lane_index();
unsigned rank_in_cluster();

using LaneMask = uint64_t;
constexpr LaneMask kAllLanes = ~LaneMask{0};

// An operation that lanes of a warp perform together. It does not order their memory accesses.
struct Collective {
  const char* name;
  // Otherwise lanes that have exited are excused, and the others may come from different lines.
  bool needs_whole_warp;
  // Runs once, with each lane's operands; null for a lane that takes no part.
  void (*apply)(void* const* operands);
};
void perform(const Collective& collective, LaneMask lanes, void* operands);

// The bits that `source_lane` passes, or all ones if it takes no part.
uint64_t shuffle(LaneMask lanes, uint64_t bits, unsigned source_lane);
// Waits for the lanes that took the same branch, and returns them.
LaneMask converge();

void sync_warp(LaneMask lanes);
// All threads of the block, or all that have not exited.
void sync_block();
void sync_live_threads();
void arrive_cluster();
void wait_cluster();

enum class Use { kRead, kWrite };

// Checks bounds, alignment and races. The compiler inserts this call for plain accesses.
void check_access(const void* address, size_t bytes, size_t alignment, Use use);
// Lanes make volatile accesses to shared memory together.
void keep_in_step(const void* address);
void check_alignment(const void* address, size_t alignment);
void checked_copy(void* to, const void* from, size_t bytes, size_t alignment);

// The running block's instance of a shared array, and its pool of dynamic shared memory.
void* shared_array(const char* name, size_t bytes, size_t alignment);
void* dynamic_shared(const char* name, size_t alignment);
// The running thread's instance of the source's array with this number.
void* local_array(unsigned number, const char* name, size_t bytes);

// A tensor in global memory, and the boxes in which it is copied. Axis 0 is contiguous.
struct TensorMap {
  unsigned char* data;
  unsigned swizzle_bytes;
  bool rounds_to_tf32;
  unsigned rank;
  struct {
    int64_t extent, stride, box;  // the stride is in bytes
  } axes[5];
};

// One argument of a launch, in the member that suits its type.
struct Argument {
  struct Pointer {
    void* address;
    template <class T>
    operator T*() const {
      return static_cast<T*>(address);
    }
  } pointer;
  int64_t integer;
  double real;
  TensorMap tensor_map;
};

// The back end generates this function, which calls one of the kernels in the source.
void call_kernel(int kernel, const Argument* arguments);

}  // namespace emu
