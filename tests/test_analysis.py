"""Matmuls are found in other people's functions, and what is no matmul still compiles."""

import math

import numpy as np
import pytest
import tvm
from model_support import compiled
from support import (
    DEVICES,
    SM80,
    SM86,
    adding_in_place,
    mx_values,
    poisoned,
    run,
    small_integers,
    target_of,
)
from tvm import te, tirx, topi
from tvm.script import tirx as T

import tvm_numerics as tn

M, N, K = 20, 40, 96
MATMULS, DECLINED = {}, {}


def case(table, *notes):
    """Lists a function that returns a PrimFunc, and numpy's outputs as a function of its inputs."""
    return lambda make: table.setdefault(make.__name__, (make, *notes))[0]


def half(*shape):
    return te.placeholder(shape, "float16")


def single(*shape):
    return te.placeholder(shape, "float32")


def einsum(formula, left, right):
    """numpy's einsum of two tensors, summed in float32."""
    inputs, _, output = formula.partition("->")
    axes = inputs.split(",")
    sizes = dict(zip("".join(axes), [*left.shape, *right.shape], strict=True))
    summed = {x: te.reduce_axis((0, size), x) for x, size in sizes.items() if x not in output}

    def element(*indices):
        at = summed | dict(zip(output, indices, strict=True))
        a, b = (t(*(at[x] for x in xs)) for t, xs in zip((left, right), axes, strict=True))
        return te.sum(a.astype("float32") * b.astype("float32"), list(summed.values()))

    return te.compute([sizes[x] for x in output], element, "sums")


def layer():
    a, w = half(M, K), half(N, K)
    return a, w, einsum("mk,nk->mn", a, w)


def func_of(*tensors):
    return te.create_prim_func(list(tensors))


def check(func, oracle, device, inputs=None, emulated=SM80):
    random = np.random.default_rng(0)
    shapes = [(tuple(map(int, p.shape)), str(p.dtype)) for p in func.params]
    inputs = inputs or [small_integers(random, *x) for x in shapes[: oracle.__code__.co_argcount]]
    expected = oracle(*(x if x.dtype == np.uint8 else x.astype(float) for x in inputs))
    expected = expected if isinstance(expected, tuple) else (expected,)
    arrays = inputs + [poisoned(*x) for x in shapes[len(inputs) :]]
    run(func, target_of(device, emulated), device, *arrays)
    for found, due in zip(arrays[-len(expected) :], expected, strict=True):
        np.testing.assert_allclose(found.astype(float), due, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "formula",
    [
        "nk,mk->mn",  # the weights first
        "km,kn->nm",
        "bmk,bkn->bmn",
        "bmk,nk->bmn",  # one weight for the whole batch
        "mbk,cnbk->cbmn",
        "mbk,nbk->mn",  # two axes of K
        "mkb,bnk->mn",
        "umk,unk->umn",  # a batch of one
        "k,nk->n",
        "uk,uk->u",
    ],
)
def test_einsums(device, formula):
    sizes = {"m": M, "n": N, "k": 24, "b": 3, "c": 2, "u": 1}
    left, right = (half(*map(sizes.get, xs)) for xs in formula.partition("->")[0].split(","))
    func = func_of(left, right, einsum(formula, left, right))
    assert tn.explain(func, SM80).tensorized
    check(func, lambda a, b: np.einsum(formula, a, b), device)


@case(MATMULS)
def broadcast_batch():
    a, w = half(3, M, K), half(1, N, K)
    return func_of(a, w, topi.nn.batch_matmul(a, w, out_dtype="float32")), lambda a, w: a @ w[0].T


@case(MATMULS)
def bias_gelu_residual():
    (a, w, sums), bias, residual = layer(), single(N), half(M, N)
    x = te.compute((M, N), lambda i, j: sums[i, j] / 16 + bias[j])
    gelu = te.compute((M, N), lambda i, j: x[i, j] * (1 + te.erf(x[i, j] * 0.5**0.5)) / 2)
    out = te.compute((M, N), lambda i, j: gelu[i, j] + residual[i, j].astype("float32"))

    def oracle(a, w, bias, residual):
        x = a @ w.T / 16 + bias
        return x * (1 + np.vectorize(math.erf)(x * 0.5**0.5)) / 2 + residual

    return func_of(a, w, bias, residual, out), oracle


@case(MATMULS)
def several_outputs():
    a, w, sums = layer()
    relu = te.compute((M, N), lambda i, j: te.max(sums[i, j], 0).astype("float16"))
    flipped = te.compute((N, M), lambda j, i: sums[i, j] + i.astype("float32"))

    def oracle(a, w):
        return a @ w.T, np.maximum(a @ w.T, 0), w @ a.T + np.arange(M)

    return func_of(a, w, sums, relu, flipped), oracle


@case(MATMULS)
def computed_operands():
    x, gate, w = half(M, K), half(K), te.placeholder((N, K), "int8")
    a = te.compute((M, K), lambda i, k: te.max(x[i, k], gate[k]))
    b = te.compute((N, K), lambda j, k: w[j, k].astype("float16") * tirx.const(0.5, "float16"))
    func = func_of(x, gate, w, einsum("mk,nk->mn", a, b))
    return func, lambda x, gate, w: np.maximum(x, gate) @ w.T / 2


@case(MATMULS)
def padded_convolution():
    x, w = half(M, 8), half(N, 3, 8)
    zero = tirx.const(0, "float16")
    windows = te.compute(
        (M, 3, 8),
        lambda i, t, c: tirx.if_then_else(tirx.all(i + t > 0, i + t <= M), x[i + t - 1, c], zero),
    )

    def oracle(x, w):
        padded = np.pad(x, ((1, 1), (0, 0)))
        return sum(padded[t : t + M] @ w[:, t].T for t in range(3))

    return func_of(x, w, einsum("mtc,ntc->mn", windows, w)), oracle


@case(MATMULS)
def gram_matrix():
    a = half(M, K)
    return func_of(a, einsum("mk,nk->mn", a, a)), lambda a: a @ a.T


@case(MATMULS)
def sliced_operands():
    x, w = half(M, K + 8), half(2 * N, K)
    a, b = (
        te.compute((M, K), lambda i, k: x[i, k + 3]),
        te.compute((N, K), lambda j, k: w[2 * j, k]),
    )
    return func_of(x, w, einsum("mk,nk->mn", a, b)), lambda x, w: x[:, 3 : K + 3] @ w[::2].T


@case(MATMULS)
def script_with_a_nonzero_init():
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((M, K), "float16"),
        B: T.Buffer((K, N), "float16"),
        bias: T.Buffer((N,), "float32"),
        C: T.Buffer((M, N), "float32"),
    ):
        for k, j, i in T.grid(K, N, M):
            with T.sblock("update"):
                vk, vj, vi = T.axis.remap("RSS", [k, j, i])
                with T.init():
                    C[vi, vj] = bias[vj]
                C[vi, vj] = T.Cast("float32", B[vk, vj] * A[vi, vk]) + C[vi, vj]

    return main, lambda a, b, bias: a @ b + bias


@case(MATMULS)
def script_that_adds_in_place():
    return adding_in_place(M, N, K), lambda a, b, c: a @ b + c


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", MATMULS)
def test_matmuls(device, name):
    func, oracle = MATMULS[name][0]()
    choice = tn.explain(func, SM80)
    assert choice.tensorized, choice
    check(func, oracle, device)


@case(DECLINED, "tn.allow_tf32")
def float32_inputs():
    a, w = single(M, K), single(N, K)
    return func_of(a, w, einsum("mk,nk->mn", a, w)), lambda a, w: a @ w.T


@case(DECLINED, "float8")
def a_type_that_the_chip_lacks():
    return tn.matmul(M, N, K, "float8_e4m3fn", out_dtype="float32"), lambda a, w: a @ w.T


@case(DECLINED, "0 reduction blocks")
def elementwise():
    a = single(M, N)
    return func_of(a, topi.nn.relu(a)), lambda a: np.maximum(a, 0)


@case(DECLINED, "2 reduction blocks")
def two_matmuls():
    (a, w, sums), v = layer(), half(8, N)
    return func_of(a, w, v, einsum("mn,vn->mv", sums, v)), lambda a, w, v: a @ w.T @ v.T


@case(DECLINED, "not a sum of products")
def largest_product():
    a, w, r = half(M, K), half(N, K), te.reduce_axis((0, K))
    out = te.compute((M, N), lambda i, j: te.max(a[i, r] * w[j, r], r))
    return func_of(a, w, out), lambda a, w: (a[:, None] * w).max(-1)


@case(DECLINED, "wraps each product to int8")
def wrapping_products():
    a, w, r = te.placeholder((M, K), "int8"), te.placeholder((N, K), "int8"), te.reduce_axis((0, K))
    big = te.compute((M, K), lambda i, k: a[i, k] * tirx.const(40, "int8"))
    out = te.compute((M, N), lambda i, j: te.sum((big[i, r] * w[j, r]).astype("int32"), r))
    return func_of(a, w, out), lambda a, w: ((40 * a[:, None] * w + 128) % 256 - 128).sum(-1)


@case(DECLINED, "not elementwise")
def gated_halves():
    a, w, sums = layer()
    out = te.compute((M, N // 2), lambda i, j: sums[i, 2 * j] * sums[i, 2 * j + 1])
    return func_of(a, w, out), lambda a, w: (a @ w[::2].T) * (a @ w[1::2].T)


@case(DECLINED, "not elementwise")
def cropped_result():
    a, w, sums = layer()
    return func_of(a, w, te.compute((M, 8), lambda i, j: sums[i, j])), lambda a, w: a @ w[:8].T


@case(DECLINED, "do not simply cover")
def loops_that_were_split():
    sch = tvm.s_tir.Schedule(func_of(*layer()))
    sch.split(sch.get_loops("sums")[0], [None, 8])
    return sch.mod["main"], lambda a, w: a @ w.T


@case(DECLINED, "has no init")
def accumulation_without_an_init():
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((M, K), "float16"),
        B: T.Buffer((K, N), "float16"),
        C: T.Buffer((M, N), "float16"),
    ):
        for i, j, k in T.grid(M, N, K):
            with T.sblock("update"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                C[vi, vj] += A[vi, vk] * B[vk, vj]

    return main, lambda a, b, c: a @ b + c


@case(DECLINED, "something other than one block")
def init_in_a_block_of_its_own():
    sch = tvm.s_tir.Schedule(func_of(*layer()))
    sch.decompose_reduction("sums", sch.get_loops("sums")[2])
    return sch.mod["main"], lambda a, w: a @ w.T


@case(DECLINED, "reads C before")
def old_result_is_saved_first():
    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((M, K), "float16"),
        B: T.Buffer((K, N), "float16"),
        C: T.Buffer((M, N), "float16"),
        old: T.Buffer((M, N), "float16"),
    ):
        for i, j in T.grid(M, N):
            with T.sblock("save"):
                vi, vj = T.axis.remap("SS", [i, j])
                old[vi, vj] = C[vi, vj]
        for i, j, k in T.grid(M, N, K):
            with T.sblock("sums"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    C[vi, vj] = T.float16(0)
                C[vi, vj] += A[vi, vk] * B[vk, vj]

    return main, lambda a, b, c: (a @ b, c)


@case(DECLINED, "both an output and read elsewhere")
def result_overwrites_a_factor():
    @T.prim_func(s_tir=True)
    def main(B: T.Buffer((K, K), "float16"), A: T.Buffer((M, K), "float16")):
        sums = T.sblock_alloc_buffer((M, K), "float16")
        for i, j, k in T.grid(M, K, K):
            with T.sblock("sums"):
                vi, vj, vk = T.axis.remap("SSR", [i, j, k])
                with T.init():
                    sums[vi, vj] = T.float16(0)
                sums[vi, vj] += A[vi, vk] * B[vk, vj]
        for i, j in T.grid(M, K):
            with T.sblock("copy"):
                vi, vj = T.axis.remap("SS", [i, j])
                A[vi, vj] = sums[vi, vj]

    return main, lambda b, a: a @ b


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", DECLINED)
def test_declined_functions(device, name):
    make, reason = DECLINED[name]
    func, oracle = make()
    choice = tn.explain(func, SM86)
    assert (choice.tensorized, choice.source) == (False, "general schedule")
    assert reason in str(choice)
    check(func, oracle, device, emulated=SM86)


def own_decode(code, scale, shortcut=False):
    """A table of magnitudes, and a scale built in the exponent field."""
    magnitude = tirx.const(0, "float32")
    for number, value in enumerate([0.5, 1, 1.5, 2, 3, 4, 6], 1):
        magnitude = tirx.Select(code % 8 == number, tirx.const(value, "float32"), magnitude)
    scale = scale.astype("int32")
    bits = tirx.Select(scale == 255, 0x7FC00000, tirx.max(scale << 23, 1 << 22))
    factor = tirx.reinterpret("float32", scale << 23 if shortcut else bits)
    return tirx.Select(code >= 8, -magnitude, magnitude) * factor


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("spelling", ["exact", "shortcut", "high nibble first"])
def test_a_users_own_decode_of_gpt_oss_experts(device, spelling):
    experts, blocks, swapped = 2, K // 32, spelling == "high nibble first"
    a = te.placeholder((experts, M, K), "bfloat16")
    codes = te.placeholder((experts, N, blocks, 16), "uint8")
    scales = te.placeholder((experts, N, blocks), "uint8")

    def weight(e, n, k):
        code = codes[e, n, k // 32, k % 32 // 2].astype("int32") >> (k + swapped) % 2 * 4 & 15
        return own_decode(code, scales[e, n, k // 32], spelling == "shortcut").astype("bfloat16")

    w = te.compute((experts, N, K), weight)
    func = func_of(a, codes, scales, einsum("emk,enk->emn", a, w))
    # Only the exact decode may be replaced by ours; any other is computed as it is written.
    assert ("mxfp4" in tn.explain(func, SM80).rule.problem) == (spelling == "exact")

    def oracle(a, codes, scales):
        codes = (codes >> 4 | codes << 4 if swapped else codes).reshape(experts, N, -1)
        return a @ mx_values("mxfp4", codes, scales).transpose(0, 2, 1)

    random = np.random.default_rng(0)
    inputs = [
        small_integers(random, (experts, M, K), "bfloat16"),
        random.integers(0, 256, (experts, N, blocks, 16), np.uint8),
        random.integers(125, 130, (experts, N, blocks), np.uint8),
    ]
    check(func, oracle, device, inputs)


@pytest.mark.parametrize(
    ("device", "index_type"),  # each takes half a minute to compile, so the emulator gets one
    [
        ("emulator", "int32"),
        *(pytest.param("gpu", x, marks=pytest.mark.gpu) for x in ("int32", "int64")),
    ],
)
def test_symbolic_extents(device, index_type):
    b, m, n, k = (te.var(name, index_type) for name in "bmnk")
    left, right = half(b, m, k), half(b, k, n)
    func, random = (
        func_of(left, right, einsum("bmk,bkn->bmn", left, right)),
        np.random.default_rng(0),
    )
    assert tn.explain(func, SM80).tensorized
    kernel = compiled(func, target_of(device, SM80), device)
    for b, m, n, k in [(1, 1, 1, 1), (2, 70, 33, 131)]:
        x, y = (small_integers(random, shape, "float16") for shape in ((b, m, k), (b, k, n)))
        out = poisoned((b, m, n), "float32")
        kernel(x, y, out)
        np.testing.assert_array_equal(out, x.astype(float) @ y.astype(float))
