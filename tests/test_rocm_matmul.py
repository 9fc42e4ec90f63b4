"""The matmul rules on ROCm: exact in emulation, and sensible as machine code."""

import re

import numpy as np
import pytest
import tvm
from custom_schedules import product
from mx_support import FORMATS, block_size, code_bytes, small_weights, tensor_scale
from rocm_support import CHIPS, HALVES, linked, rocm, scratch_bytes
from support import SM80, mx_values, poisoned, random_decisions, small_integers, with_decisions
from test_cuda_matmul import dense_func, extent
from test_grouped import product as grouped_product
from test_grouped import weights_of
from tvm import te

import tvm_numerics as tn
from tvm_numerics.schedules.selection import rules_for
from tvm_numerics.tuning.space import Space


def sampled(func, target, random, **fixed):
    """The preferred rule, or with `fixed` decisions the one for many rows."""
    rule = rules_for(func, target)[-1 if fixed else 0]
    while not fixed.items() <= (decisions := random_decisions(rule, random)).items():
        pass
    return with_decisions(rule, decisions)


def operands(random, m, n, k, dtype, weight):
    """The inputs of `tn.matmul`, and their product."""
    a = small_integers(random, (m, k), dtype)
    *stored, w = (
        small_weights(random, weight, (n, k))
        if weight
        else [small_integers(random, (n, k), dtype)] * 2
    )
    return [a, *stored, *tensor_scale(weight)], a.astype(float) @ w.astype(float).T


def check(func, target, inputs, due, dtype="float32"):
    c, emulation = poisoned(due.shape, dtype), tn.emulate(func, target)
    emulation(*inputs, c)
    assert "llvm.amdgcn.mfma" in emulation.source
    np.testing.assert_array_equal(c.astype(float), due.astype(dtype).astype(float))


@pytest.mark.parametrize("seed", range(8))
def test_sampled_dense_kernels(seed):
    random, target = np.random.default_rng(seed), rocm(CHIPS[seed % 3])
    m, n, k = extent(random, (30, 200)[seed % 2]), extent(random, 200), extent(random, 500)
    dtype, flips = HALVES[seed // 2 % 2], random.random(3) < 0.4
    inputs, due = operands(random, m, n, k, dtype, None)
    *inputs, due = (
        np.ascontiguousarray(x.T if flip else x)
        for x, flip in zip([*inputs, due], flips, strict=True)
    )
    check(sampled(dense_func(m, n, k, dtype, *flips)[0], target, random), target, inputs, due)


@pytest.mark.parametrize("seed", range(10))
def test_sampled_mx_kernels(seed):
    """Each lane must get the scale of its own block, in both shapes of MFMA."""
    random, target = np.random.default_rng(seed), rocm(CHIPS[seed % 3])
    weight, dtype = (*FORMATS, "nvfp4", "mxfp4", "mxfp4")[seed], HALVES[seed % 2]
    fixed = {"instruction_n": 32} if seed in (3, 7, 8, 9) else {}
    m, n = extent(random, random.choice([30, 150])), extent(random, 200)
    k = block_size(weight) * int(random.choice([3, 6, 17, 32]))
    func = sampled(tn.matmul(m, n, k, dtype, weight, "float32"), target, random, **fixed)
    check(func, target, *operands(random, m, n, k, dtype, weight))


@pytest.mark.parametrize(
    ("chip", "dtype", "weight"),
    [("gfx942", "bfloat16", "mxfp4"), ("gfx950", "float16", "mxfp8_e5m2")],
)
def test_every_code_and_scale_reaches_the_product_exactly(chip, dtype, weight):
    """Row (scale, code) of the weights repeats one code, and A picks a single element of it."""
    count = 16 if weight == "mxfp4" else 256
    scales, codes = np.indices((256, count), np.uint8).reshape(2, -1, 1)
    codes = np.repeat(codes * (255 // (count - 1)), code_bytes(weight, 32), 1)
    w = mx_values(weight, codes, scales)[:, 0]
    a, c = np.eye(1, 32, dtype=dtype), poisoned((1, len(w)), "float32")
    tn.emulate(tn.matmul(1, len(w), 32, dtype, weight, "float32"), rocm(chip))(a, codes, scales, c)
    in_range = abs(w) < 2.0**128
    np.testing.assert_array_equal(c[0, in_range], w[in_range])
    assert np.isnan(c[0, np.isnan(w)]).all()


@pytest.mark.parametrize(("m", "weight"), [(96, None), (150, "mxfp4")])
def test_results_larger_than_the_lds_leave_in_bands(m, weight):
    func, random = tn.matmul(m, 72, 96, "bfloat16", weight), np.random.default_rng(0)
    rule = rules_for(func, rocm())[-1]
    decisions = dict(zip(rule.choices(), (2, 2, 1, 4, 4, 2, 2, 1, 16), strict=True))
    assert rule.planned(decisions).epilogue.shape[1] < 96
    inputs, due = operands(random, m, 72, 96, "bfloat16", weight)
    check(with_decisions(rule, decisions), rocm(), inputs, due, "bfloat16")


def test_dynamic_rows():
    emulation = tn.emulate(tn.matmul("m", 72, 96, "bfloat16", "mxfp4", "float32"), rocm())
    for m in (0, 1, 16, 17, 100):
        inputs, due = operands(np.random.default_rng(m), m, 72, 96, "bfloat16", "mxfp4")
        emulation(*inputs, c := poisoned((m, 72), "float32"))
        np.testing.assert_array_equal(c, due)


@pytest.mark.parametrize(
    ("experts", "m", "weight"), [(3, 9, "mxfp4"), (70, 40, None), (4, 150, "mxfp4"), (5, "m", None)]
)
def test_experts(experts, m, weight):
    """70 experts are more than a wavefront has lanes."""
    random, rows = np.random.default_rng(experts), 37 if m == "m" else m
    func = tn.grouped_matmul(experts, m, 44, 96, weight=weight, out_dtype="float32")
    counts = random.multinomial(rows, random.dirichlet(np.full(experts, 0.3))).astype("int32")
    a = small_integers(random, (rows, 96), "bfloat16")
    arrays, w = weights_of(random, (experts, 44, 96), weight)
    func = func if m == "m" else sampled(func, rocm(), random)
    check(func, rocm(), [a, *arrays, counts], grouped_product(a, w, counts))


def test_experts_link_without_scratch_memory():
    assembly = linked(tn.grouped_matmul(128, 64, 5760, 2880, weight="mxfp4"), rocm())
    assert scratch_bytes(assembly.inspect_source("asm")) == [0]


def test_an_epilogue_and_a_dynamic_k():
    random, k = np.random.default_rng(0), te.var("k")
    a, w, bias = (te.placeholder(shape, "bfloat16") for shape in ((40, k), (56, k), (56,)))
    sums = product(a, w, "float32", trans_b=True)
    zero = tvm.tirx.const(0, "bfloat16")
    c = te.compute(sums.shape, lambda i, j: te.max(sums[i, j].astype("bfloat16") + bias[j], zero))
    emulation = tn.emulate(te.create_prim_func([a, w, bias, c]), rocm())
    assert "llvm.amdgcn.mfma" in emulation.source
    for k in (0, 333):
        inputs, due = operands(random, 40, 56, k, "bfloat16", None)
        bias, c = small_integers(random, 56, "bfloat16"), poisoned((40, 56), "bfloat16")
        emulation(*inputs, bias, c)
        np.testing.assert_array_equal(c, np.maximum(due.astype("bfloat16") + bias, 0))


def test_stochastic_rounding_is_cudas():
    func = tn.matmul(33, 72, 64, rounding=tn.RoundingMode.RS)
    (a, w), _ = operands(np.random.default_rng(0), 33, 72, 64, "bfloat16", None)
    inputs, due = [a * np.array(37, a.dtype), w, 5, 7], poisoned((33, 72), "bfloat16")
    tn.emulate(func, SM80)(*inputs, due)
    check(func, rocm(), inputs, due, "bfloat16")


@pytest.mark.parametrize(
    ("chip", "m", "dtype", "weight", "decode"),
    [
        ("gfx90a", 4096, "float16", None, ""),
        ("gfx942", 4096, "bfloat16", "mxfp4", "v_perm_b32"),
        ("gfx942", 1, "float16", "mxfp4", "v_perm_b32"),
        ("gfx950", 16, "bfloat16", "mxfp8_e4m3", "v_cvt_scalef32_pk_bf16_fp8"),
    ],
)
def test_machine_code(chip, m, dtype, weight, decode):
    assembly = linked(tn.matmul(m, 8192, 16384, dtype, weight), rocm(chip)).inspect_source("asm")
    assert scratch_bytes(assembly) == [0]
    # The main loop has no branch but its own, and one barrier.
    loop = re.search(r"(?s)(\.LBB0_\d+):((?:(?!\.LBB).)*)s_cbranch\w+ \1\n", assembly)[2]
    assert loop.count("s_barrier") == 1
    assert all(x in loop for x in ("v_mfma", decode, "global_load_dwordx4", "ds_read_b128"))
    # Its loads are awaited only in the next lap, by the stores to the LDS.
    assert "vmcnt" not in loop.rpartition("global_load")[2]


def test_the_tuning_space_fits_the_chip():
    func, random = tn.matmul(512, 512, 512), np.random.default_rng(0)
    space = Space(rules_for(func, rocm()))
    rule, widths = space.first, set()
    assert space.problem.startswith("gfx942: ")
    for _ in range(30):
        candidate = space.candidate(rule.name, decisions := random_decisions(rule, random))
        assert np.isfinite(space.features(candidate)).all()
        assert tn.explain(space.schedule(candidate).mod["main"], rocm()).decisions == decisions
        kernel = rule.planned(decisions)
        assert kernel.plan.threads <= 256
        assert kernel.shared_bytes <= 2**16
        widths.add(kernel.plan.tile.instruction.n)
    assert widths == {16, 32}


@pytest.mark.parametrize(
    ("func", "chip", "reason"),
    [
        (tn.matmul(64, 64, 64), "gfx1100", "gfx1100 is not a known chip"),
        (tn.matmul(64, 64, 64, "int8"), "gfx942", "no rule multiplies int8 on gfx942"),
        (tn.matmul(64, 64, 64, "float32"), "gfx942", "no rule multiplies float32 on gfx942"),
        (tn.matmul(64, 64, 64, weight="mxfp4_repacked_v1"), "gfx942", "only CUDA .* repacked"),
    ],
)
def test_what_the_rules_decline(func, chip, reason):
    assert re.search(reason, tn.explain(func, rocm(chip)).reason)


def test_the_general_schedule_takes_repacked_experts():
    random, counts = np.random.default_rng(0), np.int32([2, 3])
    codes, scales, w = small_weights(random, "mxfp4", (2, 12, 64))
    a, c = small_integers(random, (5, 64), "bfloat16"), poisoned((5, 12), "float32")
    packed = tn.mx.repack(tn.mx.MxTensor("mxfp4", codes, scales))
    func = tn.grouped_matmul(2, 5, 12, 64, weight=packed.format, out_dtype="float32")
    tn.emulate(func, rocm())(a, *packed.arrays, counts, c)
    np.testing.assert_array_equal(c, np.einsum("mk,mnk->mn", a.astype(float), w.repeat(counts, 0)))
