"""wgmma, TMA and stmatrix give numpy's result inside matmuls that a user scheduled."""

import numpy as np
import pytest
import tvm
from hopper_schedules import Case, innermost_tile, scheduled, warpgroup_matmul
from support import (
    DEVICES,
    SM80,
    SM90,
    cuda_source,
    machine_opcodes,
    poisoned,
    run,
    target_of,
)
from tvm import te

import tvm_numerics as tn

TMA, ROUNDED = "copy_a copy_b", "store_rounded copy_rounded"
CASES = [
    Case("float16", 128, "shared.dyn", f"{TMA} compute {ROUNDED}", line_bytes=256),
    Case("bfloat16", 256, "shared.dyn", f"{TMA} compute store copy_c", True, False, 1, 256),
    Case("bfloat16", 64, "shared", f"copy_b load_a compute_loaded {ROUNDED}", True, True),
    Case("float16", 128, "shared", "compute store", trans_b=False),
    Case("float8_e4m3fn", 256, "shared.dyn", f"{TMA} compute store"),
    Case("float8_e5m2", 64, "shared", f"{TMA} load_a compute_loaded store", warpgroups=1),
    Case("int8", 128, "shared.dyn", "copy_a load_a compute_loaded store copy_c"),
    Case("uint8", 64, "shared", f"{TMA} compute store"),
]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_mixes_of_roles_in_a_matmul(device, case):
    """test_cuda_intrinsics.py runs every name, on a GPU."""
    func, arrays, due = warpgroup_matmul(case, target_of(device), np.random.default_rng(0))
    run(func, target_of(device), device, *arrays)
    np.testing.assert_array_equal(arrays[-1], due)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_each_role_becomes_its_instruction(case, cuda_toolkit):
    opcodes = machine_opcodes(cuda_source(scheduled(case, SM90), SM90), "sm_90a")
    assert opcodes & {"HGMMA", "QGMMA", "IGMMA"}
    assert not opcodes & {"STL", "LDL"}
    for opcode, roles in {
        "UTMALDG": {"copy_a", "copy_b"},
        "UTMASTG": {"copy_c", "copy_rounded"},
        "LDSM": {"load_a"},
        "STSM": {"store_rounded"},
    }.items():
        assert (opcode in opcodes) == bool(roles & set(case.roles.split())), opcode


def copied_out(inputs, source, bring_in):
    """`source` goes through shared memory, and out by TMA. `bring_in` tensorizes the first step."""
    result = te.compute(source.shape, lambda *at: source[at], "result")
    sch = tvm.s_tir.Schedule(te.create_prim_func([*inputs, result]))
    group = tn.get_intrin_group(
        SM90, "float16", "float32", store_scope="shared", trans_b=True, shape="m64n128k16"
    )
    first, last = sch.get_sblock(source.op.name), sch.get_sblock("result")
    sch.set_scope(first, 0, "shared")
    batch = sch.get_loops(last)[0]
    sch.bind(batch, "blockIdx.x")
    sch.compute_at(first, batch, preserve_unit_loops=True)
    bring_in(sch, first, group)
    sch.tensorize(innermost_tile(sch, last, (64, 64))[-1], group["copy_rounded"])
    return sch.mod["main"]


def copied_through(role):
    x = te.placeholder((te.var("batch", "int32"), 128, 128), "float16", "X")

    def bring_in(sch, block, group):
        sch.tensorize(innermost_tile(sch, block, group.intrinsics[role].shape)[-1], group[role])

    return copied_out([x], te.compute(x.shape, lambda *at: x[at], "staged"), bring_in)


@pytest.mark.parametrize("device", DEVICES)
def test_tma_alone_on_a_dynamic_shape(device):
    x = np.random.default_rng(0).normal(size=(3, 128, 128)).astype("float16")
    y = poisoned(x.shape, "float16")
    run(copied_through("copy_a"), target_of(device), device, x, y)
    np.testing.assert_array_equal(y, x)


def test_boxes_of_two_heights_in_one_buffer_are_refused():
    with pytest.raises(ValueError, match=r"staged.* is used in boxes of both 128 and 64 rows"):
        cuda_source(copied_through("copy_b"), SM90)


def test_an_intrinsic_that_knows_no_swizzle_is_refused():
    inputs = [te.placeholder((2, 64, size), "uint8") for size in (32, 2)]
    upcast = tn.get_intrin_group(SM90, "float16", "float32", weight="mxfp4")["upcast"]

    def bring_in(sch, block, _):
        sch.tensorize(sch.split(sch.get_loops(block)[-1], [None, 32])[1], upcast)

    func = copied_out(inputs, tn.mx.dequantize_tensor(*inputs, "mxfp4", "float16"), bring_in)
    with pytest.raises(ValueError, match="takes it for plain rows"):
        cuda_source(func, SM90)


def test_the_default_group_stays_with_mma_sync():
    assert tn.get_intrin_group(SM90, "float16", "float32").shape == (16, 16, 16)


@pytest.mark.parametrize(
    ("target", "dtype", "options", "message"),
    [
        (SM80, "float16", {}, "shape='m64n64k16'"),
        (SM90, "float16", {"load_scope": "global"}, "with wgmma, load_scope"),
        (SM90, "float16", {"weight": "mxfp4"}, "has no upcast"),
        (SM90, "float8_e5m2", {"shape": "m64n64k32"}, r"accepted: \(False, True\)"),
    ],
)
def test_what_wgmma_lacks_is_refused(target, dtype, options, message):
    with pytest.raises(ValueError, match=message):
        tn.get_intrin_group(target, dtype, "float32", **{"shape": "m64n64k16", **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"line_bytes": 64}, "is 128 x 32, and wgmma and TMA need whole boxes of 64 x 64"),
        ({"padding": 8}, "remove its storage_align"),
    ],
)
def test_shared_memory_that_is_not_whole_boxes_is_refused(options, message):
    func = scheduled(Case("float16", 64, "shared", "compute store", **options), SM90)
    with pytest.raises(ValueError, match=message):
        cuda_source(func, SM90)
