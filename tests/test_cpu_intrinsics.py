"""The llvm intrinsics, applied by sch.tensorize as a user would."""

import platform

import numpy as np
import pytest
import tvm
from mx_support import (
    FLOATS,
    FORMATS,
    NATIVE,
    assert_same_bits,
    block_size,
    every_pair,
    rounded,
    run_on_cpu,
)
from support import mx_values, small_integers
from tvm import te

import tvm_numerics as tn

# So that a machine with AVX-512 also runs the byte shuffles.
WITHOUT_AVX512 = NATIVE | {"mattr": ["-avx512f"]} if platform.machine() == "x86_64" else NATIVE


def tensorized_upcast(target, format, dtype):
    codes, scales = (te.placeholder(array.shape, "uint8") for array in every_pair(format))
    values = tn.mx.dequantize_tensor(codes, scales, format, dtype, name="values")
    sch = tvm.s_tir.Schedule(te.create_prim_func([codes, scales, values]))
    _, block = sch.split(sch.get_loops("values")[-1], [None, block_size(format)])
    sch.tensorize(block, tn.get_intrin_group(target, dtype, "float32", weight=format)["upcast"])
    return sch.mod["main"].with_attr("tirx.is_scheduled", True)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("target", "dtype"),
    [*((NATIVE, dtype) for dtype in FLOATS), ("llvm", "float32"), (WITHOUT_AVX512, "float32")],
    ids=str,
)
def test_upcast_of_every_pair(format, target, dtype):
    codes, scales = every_pair(format)
    expected = rounded(mx_values(format, codes, scales), dtype)
    found = np.ones_like(expected)
    run_on_cpu(tensorized_upcast(target, format, dtype), target, codes, scales, found)
    assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("triple", "cpu", "instructions"),
    [
        ("x86_64-linux-gnu", "core2", ["pshufb"]),
        ("x86_64-linux-gnu", "haswell", ["vpshufb", "ymm", "vfmadd"]),
        ("x86_64-linux-gnu", "skylake-avx512", ["vpermd", "vpsravd", "zmm", "vfmadd"]),
        ("aarch64-linux-gnu", "neoverse-n1", ["tbl", "fmla"]),
        ("arm64-apple-darwin", "apple-m1", ["tbl", "fmla"]),
    ],
)
def test_each_vector_unit_gets_its_shuffle(triple, cpu, instructions):
    target = {"kind": "llvm", "mtriple": triple, "mcpu": cpu}
    compiled = tvm.compile(tn.matmul(1, 64, 256, weight="mxfp4"), target, tir_pipeline="numerics")
    assembly = compiled.mod.inspect_source("asm")
    assert [name for name in instructions if name not in assembly] == []


@pytest.mark.parametrize(
    ("dtype", "acc_dtype", "transposed"), [("float32", "float32", False), ("int8", "int32", True)]
)
def test_a_schedule_made_from_the_group(dtype, acc_dtype, transposed):
    group = tn.get_intrin_group(NATIVE, dtype, acc_dtype, trans_b=transposed)
    m, n, k = (2 * size for size in group.shape)
    random, r = np.random.default_rng(0), te.reduce_axis((0, k))
    a, b = small_integers(random, (m, k), dtype), small_integers(random, (k, n), dtype)
    stored = b.T.copy() if transposed else b
    left, right = te.placeholder(a.shape, dtype), te.placeholder(stored.shape, dtype)
    x = te.compute((m, k), lambda i, j: left[i, j], "a")
    y = te.compute((k, n), lambda i, j: right[j, i] if transposed else right[i, j], "b")
    c = te.compute(
        (m, n), lambda i, j: te.sum(x[i, r].astype(acc_dtype) * y[r, j].astype(acc_dtype), r), "c"
    )
    sch = tvm.s_tir.Schedule(te.create_prim_func([left, right, c]))
    loops = zip(sch.get_loops("c"), group.shape, strict=True)
    outer, inner = zip(*(sch.split(loop, [None, size]) for loop, size in loops), strict=True)
    sch.reorder(*outer, *inner)
    blocks = {role: sch.get_sblock(name) for role, name in (("load_a", "a"), ("load_b", "b"))}
    for block in blocks.values():
        sch.compute_at(block, outer[2])
    blocks["store"] = sch.cache_write("c", 0, group.scopes["fragment"])
    sch.reverse_compute_at(blocks["store"], outer[1])
    blocks["init"] = sch.decompose_reduction("c", outer[2])
    for role, block in blocks.items():
        sch.tensorize(sch.get_loops(block)[-2], group[role])
    sch.tensorize(inner[0], group["compute"])
    found = np.zeros((m, n), acc_dtype)
    run_on_cpu(sch.mod["main"].with_attr("tirx.is_scheduled", True), NATIVE, a, stored, found)
    np.testing.assert_array_equal(found, a.astype(int) @ b.astype(int))
