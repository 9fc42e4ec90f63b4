// What nvcc offers a kernel without being asked: keywords, indices, barriers and shuffles.
#pragma once
#include "cuda_math.h"
#include "cuda_types.h"
#include "ptx.h"

#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __align__(bytes) alignas(bytes)

#define threadIdx emu::thread_index()
#define blockIdx emu::block_index()
#define blockDim emu::block_size()
#define gridDim emu::grid_size()

#define __syncthreads emu::sync_live_threads
#define __activemask() unsigned(emu::converge())
#define __cvta_generic_to_shared ptx::shared_address
#define __trap() emu::fail("the kernel trapped")

using CUtensorMap = emu::TensorMap;

extern "C" int printf(const char*, ...);

namespace std {
template <class A, class B>
constexpr bool is_same_v = __is_same(A, B);
}

inline void __syncwarp(unsigned mask = ~0u) { emu::sync_warp(mask); }
inline void __threadfence() {}
inline int __dp4a(int a, int b, int c) { return ptx::dp4a(emu::Type::s8, emu::Type::s8, a, b, c); }
inline unsigned __dp4a(unsigned a, unsigned b, unsigned c) {
  return ptx::dp4a(emu::Type::u8, emu::Type::u8, a, b, c);
}

template <class T>
T __ldg(const T* address) {
  return *address;
}

// No other thread runs in between.
template <class T>
T atomicAdd(T* address, T value) {
  T old = *address;
  *address = old + value;
  return old;
}

#define EMU_SHUFFLE(name, mode)                                                      \
  template <class T>                                                                 \
  T name(unsigned mask, T value, int lane, int width = 32) {                         \
    uint64_t bits = 0;                                                               \
    __builtin_memcpy(&bits, (void*)&value, sizeof value);                            \
    bits = emu::shuffle(mask, bits, ptx::source_lane(ptx::Shuffle::mode, lane, width)); \
    __builtin_memcpy((void*)&value, &bits, sizeof value);                            \
    return value;                                                                    \
  }

EMU_SHUFFLE(__shfl_sync, idx)
EMU_SHUFFLE(__shfl_up_sync, up)
EMU_SHUFFLE(__shfl_down_sync, down)
EMU_SHUFFLE(__shfl_xor_sync, bfly)

#define EMU_REDUCTION(name, expression)                                            \
  template <class T>                                                               \
  T __reduce_##name##_sync(unsigned mask, T own) {                                 \
    T total = __shfl_sync(mask, own, __builtin_ctz(mask));                         \
    for (unsigned rest = mask & mask - 1; rest; rest &= rest - 1) {                \
      T next = __shfl_sync(mask, own, __builtin_ctz(rest));                        \
      total = expression;                                                          \
    }                                                                              \
    return total;                                                                  \
  }

EMU_REDUCTION(add, total + next)
EMU_REDUCTION(min, min(total, next))
EMU_REDUCTION(max, max(total, next))

inline int __any_sync(unsigned mask, int holds) { return __reduce_max_sync(mask, int(holds != 0)); }
