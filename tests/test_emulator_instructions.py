"""Each emulated instruction against numpy, with layouts restated from the PTX manual."""

import ml_dtypes
import numpy as np
import pytest
from tvm.script import tirx as T

from tvm_numerics.descriptions.dtypes import ELEMENT_TYPES
from tvm_numerics.descriptions.mma import MMA_INSTRUCTIONS
from tvm_numerics.emulator import EmulationError, emulate

TARGET = {"kind": "cuda", "arch": "sm_90"}
BF16 = ml_dtypes.bfloat16
COUNT = 4096
LANE = np.arange(32)[:, None]
GROUP, QUAD = LANE // 4, LANE % 4


def run(func, *arrays):
    emulate(func, TARGET, "default")(*arrays)
    return arrays[-1]


def random_words(seed):
    return np.random.default_rng(seed).integers(0, 1 << 32, COUNT, dtype=np.uint32)


def apply(emit, operands, result_dtype="uint32"):
    """Run emit(result, *operands) on each element of the arrays."""
    table = np.stack(operands, axis=1)
    count, arity = table.shape
    dtype = str(table.dtype)

    def emit_on(result, row, i):
        return emit(result, *(row[i, j] for j in range(arity)))

    @T.prim_func(s_tir=True)
    def func(X: T.Buffer((count, arity), dtype), Y: T.Buffer((count,), result_dtype)):
        for block in T.thread_binding(count // 32, "blockIdx.x"):
            for lane in T.thread_binding(32, "threadIdx.x"):
                T.evaluate(emit_on(Y[block * 32 + lane], X, block * 32 + lane))

    return run(func, table, np.zeros(count, result_dtype))


def assert_same_floats(actual, expected):
    """Bit for bit, but for the payloads of NaNs."""
    is_nan = np.isnan(expected)
    np.testing.assert_array_equal(np.isnan(actual), is_nan)
    bits = f"u{expected.itemsize}"
    np.testing.assert_array_equal(actual.view(bits)[~is_nan], expected.view(bits)[~is_nan])


def to_registers(elements, dtype):
    if dtype == "int4":
        elements, dtype = elements[:, ::2] & 15 | (elements[:, 1::2] & 15) << 4, "uint8"
    typed = np.ascontiguousarray(elements).astype(ELEMENT_TYPES[dtype].storage)
    return typed if dtype == "float64" else typed.view(np.uint32)


def run_mma(mma, a, b, c):
    """a @ b + c by one instruction."""
    run_length = max(1, 32 // ELEMENT_TYPES[mma.in_dtype].bits)
    halves = mma.m // 8
    register, within = np.divmod(np.arange(a.size // 32), run_length)
    a_rows = GROUP + 8 * (register % halves)
    a = a[a_rows, (register // halves * 4 + QUAD) * run_length + within]
    register, within = np.divmod(np.arange(b.size // 32), run_length)
    b = b[(register * 4 + QUAD) * run_length + within, GROUP]
    i = np.arange(c.size // 32)
    c_places = GROUP + 8 * (i // 2), 2 * QUAD + i % 2

    a, b = to_registers(a, mma.in_dtype), to_registers(b, mma.in_dtype)
    acc = np.ascontiguousarray(c[c_places]).astype(mma.acc_dtype)
    acc = acc if mma.acc_dtype.startswith(("float32", "float64")) else acc.view(np.uint32)
    a_count, b_count, c_count = a.shape[1], b.shape[1], acc.shape[1]
    in_dtype, acc_dtype = str(a.dtype), str(acc.dtype)

    def emit(lane, *buffers):
        registers = [x[lane, i] for x in buffers for i in range(int(x.shape[1]))]
        return T.ptx[mma.mnemonic](*registers)

    @T.prim_func(s_tir=True)
    def func(
        A: T.Buffer((32, a_count), in_dtype),
        B: T.Buffer((32, b_count), in_dtype),
        C: T.Buffer((32, c_count), acc_dtype),
    ):
        for lane in T.thread_binding(32, "threadIdx.x"):
            T.evaluate(emit(lane, C, A, B, C))

    result = np.zeros(c.shape)
    result[c_places] = run(func, a, b, acc).view(mma.acc_dtype)
    return result


@pytest.mark.parametrize("mma", MMA_INSTRUCTIONS, ids=lambda mma: mma.mnemonic)
def test_mma(mma):
    rng = np.random.default_rng(0)
    low, high = {"uint8": (0, 256), "int8": (-128, 128)}.get(mma.in_dtype, (-8, 8))
    a, b, c = (
        rng.integers(low, high, shape) for shape in ((mma.m, mma.k), (mma.k, mma.n), (mma.m, mma.n))
    )
    np.testing.assert_array_equal(run_mma(mma, a, b, c), a @ b + c)


def test_tf32_ignores_the_low_13_bits():
    mma = next(mma for mma in MMA_INSTRUCTIONS if (mma.in_dtype, mma.k) == ("tf32", 8))
    a = np.full((16, 8), 1 + 2**-10 + (2**-10 - 2**-23))
    np.testing.assert_array_equal(run_mma(mma, a, np.eye(8), 0 * a), 1 + 2**-10)


@pytest.mark.parametrize("transpose", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix(count, transpose):
    def emit(Y, lane, row):
        mnemonic = f"ldmatrix.sync.aligned.m8n8.x{count}{transpose}.shared.b16"
        return T.ptx[mnemonic](*(Y[i, lane] for i in range(count)), row)

    @T.prim_func(s_tir=True)
    def func(X: T.Buffer((32, 8), "uint16"), Y: T.Buffer((count, 32), "uint32")):
        for lane in T.thread_binding(32, "threadIdx.x"):
            S = T.alloc_buffer((256,), "uint16", scope="shared")
            for i in T.vectorized(8):
                S[(31 - lane) * 8 + i] = X[lane, i]
            T.tvm_storage_sync("shared")
            T.evaluate(emit(Y, lane, T.address_of(S[(31 - lane) * 8])))

    x = np.arange(256, dtype=np.uint16).reshape(32, 8)
    matrices = x.reshape(4, 8, 8)[:count]
    loaded = run(func, x, np.zeros((count, 32), np.uint32)).view(np.uint16).reshape(count, 8, 8)
    np.testing.assert_array_equal(loaded, matrices.swapaxes(1, 2) if transpose else matrices)


@pytest.mark.parametrize(
    ("opcode", "size"),
    [("ca.shared.global", 4), ("ca.shared.global", 8), ("cg.shared.global.L2::128B", 16)],
)
def test_cp_async_pads_with_zeros_and_obeys_its_predicate(opcode, size):
    valid = 2 * size + 3

    @T.prim_func(s_tir=True)
    def func(X: T.Buffer((3 * size,), "uint8"), Y: T.Buffer((5 * size,), "uint8")):
        for t in T.thread_binding(5, "threadIdx.x"):
            S = T.alloc_buffer((5 * size,), "uint8", scope="shared")
            T.ptx["cp.async." + opcode](
                T.address_of(S[t * size]),
                T.address_of(X[t * size]),
                size,
                T.Cast("uint32", T.max(T.min(valid - t * size, size), 0)),
                pred=t < 4,
            )
            T.ptx.cp.async_.wait_all()
            for i in range(size):
                Y[t * size + i] = S[t * size + i]

    x = np.arange(1, 3 * size + 1, dtype=np.uint8)
    expected = [*x[:valid], *[0] * (4 * size - valid), *[0xFF] * size]
    np.testing.assert_array_equal(run(func, x, np.ones(5 * size, np.uint8)), expected)


def test_cp_async_can_ignore_its_source():
    source = """
__device__ void copy_or_clear(void* to, void* from, int clear) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1+4], 4, p;"
               "cp.async.wait_all; bar.sync 0; }"
               :: "r"(__cvta_generic_to_shared(to)), "l"(from), "r"(clear) : "memory");
}
"""

    @T.prim_func(s_tir=True)
    def func(X: T.Buffer((2,), "int32"), Y: T.Buffer((2,), "int32")):
        for t in T.thread_binding(2, "threadIdx.x"):
            S = T.alloc_buffer((2,), "int32", scope="shared")
            T.cuda.func_call(
                "copy_or_clear", T.address_of(S[t]), T.address_of(X[t]), t, source_code=source
            )
            Y[t] = S[1 - t]

    x = np.array([5, 6], np.int32)
    np.testing.assert_array_equal(run(func, x, np.ones_like(x)), [0, 6])


def test_prmt():
    low, high, selectors = map(random_words, range(3))
    table = np.stack([low, high], axis=1).view(np.int8)
    nibbles = selectors[:, None] >> np.arange(0, 16, 4) & 15
    picked = np.take_along_axis(table, nibbles % 8, axis=1)
    expected = np.where(nibbles >= 8, picked >> 7, picked).view(np.uint32).ravel()
    np.testing.assert_array_equal(apply(T.ptx.prmt.b32, [low, high, selectors]), expected)


def test_lop3():
    a, b, c = map(random_words, range(3))
    actual = apply(lambda *xs: T.ptx.lop3.b32(*xs, (0xF0 & ~0xCC | 0xAA) & 0xFF), [a, b, c])
    np.testing.assert_array_equal(actual, a & ~b | c)


@pytest.mark.parametrize(("name", "dtype"), [("f16x2", np.float16), ("bf16x2", BF16)])
@pytest.mark.parametrize(("opcode", "operation"), [("mul", np.multiply), ("sub", np.subtract)])
def test_packed_arithmetic_keeps_subnormals(opcode, operation, name, dtype):
    a, b = random_words(0), random_words(1)
    actual = apply(T.ptx[f"{opcode}.rn.{name}"], [a, b]).view(dtype)
    with np.errstate(all="ignore"):
        assert_same_floats(actual, operation(a.view(dtype), b.view(dtype)))


@pytest.mark.parametrize("ftz", ["", ".ftz"])
def test_fma_rounds_once(ftz):
    cases = [
        (1 + 2**-12, 1 + 2**-12, -1, 2**-11 + 2**-24),  # the product is not rounded
        (1 + 2**-12, 1 + 2**-12, 2**-90, 1 + 2**-11 + 2**-23),  # float64 would make this a tie
        (2**-140, 2**100, 0, 0 if ftz else 2**-40),
        (2**-100, -(2**-40), 0, -0.0 if ftz else -(2**-140)),
    ]
    *operands, expected = np.tile(np.array(cases, np.float32).T, 8)
    actual = apply(T.ptx[f"fma.rn{ftz}.f32"], operands, "float32")
    assert_same_floats(actual, expected)


@pytest.mark.parametrize(("name", "dtype"), [("f16x2", np.float16), ("bf16x2", BF16)])
def test_cvt_packs_its_first_operand_high(name, dtype):
    high = random_words(0).view(np.float32)
    low = (random_words(1) & 0xFFFF9000).view(np.float32)  # many ties
    actual = apply(T.ptx[f"cvt.rn.{name}.f32"], [high, low]).view(dtype)
    with np.errstate(all="ignore"):
        assert_same_floats(actual, np.stack([low, high], axis=1).ravel().astype(dtype))


def test_cvt_to_float8_saturates():
    high, low = np.random.default_rng(0).normal(0, 300, (2, COUNT)).astype(np.float32)
    actual = apply(T.ptx.cvt.rn.satfinite.e4m3x2.f32, [high, low], "uint16")
    expected = np.stack([low, high], axis=1).ravel().clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(actual.view(np.uint8), expected.view(np.uint8))


def test_dp4a():
    a, b, c = map(random_words, range(3))
    products = a.view(np.uint8).astype(np.int32) * b.view(np.int8)
    expected = products.reshape(-1, 4).sum(axis=1, dtype=np.int32) + c.view(np.int32)
    actual = apply(
        lambda d, a, *rest: T.ptx.dp4a.u32.s32(d, a.astype("uint32"), *rest),
        [x.view(np.int32) for x in (a, b, c)],
        "int32",
    )
    np.testing.assert_array_equal(actual, expected)


def test_cvt_to_tf32_rounds_ties_away():
    words = random_words(0) & 0xBFFFF800
    actual = apply(T.ptx.cvt.rna.tf32.f32, [words.view(np.float32)])
    np.testing.assert_array_equal(actual, (words + 0x1000) & 0xFFFFE000)


@pytest.mark.parametrize(
    ("opcode", "expected"),
    [
        ("xor.b32", lambda a, b: a ^ b),
        ("sub.u32", lambda a, b: a - b),
        ("mul.lo.u32", lambda a, b: a * b),
        ("mul.hi.u32", lambda a, b: a.astype(np.uint64) * b >> np.uint64(32)),
    ],
)
def test_integer_arithmetic(opcode, expected):
    a, b = random_words(0), random_words(1)
    np.testing.assert_array_equal(apply(T.ptx[opcode], [a, b]), expected(a, b))


def test_mad_adds_to_the_upper_half_and_wraps():
    a, b, c = map(random_words, range(3))
    upper = (a.astype(np.uint64) * b >> np.uint64(32)).astype(np.uint32)
    np.testing.assert_array_equal(apply(T.ptx["mad.hi.u32"], [a, b, c]), upper + c)


@pytest.mark.parametrize(
    ("shuffle", "source"),
    [
        (T.tvm_warp_shuffle, lambda lane: lane // 8 * 8 + 3),
        (T.tvm_warp_shuffle_up, lambda lane: np.where(lane % 8 >= 3, lane - 3, lane)),
        (T.tvm_warp_shuffle_down, lambda lane: np.where(lane % 8 < 5, lane + 3, lane)),
        (T.tvm_warp_shuffle_xor, lambda lane: lane ^ 3),
    ],
    ids=["index", "up", "down", "xor"],
)
def test_shuffle_among_the_active_lanes(shuffle, source):
    @T.prim_func(s_tir=True)
    def func(X: T.Buffer((48,), "float16"), Y: T.Buffer((48,), "float16")):
        for t in T.thread_binding(64, "threadIdx.x"):
            if t < 48:
                Y[t] = shuffle(T.tvm_warp_activemask(), X[t], 3, 8, 32)

    x = np.arange(48, dtype=np.float16)
    np.testing.assert_array_equal(run(func, x, np.zeros_like(x)), source(np.arange(48)))


def test_hand_written_asm():
    source = r"""
__device__ void swap_halves_if_less(unsigned& result, unsigned a, unsigned b) {
  __asm__ __volatile__(
      "{\n\t.reg .b16 low, high;\n"  // a comment (with: punctuation
      "  .reg .pred p;\n"
      "  setp.lt.s32 p, %1, %2;\n"
      "  mov.b32 {low, high}, %1;\n"
      "  @p mov.b32 %0, {high, low};\n"
      "  @!p add.s32 %0, %1, -2;\n}"
      : "=r"(result)
      : "r"(a), "r"((b)));
}
"""
    a, b = random_words(0), random_words(1)
    actual = apply(
        lambda *xs: T.cuda.func_call("swap_halves_if_less", *xs, source_code=source), [a, b]
    )
    is_less = a.view(np.int32) < b.view(np.int32)
    np.testing.assert_array_equal(actual, np.where(is_less, a << 16 | a >> 16, a - 2))


def test_vector_store_to_another_block():
    @T.prim_func(s_tir=True)
    def func(X: T.Buffer((3, 4), "float32"), Y: T.Buffer((3, 4), "float32")):
        for rank in T.thread_binding(3, "clusterCtaIdx.x"):
            for block in T.thread_binding(3, "blockIdx.x"):
                S = T.alloc_buffer((4,), "float32", scope="shared")
                remote = T.alloc_buffer((1,), "uint32", scope="local")
                T.cuda.cluster_sync()
                T.ptx["mapa.shared::cluster.u32"](
                    remote[0],
                    T.cuda.cvta_generic_to_shared(T.address_of(S[0])),
                    T.Cast("uint32", (rank + 1) % 3),
                )
                T.ptx["st.shared::cluster.v4.f32"](
                    remote[0], X[block, 0], X[block, 1], X[block, 2], X[block, 3]
                )
                T.cuda.cluster_sync()
                for i in range(4):
                    Y[block, i] = S[i]

    x = np.arange(12, dtype=np.float32).reshape(3, 4)
    np.testing.assert_array_equal(run(func, x, np.zeros_like(x)), np.roll(x, 1, axis=0))


def test_an_instruction_that_is_not_emulated_is_named():
    with pytest.raises(EmulationError, match=r"instruction brev\.b32 is not emulated"):
        apply(T.ptx.brev.b32, [random_words(0)])
