"""MFMA's layouts and intrinsics, and the MX upcasts, in emulation and as machine code."""

import re
from itertools import product

import numpy as np
import pytest
import tvm
from custom_schedules import tensorize_decode
from mx_support import FORMATS, assert_same_bits, every_pair, rounded, small_weights
from rocm_support import (
    CHIPS,
    HALVES,
    SHAPES,
    linked,
    rocm,
    scheduled_matmul,
    scratch_bytes,
)
from support import mx_values, poisoned, small_integers
from tvm import te

import tvm_numerics as tn
from tvm_numerics.cli import main

# (lane, register, half of the register) of an element, by the formulas that AMD's Matrix
# Instruction Calculator prints for CDNA 2 and 3. C has one element in a register.
PUBLISHED = {
    ("16x16x16", "A"): lambda i, k: (16 * (k // 4) + i, k // 2 % 2, k % 2),
    ("16x16x16", "B"): lambda k, j: (16 * (k // 4) + j, k // 2 % 2, k % 2),
    ("16x16x16", "C"): lambda i, j: (16 * (i // 4) + j, i % 4, 0),
    ("32x32x8", "A"): lambda i, k: (32 * (k // 4) + i, k // 2 % 2, k % 2),
    ("32x32x8", "B"): lambda k, j: (32 * (k // 4) + j, k // 2 % 2, k % 2),
    ("32x32x8", "C"): lambda i, j: (32 * (i // 4) % 64 + j, 4 * (i // 8) + i % 4, 0),
}


@pytest.mark.parametrize(("shape", "operand"), PUBLISHED)
@pytest.mark.parametrize("dtype", HALVES)
def test_layouts_are_amds(shape, operand, dtype):
    layout, (m, n, k) = tn.fragment(shape, dtype, operand), map(int, shape.split("x"))
    assert layout.shape == {"A": (m, k), "B": (k, n), "C": (m, n)}[operand]
    for row, col in np.ndindex(layout.shape):
        lane, register, half = PUBLISHED[shape, operand](row, col)
        i = register if operand == "C" else 2 * register + half
        assert (layout.row_index(lane, i), layout.col_index(lane, i)) == (row, col)
    assert list(map(int, layout.index_map.map_indices([row, col]))) == [lane, i]


def test_every_lookup_gives_registered_names_apart_from_cudas():
    scopes, flags, names = ("shared", "shared.dyn", "global"), (False, True), set()
    for chip, dtype, shape, scope, flip in product(CHIPS, HALVES, SHAPES, scopes, flags):
        group = tn.get_intrin_group(
            rocm(chip), dtype, "float32", scope, scope, flip, flip, shape=shape
        )
        assert list(group) == ["init", "load_a", "load_b", "compute", "store"]
        assert group.shape == tuple(map(int, shape.split("x")))
        names.update(group.values())
    assert all(tvm.s_tir.TensorIntrin.get(name, allow_missing=True) for name in names)
    assert all(name.startswith("tn_mfma_") for name in names)
    assert tn.get_intrin_group(rocm(), "float16", "float32").shape == (16, 16, 16)


def test_the_command_lists_and_shows(capsys):
    target = ["--target", '{"kind": "rocm", "mcpu": "gfx950"}']
    main(["list", *target])
    assert "| bfloat16 | float32 | 32x32x8, 16x16x16 |" in capsys.readouterr().out
    main(["show", "tn_mfma_32x32x8_float16_float32", *target])
    shown = capsys.readouterr().out
    assert "llvm.amdgcn.mfma.f32.32x32x8f16" in shown
    assert "# C, 32 x 32, as lane:element" in shown


# Between them: every chip with each type, each shape with each type and order, and every scope.
@pytest.mark.parametrize(
    ("chip", "dtype", "shape", "load_scope", "store_scope", "trans_a", "trans_b", "weight"),
    [
        ("gfx90a", "float16", "16x16x16", "shared", "global", False, False, None),
        ("gfx90a", "bfloat16", "32x32x8", "global", "shared", True, True, None),
        ("gfx942", "bfloat16", "16x16x16", "shared.dyn", "shared.dyn", True, False, None),
        ("gfx942", "float16", "32x32x8", "shared", "global", False, False, "mxfp8_e4m3"),
        ("gfx942", "bfloat16", "16x16x16", "shared", "global", False, True, "mxfp4"),
        ("gfx950", "float16", "16x16x16", "global", "global", False, True, "nvfp4"),
        ("gfx950", "bfloat16", "32x32x8", "shared.dyn", "global", False, True, "mxfp4"),
    ],
)
def test_a_custom_matmul(chip, dtype, shape, load_scope, store_scope, trans_a, trans_b, weight):
    variant = trans_a, trans_b, weight
    group = tn.get_intrin_group(
        rocm(chip), dtype, "float32", load_scope, store_scope, *variant, shape=shape
    )
    func, random = scheduled_matmul(group, dtype, *variant), np.random.default_rng(0)
    a = small_integers(random, (64, 128) if trans_a else (128, 64), dtype)
    *stored, b = (
        small_weights(random, weight, (64, 64))
        if weight
        else [small_integers(random, (64, 64), dtype)] * 2
    )
    c = poisoned((128, 64), "float32")
    tn.emulate(func, rocm(chip))(a, *stored, c)
    left, right = (
        x.astype(float).T if flip else x.astype(float) for x, flip in ((a, trans_a), (b, trans_b))
    )
    np.testing.assert_array_equal(c, left @ right)

    assembly = linked(func, rocm(chip)).inspect_source("asm")
    assert re.search(rf"v_mfma_f32_{shape}_?{'bf16' if dtype == 'bfloat16' else 'f16'}", assembly)
    assert set(scratch_bytes(assembly)) == {0}
    # Every barrier follows a wait for the LDS, with no access to it in between.
    for stretch in assembly.split("s_barrier")[:-1]:
        assert "\tds_" not in stretch.rpartition("lgkmcnt(0)")[2]


def upcasts(chip, format, fast_math=False):
    """A function that decodes every byte at every scale, into both types."""
    inputs = [te.placeholder(array.shape, "uint8") for array in every_pair(format)]
    outputs = [tn.mx.dequantize_tensor(*inputs, format, dtype, dtype) for dtype in HALVES]
    sch = tvm.s_tir.Schedule(te.create_prim_func(inputs + outputs))
    for dtype in HALVES:
        group = tn.get_intrin_group(
            rocm(chip), dtype, "float32", "global", weight=format, fast_math=fast_math
        )
        tensorize_decode(sch, sch.get_sblock(dtype), group)
    return sch.mod["main"]


CONVERTED = {"mxfp4": "fp4", "mxfp8_e4m3": "fp8", "mxfp8_e5m2": "bf8"}


@pytest.mark.parametrize(
    ("chip", "format", "fast_math"),
    [
        *(("gfx942", format, False) for format in FORMATS),
        *(("gfx950", format, False) for format in CONVERTED),
        ("gfx90a", "mxfp4", True),
        ("gfx950", "mxfp4", True),
    ],
)
def test_upcast_of_every_byte_at_every_scale(chip, format, fast_math):
    func, (codes, scales) = upcasts(chip, format, fast_math), every_pair(format)
    exact = mx_values(format, codes, scales)
    found = [np.full(exact.shape, 77).astype(dtype) for dtype in HALVES]
    tn.emulate(func, rocm(chip))(codes, scales, *found)
    kept = slice(255 if fast_math else None)
    for values in found:
        assert_same_bits(values[kept], rounded(rounded(exact, "float32"), values.dtype)[kept])
        assert np.isinf(values[255].astype(float)).any() == fast_math

    assembly = linked(func, rocm(chip)).inspect_source("asm")
    assert scratch_bytes(assembly) == [0, 0]
    conversions = set(re.findall(r"v_cvt\w*_(?:fp4|fp8|bf8)", assembly))
    if chip == "gfx950":
        assert conversions == {
            f"v_cvt_scalef32_pk_{x}_{CONVERTED[format]}" for x in ("f16", "bf16")
        }
    else:  # gfx942's own fp8 is another encoding
        assert not conversions
        assert "v_perm_b32" in assembly
    # The emulator cannot see the back end turn a product into a sum with +0, which loses -0.
    assert not re.search(r"v_fma_mix\w+ .*, 0\b", assembly)
