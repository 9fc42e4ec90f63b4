// The math functions that TVM's CUDA source calls. The approximate ones are accurate here.
#pragma once
#include "cuda_types.h"
#include "ptx.h"

#define INFINITY __builtin_inff()
#define CUDART_INF_F __builtin_inff()
#define CUDART_INF __builtin_inf()
#define CUDART_NAN_F __builtin_nanf("")
#define CUDART_NAN __builtin_nan("")

// Declared by hand: <cmath> takes longer to compile than most kernels.
#define EMU_UNARY(name) extern "C" double name(double); extern "C" float name##f(float);
#define EMU_BINARY(name) \
  extern "C" double name(double, double); extern "C" float name##f(float, float);
#define EMU_HALF(name, function) \
  template <emu::Type kType>     \
  emu::Half<kType> name(emu::Half<kType> x) { return function(x.value()); }
#define EMU_WITH_HALF(name) EMU_UNARY(name) EMU_HALF(h##name, name)

EMU_WITH_HALF(floor) EMU_WITH_HALF(ceil) EMU_WITH_HALF(trunc) EMU_WITH_HALF(rint)
EMU_WITH_HALF(exp) EMU_WITH_HALF(exp2) EMU_WITH_HALF(log) EMU_WITH_HALF(log2) EMU_WITH_HALF(log10)
EMU_WITH_HALF(sin) EMU_WITH_HALF(cos) EMU_WITH_HALF(tanh) EMU_WITH_HALF(sqrt)
EMU_UNARY(fabs) EMU_UNARY(round) EMU_UNARY(nearbyint) EMU_UNARY(expm1) EMU_UNARY(log1p)
EMU_UNARY(tan) EMU_UNARY(asin) EMU_UNARY(acos) EMU_UNARY(atan) EMU_UNARY(sinh) EMU_UNARY(cosh)
EMU_UNARY(asinh) EMU_UNARY(acosh) EMU_UNARY(atanh) EMU_UNARY(erf) EMU_UNARY(erfc) EMU_UNARY(cbrt)
EMU_BINARY(pow) EMU_BINARY(fmod) EMU_BINARY(atan2) EMU_BINARY(hypot) EMU_BINARY(copysign)
EMU_BINARY(nextafter) EMU_BINARY(fmax) EMU_BINARY(fmin)
extern "C" double ldexp(double, int), fma(double, double, double);
extern "C" float ldexpf(float, int), fmaf(float, float, float);

inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(x); }
#define exp10(x) pow(10, x)
#define exp10f(x) powf(10, x)
EMU_HALF(hrsqrt, rsqrt) EMU_HALF(hexp10, exp10) EMU_HALF(__habs, fabs)

#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __tanhf tanhf
#define __powf powf
#define __fmaf_rn fmaf
inline float __fdividef(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }

#define EMU_MIN_MAX(T)                            \
  inline T min(T a, T b) { return b < a ? b : a; } \
  inline T max(T a, T b) { return a < b ? b : a; }
EMU_MIN_MAX(int) EMU_MIN_MAX(long) EMU_MIN_MAX(long long)
EMU_MIN_MAX(unsigned) EMU_MIN_MAX(unsigned long) EMU_MIN_MAX(unsigned long long)
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }

#define __popc __builtin_popcount
#define __popcll __builtin_popcountll
#define __ffs __builtin_ffs
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(uint64_t x) { return x ? __builtin_clzll(x) : 64; }
template <class T>
T emu_reversed(T x) {
  T result = 0;
  for (unsigned i = 0; i < 8 * sizeof x; ++i, x >>= 1) result = result << 1 | (x & 1);
  return result;
}
#define __brev emu_reversed<unsigned>
#define __brevll emu_reversed<uint64_t>
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t(a) * b >> 32; }
inline int __mulhi(int a, int b) { return int64_t(a) * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }
inline int64_t __mul64hi(int64_t a, int64_t b) { return __int128_t(a) * b >> 64; }

#define __float_as_uint emu::pun<unsigned, float>
#define __float_as_int emu::pun<int, float>
#define __uint_as_float emu::pun<float, unsigned>
#define __int_as_float emu::pun<float, int>

#define __float2half(x) half(float(x))
#define __float2half_rn __float2half
#define __float2bfloat16(x) nv_bfloat16(float(x))
#define __float2bfloat16_rn __float2bfloat16
#define __half2float(x) float(x)
#define __bfloat162float(x) float(x)
#define __half_as_ushort(x) (x).__x
#define __bfloat16_as_ushort(x) (x).__x
#define __ushort_as_half half::from_bits
#define __ushort_as_bfloat16 nv_bfloat16::from_bits
#define __hgt(a, b) ((a) > (b))
#define __hlt(a, b) ((a) < (b))

template <emu::Type kType>
emu::Half<kType> __hfma(emu::Half<kType> a, emu::Half<kType> b, emu::Half<kType> c) {
  return emu::multiply_add(a.value(), b.value(), c.value());
}

#define EMU_EXTREME(name, is_max)                                                  \
  template <emu::Type kType>                                                       \
  emu::Half<kType> __h##name##_nan(emu::Half<kType> a, emu::Half<kType> b) {       \
    return emu::Half<kType>::from_bits(ptx::extreme(kType, is_max, a.__x, b.__x)); \
  }                                                                                \
  template <class T>                                                               \
  emu::Vector2<T> __h##name##2_nan(emu::Vector2<T> a, emu::Vector2<T> b) {         \
    return {__h##name##_nan(a.x, b.x), __h##name##_nan(a.y, b.y)};                 \
  }
EMU_EXTREME(min, false)
EMU_EXTREME(max, true)
