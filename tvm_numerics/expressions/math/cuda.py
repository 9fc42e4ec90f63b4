"""CUDA, which TVM compiles with --use_fast_math. That flag does not reach inline PTX."""

from collections.abc import Sequence

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...descriptions.cuda_chips import WARP_LANES
from ..script import Expr, dtype_of, u32
from .machine import Ladder, WarpMachine, element_type, lane_count, lane_of, vector_of

# The C type and the asm constraint of a register.
_REGISTERS = {"float32": ("float", "f"), "int32": ("int", "r")}
_EXTREME = """
__forceinline__ __device__ float tn_{name}(float a, float b) {{
  float r;
#if __CUDA_ARCH__ >= 800
  asm("{name}.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
  return r;
#else
  asm("{name}.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
  return a != a || b != b ? a + b : r;
#endif
}}
"""
_THREAD = """
__forceinline__ __device__ int tn_thread() {
  return threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
}
"""
_THREADS = """
__forceinline__ __device__ int tn_threads() { return blockDim.x * blockDim.y * blockDim.z; }
"""
# Lowering does not know the chip, so the preprocessor decides.
_HAS_REDUX = """
__forceinline__ __device__ bool tn_has_redux() {
#if __CUDA_ARCH__ >= 800
  return true;
#else
  return false;
#endif
}
"""
_REDUX = """
template <class T>
__forceinline__ __device__ T tn_reduce_{name}(unsigned mask, T value) {{
#if __CUDA_ARCH__ >= 800
  value = __reduce_{name}_sync(mask, value);
#endif
  return value;
}}
"""


def _mask(lanes: Expr) -> Expr:
    return u32(2**32 - 1) >> (WARP_LANES - lanes).astype("uint32")


class Cuda(WarpMachine):
    """Keeps subnormals by PTX without .ftz, which costs nothing."""

    def _fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return tirx.call_pure_extern("float32", "fmaf", a, b, c)

    def with_sign(self, positive: Expr, signed: Expr) -> Expr:
        return self.external("copysignf", positive, signed)

    def add(self, a: Expr, b: Expr) -> Expr:
        return self._ptx("add.rn.f32", a, b)

    def multiply(self, a: Expr, b: Expr) -> Expr:
        return self._ptx("mul.rn.f32", a, self.constant(b))

    def divide(self, a: Expr, b: Expr) -> Expr:
        return self._ptx("div.rn.f32", a, b)

    def reciprocal(self, x: Expr) -> Expr:
        return self._ptx("rcp.approx.f32", x)

    def reciprocal_of_normal(self, x: Expr) -> Expr:
        return self._ptx("rcp.approx.ftz.f32", x)

    def sqrt(self, x: Expr) -> Expr:
        return self._ptx("sqrt.approx.ftz.f32", x)

    def rsqrt(self, x: Expr) -> Expr:
        return self._ptx("rsqrt.approx.ftz.f32", x)

    def exp2(self, x: Expr) -> Expr:
        return self._ptx("ex2.approx.ftz.f32", x)

    def remainder(self, a: Expr, b: Expr) -> Expr:
        return self.external("fmodf", a, b)

    def extreme(self, name: str, a: Expr, b: Expr) -> Expr:
        return self._helper("float32", f"tn_{name}", _EXTREME.format(name=name), a, b)

    def packed_extreme(self, name: str, a: Expr, b: Expr) -> Expr:
        element, lanes = element_type(a), lane_count(a)
        if lanes == 1:
            return self.external(f"__h{name}_nan", a, b)
        source = (
            f"__forceinline__ __device__ unsigned tn_{name}_{element}(unsigned a, unsigned b) {{\n"
            f"  using Pair = {'half2' if element == 'float16' else 'nv_bfloat162'};\n"
            f"  Pair r = __h{name}2_nan(*(Pair*)&a, *(Pair*)&b);\n"
            "  return *(unsigned*)&r;\n}\n"
        )
        words = "uint32" if lanes == 2 else f"uint32x{lanes // 2}"
        a, b = (self.let(tirx.reinterpret(words, x)) for x in (a, b))
        pairs = [
            self._helper("uint32", f"tn_{name}_{element}", source, lane_of(a, i), lane_of(b, i))
            for i in range(lanes // 2)
        ]
        return tirx.reinterpret(f"{element}x{lanes}", vector_of(pairs))

    def joined(self, elements: Sequence[Expr]) -> Expr:
        """CUDA's vectors have at most four members, and TVM keeps longer ones as pairs."""
        if len(elements) <= 4:
            return vector_of(elements)
        pairs = [vector_of(elements[i : i + 2]) for i in range(0, len(elements), 2)]
        words = vector_of([tirx.reinterpret("uint64", pair) for pair in pairs])
        return tirx.reinterpret(f"{dtype_of(elements[0])}x{len(elements)}", words)

    def high_product(self, a: Expr, b: Expr) -> Expr:
        sign, size = "u" * dtype_of(a).startswith("u"), "64" * (a.ty.dtype.bits == 64)
        return self.external(f"__{sign}mul{size}hi", a, b)

    def zeros(self, x: Expr, leading: bool) -> Expr:
        suffix = "ll" * (x.ty.dtype.bits == 64)
        turned = x if leading else self.external(f"__brev{suffix}", x)
        return self.external(f"__clz{suffix}", turned, dtype="int32")

    def dp4a(self, a: Expr, b: Expr, total: Expr) -> Expr:
        types = ("u32" if dtype_of(x) == "uint32" else "s32" for x in (a, b))
        words = (x.astype("int32") for x in (a, b, total))
        return self._ptx("dp4a.{}.{}".format(*types), *words).astype(dtype_of(total))

    def across_warp(
        self, kind: str, operation: str, value: Expr, lanes: Expr, ladder: Ladder
    ) -> Expr:
        dtype = dtype_of(value)
        if kind != "reduce" or operation == "product" or dtype not in ("int32", "uint32"):
            return ladder(self)
        name = "add" if operation == "sum" else operation
        modern, older = Cuda(), Cuda()
        source = _REDUX.format(name=name)
        redux = modern._helper(dtype, f"tn_reduce_{name}", source, _mask(lanes), value)
        has_redux = self._helper("bool", "tn_has_redux", _HAS_REDUX)
        choices = modern.finished(redux), older.finished(ladder(older))
        return self.let(tirx.if_then_else(has_redux, *choices))

    def lane(self) -> Expr:
        return self.let(self._helper("int32", "tn_thread", _THREAD) & WARP_LANES - 1)

    def present_lanes(self) -> Expr:
        """From the launch: __activemask() may miss lanes that an earlier branch has delayed."""
        first = self._helper("int32", "tn_thread", _THREAD) & -WARP_LANES
        return self.let(tirx.min(self._helper("int32", "tn_threads", _THREADS) - first, WARP_LANES))

    def shuffle(self, word: Expr, lanes: Expr, source: Expr, upward: bool = False) -> Expr:
        move = T.tvm_warp_shuffle_up if upward else T.tvm_warp_shuffle
        return self.let(move(_mask(lanes), word, source, WARP_LANES, WARP_LANES))

    def _ptx(self, mnemonic: str, *operands: Expr) -> Expr:
        """One instruction whose registers all have one type. T.ptx has only statements."""
        dtype, name = dtype_of(operands[0]), "tn_" + mnemonic.replace(".", "_")
        c_type, constraint = _REGISTERS[dtype]
        names = "abc"[: len(operands)]
        places = ", ".join(f"%{number}" for number in range(len(operands) + 1))
        inputs = ", ".join(f'"{constraint}"({x})' for x in names)
        parameters = ", ".join(f"{c_type} {x}" for x in names)
        source = (
            f"__forceinline__ __device__ {c_type} {name}({parameters}) {{\n  {c_type} r;\n"
            f'  asm("{mnemonic} {places};" : "={constraint}"(r) : {inputs});\n  return r;\n}}\n'
        )
        return self._helper(dtype, name, source, *operands)

    def _helper(self, dtype: str, name: str, source: str, *arguments: Expr) -> Expr:
        return self.let(T.cuda.func_call(name, *arguments, source_code=source, return_type=dtype))
