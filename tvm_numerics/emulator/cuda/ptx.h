// The PTX instructions that take more than a C++ operator. instructions.py emits the calls.
#pragma once
#include "../runtime/device.h"
#include "../runtime/fragments.h"
#include "../runtime/numbers.h"

namespace ptx {

using emu::Fragment;
using emu::Rounding;
using emu::Type;

// A register of any class, in the low bits.
using Register = uint64_t;

// Where an instruction puts the result that it names `_`.
inline Register discarded;

enum class Space { generic, global, shared, cluster };

uint32_t shared_address(const void* pointer);
void* to_pointer(Space space, Register address);
// The byte at this distance from the start of the block's shared memory.
unsigned char* shared_at(uint32_t offset);
// The address of the same place in the shared memory of another block of the cluster.
Register mapa(Space space, Register address, uint32_t rank);

void load(void* from, Type type, Register* values, unsigned count);
void store(void* to, Type type, const Register* values, unsigned count);
void prefetch(Register address);
void cp_async(Register to, Register from, uint32_t bytes, uint32_t source_bytes);
void cp_async_commit();
void cp_async_wait(unsigned groups_left_in_flight);

void ldmatrix(Register row_address, bool transpose, Register* matrices, unsigned count);
void stmatrix(Register row_address, bool transpose, Register* matrices, unsigned count);

struct Mma {
  unsigned m, n, k;
  Fragment a, b, c;
};
void mma(const Mma& instruction, Register* d, const Register* a, const Register* b,
         const Register* c);

void named_barrier(uint32_t number, uint32_t count, bool waits);
void mbarrier_init(void* address, uint32_t count);
void mbarrier_invalidate(void* address);
void mbarrier_arrive(void* address, uint32_t count, uint32_t expected_bytes);
void mbarrier_track_cp_async(void* address, bool counts_as_arrival);
// Suspends the thread for as long as it takes, as try_wait may, so it never gives false.
bool mbarrier_wait(void* address, uint32_t parity);

struct Box {
  Register map;
  unsigned rank;
  Register corner[5];
};
void tma_load(Space space, Register to, const Box& box, Register mbarrier);
void tma_multicast(Register to, const Box& box, Register mbarrier, uint16_t ranks);
void tma_store(const Box& box, Register from);
void bulk_commit();
void bulk_wait(unsigned groups_left_in_flight);
void fence_async_proxy();

struct WgmmaOperand {
  Type type;
  const Register* registers;  // a descriptor, or a fragment
  int sign;
  bool transposed;
};
struct Wgmma {
  unsigned n;
  Type sum_type;
  void* const* sums;  // the kernel's own variables, which get their values at the wait
  bool accumulates, a_in_registers;
  WgmmaOperand a, b;
};
void wgmma(Wgmma instruction);
void wgmma_fence();
void wgmma_commit();
void wgmma_wait(unsigned groups_left_in_flight);
void set_register_count(uint32_t count);

enum class Shuffle { idx, up, down, bfly };
unsigned source_lane(Shuffle mode, unsigned operand, unsigned width);

// Widens by the sign or by zeros, as the type says.
Register extend(Type type, Register value);
uint32_t prmt(uint32_t low, uint32_t high, uint32_t selectors);
uint32_t lop3(uint32_t a, uint32_t b, uint32_t c, uint32_t table);
uint32_t dp4a(Type a_type, Type b_type, uint32_t a, uint32_t b, uint32_t c);

struct FloatMode {
  Type type;
  Rounding rounding;
  bool flush_subnormals, saturate;
};
// The approximate ones are rounded correctly here.
enum class Arithmetic { add, sub, mul, fma, div, rcp, sqrt, rsqrt, ex2 };
// On each of the `count` elements that are packed in a register.
Register calculate(Arithmetic operation, FloatMode mode, unsigned count, Register a,
                   Register b = 0, Register c = 0);
// min.NaN or max.NaN
Register extreme(Type type, bool is_max, Register a, Register b);
Register convert(FloatMode to, Type from, Register value);

}  // namespace ptx
