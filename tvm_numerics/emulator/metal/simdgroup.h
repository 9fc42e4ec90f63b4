// Metal's barriers, SIMD-group functions and SIMD-group matrices.
#pragma once
#include "functions.h"

namespace emu_detail {

// What lanes can exchange: numbers of up to 32 bits, and vectors of them.
template <class T>
using Exchanged = If<sizeof(Scalar<T>) <= 4, Number<T>>;

template <class S>
ulong bits_of(S value) {
  ulong bits = 0;
  *(thread S*)&bits = value;
  return bits;
}

template <class S>
S from_bits(ulong bits) {
  return *(thread S*)&bits;
}

// A lane whose source does not exist keeps its own value.
template <class T>
T shuffle(T data, uint source) {
  uint lane = source < 32 ? source : emu_lane();
  EMU_EACH(T, from_bits<Scalar<T>>(emu_shuffle(bits_of(EMU_AT(data)), lane)));
}

template <class S, class Combine>
S reduce(S own, Combine combine) {
  ulong all[32];
  uint count = emu_gather(bits_of(own), ulong(all));
  S result = from_bits<S>(all[0]);
  for (uint lane = 1; lane < count; ++lane) result = combine(result, from_bits<S>(all[lane]));
  return result;
}

// The total of the active lanes before this one, and with `inclusive` of this one too.
template <class S, class Combine>
S scan(S own, bool inclusive, S identity, Combine combine) {
  ulong all[32];
  emu_gather(ulong(emu_lane()) << 32 | bits_of(own), ulong(all));
  S result = identity;
  for (uint i = 0; all[i] >> 32 < emu_lane(); ++i) result = combine(result, from_bits<S>(all[i]));
  return inclusive ? combine(result, own) : result;
}

template <class T>
struct MatrixType;
#define EMU_MATRIX_TYPE(T)                           \
  template <>                                        \
  struct MatrixType<T> {                             \
    static constexpr emu_matrix_type code = emu_##T; \
  };
EMU_MATRIX_TYPE(half)
EMU_MATRIX_TYPE(float)
#if __METAL_VERSION__ >= 310
EMU_MATRIX_TYPE(bfloat)
#endif

}  // namespace emu_detail

namespace metal {

enum class mem_flags { mem_none = 0, mem_device = 1, mem_threadgroup = 2 };
inline mem_flags operator|(mem_flags a, mem_flags b) { return mem_flags(int(a) | int(b)); }

inline void threadgroup_barrier(mem_flags flags) {
  emu_barrier(true, int(flags) & int(mem_flags::mem_threadgroup));
}
inline void simdgroup_barrier(mem_flags flags) {
  emu_barrier(false, int(flags) & int(mem_flags::mem_threadgroup));
}

#define EMU_SHUFFLE(name, source)                       \
  template <class T>                                    \
  emu_detail::Exchanged<T> name(T data, ushort which) { \
    return emu_detail::shuffle(data, source);           \
  }
// TVM's reductions pass lane numbers past 31, and count on their wrapping around.
EMU_SHUFFLE(simd_shuffle, which % 32)
EMU_SHUFFLE(simd_broadcast, which % 32)
EMU_SHUFFLE(simd_shuffle_down, emu_lane() + which)
EMU_SHUFFLE(simd_shuffle_up, emu_lane() - which)
EMU_SHUFFLE(simd_shuffle_xor, emu_lane() ^ which)

#define EMU_REDUCTION(name, expression)                                                 \
  template <class T, class S = emu_detail::Scalar<T>>                                   \
  emu_detail::Exchanged<T> name(T data) {                                               \
    EMU_EACH(T, emu_detail::reduce(EMU_AT(data), [](S x, S y) { return expression; })); \
  }
EMU_REDUCTION(simd_sum, x + y)
EMU_REDUCTION(simd_product, x* y)
EMU_REDUCTION(simd_max, max(x, y))
EMU_REDUCTION(simd_min, min(x, y))

#define EMU_SCAN(name, inclusive, identity, op)                                        \
  template <class T, class S = emu_detail::Scalar<T>>                                  \
  emu_detail::Exchanged<T> name(T data) {                                              \
    auto combine = [](S x, S y) { return x op y; };                                    \
    EMU_EACH(T, emu_detail::scan(EMU_AT(data), inclusive, S(identity), combine));      \
  }
EMU_SCAN(simd_prefix_inclusive_sum, true, 0, +)
EMU_SCAN(simd_prefix_exclusive_sum, false, 0, +)
EMU_SCAN(simd_prefix_inclusive_product, true, 1, *)
EMU_SCAN(simd_prefix_exclusive_product, false, 1, *)

template <class T, int Cols, int Rows>
class simdgroup_matrix {
  static_assert(Cols == 8 && Rows == 8 && sizeof(emu_detail::MatrixType<T>), "matrices are 8 x 8");
  emu_matrix own;

 public:
  simdgroup_matrix() = default;
  explicit simdgroup_matrix(T diagonal) {
    emu_matrix_fill(ulong(this), emu_detail::bits_of(diagonal), true);
  }
};
typedef simdgroup_matrix<half, 8, 8> simdgroup_half8x8;
typedef simdgroup_matrix<float, 8, 8> simdgroup_float8x8;
#if __METAL_VERSION__ >= 310
typedef simdgroup_matrix<bfloat, 8, 8> simdgroup_bfloat8x8;
#endif

template <class T, int Cols, int Rows>
simdgroup_matrix<T, Cols, Rows> make_filled_simdgroup_matrix(T value) {
  simdgroup_matrix<T, Cols, Rows> filled;
  emu_matrix_fill(ulong(&filled), emu_detail::bits_of(value), false);
  return filled;
}

#define EMU_MATRIX_MOVE(name, is_store, reference, Pointer)                              \
  template <class T, int Cols, int Rows>                                                 \
  void name(thread simdgroup_matrix<T, Cols, Rows> reference matrix, Pointer memory,     \
            ulong elements_per_row = Cols, ulong2 matrix_origin = 0,                     \
            bool transpose_matrix = false) {                                             \
    ulong corner = ulong(memory + matrix_origin.y * elements_per_row + matrix_origin.x); \
    emu_matrix_move(is_store, emu_detail::MatrixType<T>::code, ulong(&matrix), corner,   \
                    elements_per_row, transpose_matrix);                                 \
  }
EMU_MATRIX_MOVE(simdgroup_load, false, &, const threadgroup T*)
EMU_MATRIX_MOVE(simdgroup_load, false, &, const device T*)
EMU_MATRIX_MOVE(simdgroup_store, true, , threadgroup T*)
EMU_MATRIX_MOVE(simdgroup_store, true, , device T*)

// The specification gives all four matrices one type. Float sums of narrower operands are the one
// addition to it: llama.cpp's Metal kernels are built on them.
template <class Sum, class T, int Cols, int Rows, int K>
void simdgroup_multiply_accumulate(thread simdgroup_matrix<Sum, Cols, Rows>& d,
                                   thread simdgroup_matrix<T, K, Rows>& a,
                                   thread simdgroup_matrix<T, Cols, K>& b,
                                   thread simdgroup_matrix<Sum, Cols, Rows>& c) {
  static_assert(__is_same(Sum, T) || __is_same(Sum, float), "sums are float or like the operands");
  emu_matrix_multiply(emu_detail::MatrixType<T>::code, emu_detail::MatrixType<Sum>::code, ulong(&d),
                      ulong(&a), ulong(&b), ulong(&c));
}

template <class T, int Cols, int Rows, int K>
void simdgroup_multiply(thread simdgroup_matrix<T, Cols, Rows>& d,
                        thread simdgroup_matrix<T, K, Rows>& a,
                        thread simdgroup_matrix<T, Cols, K>& b) {
  constexpr emu_matrix_type type = emu_detail::MatrixType<T>::code;
  emu_matrix_multiply(type, type, ulong(&d), ulong(&a), ulong(&b), 0);
}

}  // namespace metal
