#include <cmath>

#include "ptx.h"

namespace ptx {
namespace {

// .ftz acts on float32 in a conversion, and on the instruction's own type in arithmetic.
double flushed(Type type, double value) {
  double smallest_normal = type == Type::f16 ? 0x1p-14 : 0x1p-126;
  return std::fabs(value) < smallest_normal ? std::copysign(0.0, value) : value;
}

double read_float(Type type, Register code, bool flush) {
  double value = emu::decode(type, code);
  return flush ? flushed(type, value) : value;
}

Register write_float(FloatMode mode, double value, bool flush) {
  Register code = emu::encode(mode.type, value, mode.rounding, mode.saturate);
  return flush ? emu::encode(mode.type, read_float(mode.type, code, true)) : code;
}

double exact_result(Arithmetic operation, double a, double b, double c) {
  if (operation == Arithmetic::mul) return a * b;
  if (operation == Arithmetic::div) return a / b;
  if (operation == Arithmetic::rcp) return 1 / a;
  if (operation == Arithmetic::sqrt) return std::sqrt(a);
  if (operation == Arithmetic::rsqrt) return 1 / std::sqrt(a);
  if (operation == Arithmetic::ex2) return std::exp2(a);
  if (operation == Arithmetic::fma) return emu::multiply_add(a, b, c);
  return emu::multiply_add(a, 1, operation == Arithmetic::add ? b : -b);
}

}  // namespace

Register extend(Type type, Register value) {
  unsigned unused = 64 - emu::bits_of(type);
  bool is_signed = type == Type::s8 || type == Type::s16 || type == Type::s32;
  return is_signed ? Register(int64_t(value << unused) >> unused) : value << unused >> unused;
}

uint32_t prmt(uint32_t low, uint32_t high, uint32_t selectors) {
  uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t result = 0;
  for (unsigned i = 0; i < 4; ++i, selectors >>= 4) {
    uint32_t byte = bytes >> 8 * (selectors & 7) & 0xFF;
    if (selectors & 8) byte = byte & 0x80 ? 0xFF : 0;
    result |= byte << 8 * i;
  }
  return result;
}

uint32_t lop3(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  uint32_t result = 0;
  for (unsigned row = 0; row < 8; ++row) {
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

uint32_t dp4a(Type a_type, Type b_type, uint32_t a, uint32_t b, uint32_t c) {
  for (unsigned shift = 0; shift < 32; shift += 8) {
    c += extend(a_type, a >> shift) * extend(b_type, b >> shift);
  }
  return c;
}

Register calculate(Arithmetic operation, FloatMode mode, unsigned count, Register a, Register b,
                   Register c) {
  Register result = 0;
  for (unsigned i = 0; i < count; ++i) {
    unsigned shift = i * emu::bits_of(mode.type);
    auto read = [&](Register x) {
      return read_float(mode.type, x >> shift, mode.flush_subnormals);
    };
    double value = exact_result(operation, read(a), read(b), read(c));
    result |= write_float(mode, value, mode.flush_subnormals) << shift;
  }
  return result;
}

Register extreme(Type type, bool is_max, Register a, Register b) {
  double x = emu::decode(type, a), y = emu::decode(type, b);
  if (std::isunordered(x, y)) return emu::encode(type, NAN);
  bool a_is_less = x == y ? std::signbit(x) : x < y;
  return a_is_less == is_max ? b : a;
}

Register convert(FloatMode to, Type from, Register value) {
  return write_float(to, read_float(from, value, to.flush_subnormals && from == Type::f32),
                     to.flush_subnormals && to.type == Type::f32);
}

}  // namespace ptx
