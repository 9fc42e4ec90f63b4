#include <cmath>
#include <utility>
#include <vector>

#include "ptx.h"

namespace ptx {
namespace {

constexpr unsigned kLanes = 32;

struct MatrixMove {
  uint16_t row[8];
  bool transpose;
  Register* matrices;
  unsigned count;
};

// Lanes 8i to 8i + 7 have the rows of matrix i in memory. Every four lanes hold one row or column
// in registers. Calls visit(register, element in its low half, element in its high half).
template <class Visit>
void for_each_pair(void* const* operands, Visit visit) {
  auto move_of = [&](unsigned lane) { return static_cast<MatrixMove*>(operands[lane]); };
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    MatrixMove& own = *move_of(lane);
    for (unsigned matrix = 0; matrix < own.count; ++matrix) {
      auto element = [&](unsigned i) -> uint16_t& {
        unsigned row = lane / 4, col = lane % 4 * 2 + i;
        if (own.transpose) std::swap(row, col);
        return move_of(8 * matrix + row)->row[col];
      };
      visit(own.matrices[matrix], element(0), element(1));
    }
  }
}

void distribute_rows(void* const* operands) {
  for_each_pair(operands, [](auto& pair, uint32_t low, uint32_t high) { pair = low | high << 16; });
}

void collect_rows(void* const* operands) {
  for_each_pair(operands, [](auto pair, auto& low, auto& high) { low = pair, high = pair >> 16; });
}

struct MmaOperands {
  const Mma* instruction;
  Register* d;
  const Register *a, *b, *c;
};

MmaOperands& mma_operands(void* const* operands, unsigned lane) {
  return *static_cast<MmaOperands*>(operands[lane]);
}

std::vector<double> gather(void* const* operands, const Fragment& fragment,
                           const Register* MmaOperands::*registers) {
  std::vector<double> matrix(kLanes * fragment.elements);
  emu::for_each_element(fragment, kLanes, [&](auto lane, auto index, auto shift, auto at) {
    Register held = (mma_operands(operands, lane).*registers)[index];
    matrix[at] = emu::decode(fragment.type, held >> shift);
  });
  return matrix;
}

// Sums in float64, which is exact for the integer types, and rounds once.
void multiply_fragments(void* const* operands) {
  const Mma& mma = *mma_operands(operands, 0).instruction;
  std::vector<double> a = gather(operands, mma.a, &MmaOperands::a);
  std::vector<double> b = gather(operands, mma.b, &MmaOperands::b);
  std::vector<double> c = gather(operands, mma.c, &MmaOperands::c);
  bool products_are_exact = mma.a.type != Type::f64;
  for (unsigned row = 0; row < mma.m; ++row) {
    for (unsigned k = 0; k < mma.k; ++k) {
      double factor = a[row * mma.k + k], *sums = &c[row * mma.n], *terms = &b[k * mma.n];
      for (unsigned col = 0; col < mma.n; ++col) {
        sums[col] = products_are_exact ? factor * terms[col] + sums[col]
                                       : std::fma(factor, terms[col], sums[col]);
      }
    }
  }
  emu::for_each_element(mma.c, kLanes, [&](auto lane, auto index, auto shift, auto at) {
    Register& sum = mma_operands(operands, lane).d[index];
    sum = (shift ? sum : 0) | emu::encode(mma.c.type, c[at]) << shift;
  });
}

}  // namespace

void ldmatrix(Register row_address, bool transpose, Register* matrices, unsigned count) {
  static const emu::Collective kLoad = {"ldmatrix", true, distribute_rows};
  MatrixMove own = {{}, transpose, matrices, count};
  if (emu::lane_index() < 8 * count) {
    emu::checked_copy(own.row, to_pointer(Space::shared, row_address), 16, 16);
  }
  emu::perform(kLoad, emu::kAllLanes, &own);
}

void stmatrix(Register row_address, bool transpose, Register* matrices, unsigned count) {
  static const emu::Collective kStore = {"stmatrix", true, collect_rows};
  MatrixMove own = {{}, transpose, matrices, count};
  emu::perform(kStore, emu::kAllLanes, &own);
  if (emu::lane_index() < 8 * count) {
    emu::checked_copy(to_pointer(Space::shared, row_address), own.row, 16, 16);
  }
}

void mma(const Mma& instruction, Register* d, const Register* a, const Register* b,
         const Register* c) {
  static const emu::Collective kMultiply = {"mma.sync", true, multiply_fragments};
  MmaOperands own = {&instruction, d, a, b, c};
  emu::perform(kMultiply, emu::kAllLanes, &own);
}

unsigned source_lane(Shuffle mode, unsigned operand, unsigned width) {
  if (!width || width > kLanes || width & (width - 1)) emu::fail("a shuffle has width %u", width);
  unsigned lane = emu::lane_index(), first = lane & -width;
  operand %= kLanes;
  if (mode == Shuffle::idx) return first + operand % width;
  if (mode == Shuffle::up) return lane >= first + operand ? lane - operand : lane;
  unsigned source = mode == Shuffle::down ? lane + operand : lane ^ operand;
  return source < first + width ? source : lane;
}

}  // namespace ptx
