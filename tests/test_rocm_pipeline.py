"""Compiling for ROCm: code objects, what the emulator reports, and errors in place of aborts."""

import struct

import numpy as np
import pytest
import tvm
from rocm_support import linked, rocm, scheduled_matmul
from support import poisoned
from tvm import te, tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T
from tvm.support import rocm as rocm_tools

import tvm_numerics as tn
from tvm_numerics.expressions.script import alias, store


def half_matmul(chip="gfx942", **options):
    group = tn.get_intrin_group(rocm(chip), "float16", "float32", trans_b=True, **options)
    return scheduled_matmul(group, "float16", trans_b=True, weight=options.get("weight"))


def kernel(body, dtype="float32", threads=64):
    """A function of X and Y, 64 elements each, whose threads run `body(x, y, thread)`."""
    with IRBuilder() as builder, T.prim_func(s_tir=True):
        T.func_attr({"global_symbol": "main"})
        x, y = (T.arg(name, T.buffer((64,), dtype)) for name in "XY")
        with T.thread_binding(0, threads, "threadIdx.x") as thread:
            body(x, y, thread)
    return builder.get()


def copy(x, y, i):
    store(y[i], x[i])


def test_a_real_code_object_is_linked():
    built = linked(tn.matmul(5, 37, 96, weight="mxfp4"), rocm())
    with pytest.raises(UnicodeDecodeError) as binary:  # TVM offers the bytes only as a string
        built.inspect_source("hsaco")
    code = binary.value.object
    # In ELF's terms: the HSA ABI, a shared object, EM_AMDGPU, and EF_AMDGPU_MACH_AMDGCN_GFX942.
    assert (code[:4], code[7], *struct.unpack_from("<HH", code, 16), code[48]) == (
        *(b"\x7fELF", 64, 3, 224, 0x4C),
    )
    assert b"main_kernel.kd" in code


@pytest.mark.parametrize(("threads", "means"), [(64, "ds.bpermute"), (256, "wave.barrier")])
def test_a_reduction_across_threads(threads, means):
    x, k = te.placeholder((3, 1000), "float32"), te.reduce_axis((0, 1000))
    total = te.compute((3,), lambda i: te.sum(te.exp(x[i, k]), k), "total")
    sch = tvm.s_tir.Schedule(te.create_prim_func([x, total]))
    row, column = sch.get_loops("total")
    sch.bind(row, "blockIdx.x")
    sch.bind(sch.split(column, [None, threads])[1], "threadIdx.x")
    values, sums = np.random.default_rng(0).random((3, 1000), "float32"), poisoned(3, "float32")
    emulation = tn.emulate(sch.mod, rocm())
    emulation(values, sums)
    assert means in emulation.source
    np.testing.assert_allclose(sums, np.exp(values).sum(1), rtol=1e-5)


def test_gfx90a_flushes_subnormals_in_mfma():
    a, b = np.full((128, 64), 2**-20, "float16"), np.ones((64, 64), "float16")
    for chip, due in ("gfx90a", 0), ("gfx942", 2**-14):
        c = poisoned((128, 64), "float32")
        tn.emulate(half_matmul(chip), rocm(chip))(a, b, c)
        assert (c == due).all()


def test_the_emulator_reports_a_missing_barrier():
    arrays = np.ones((128, 64), "float16"), np.ones((64, 64), "float16")
    with tvm.transform.PassContext(disabled_pass=["s_tir.ThreadSync"]):
        emulation = tn.emulate(half_matmul(), rocm())
    with pytest.raises(tn.EmulationError, match=r"(?s)missing barrier.*: store .*addrspace\(3\)"):
        emulation(*arrays, poisoned((128, 64), "float32"))


def multiply_in_half_a_wavefront(x, y, i):
    factor, sums = tirx.Broadcast(x[i].astype("float16"), 4), tirx.Broadcast(x[i], 4)
    name = "llvm.amdgcn.mfma.f32.16x16x16f16"
    with T.If(i < 32), T.Then():
        product = tirx.call_llvm_intrin("float32x4", name, factor, factor, sums, 0, 0, 0)
        store(y[i], tirx.Shuffle([product], [0]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            lambda x, y, i: store(y[i], x[i + 1]),
            "out-of-bounds read of 4 bytes at byte 256 of .* X",
        ),
        (multiply_in_half_a_wavefront, r"not all threads reach v_mfma: thread \(32, 0, 0\)"),
        (
            lambda x, y, i: store(y[i], tirx.call_llvm_intrin("float32", "llvm.amdgcn.rcp", x[i])),
            r"uses llvm\.amdgcn\.rcp\.f32, which is not emulated",
        ),
    ],
)
def test_other_reports(body, message):
    with pytest.raises(tn.EmulationError, match=message):
        tn.emulate(kernel(body), rocm())(np.ones(64, "float32"), np.ones(64, "float32"))


def test_views_finer_than_their_array():
    def reverse_bytes(x, y, i):
        words = T.alloc_buffer((64,), "uint32", scope="shared")
        with T.If(i == 0), T.Then(), T.serial(64) as j:
            store(words[j], x[j])
        T.evaluate(T.tvm_storage_sync("shared.dyn"))
        source, target = alias("in", words[63 - i], 4, "uint8"), alias("out", y[i], 4, "uint8")
        for byte in range(4):
            store(target[byte], source[3 - byte])

    x, y = np.arange(256, dtype="uint8"), np.zeros(256, "uint8")
    emulation = tn.emulate(kernel(reverse_bytes, "uint32"), rocm())
    emulation(x.view("uint32"), y.view("uint32"))
    np.testing.assert_array_equal(y, x[::-1])


def test_the_permutes_selectors():
    def permute(x, y, i):
        high, low = (tirx.const(word, "uint32") for word in (0x77E65544, 0xB3221100))
        store(y[i], tirx.call_llvm_pure_intrin("uint32", "llvm.amdgcn.perm", high, low, x[i]))

    selectors, picked = np.arange(256, dtype="uint8"), np.zeros(64, "uint32")
    tn.emulate(kernel(permute, "uint32"), rocm())(selectors.view("uint32"), picked)
    assert picked.tobytes().hex() == "001122b34455e677" + "00ff0000" + "00" + "ff" * 243


def test_chips_without_intrinsics_or_emulation_are_named():
    with pytest.raises(
        ValueError, match="mcpu gfx1100 has no intrinsics; accepted: gfx90a, gfx942"
    ):
        tn.get_intrin_group(rocm("gfx1100"), "float16", "float32")
    with pytest.raises(ValueError, match="mcpu='gfx1100' is not emulated; accepted: gfx90a"):
        tn.emulate(kernel(copy), rocm("gfx1100"))
    with pytest.raises(ValueError, match=r"'int8', 'int32'.*accepted.*'bfloat16', 'float32'"):
        tn.get_intrin_group(rocm(), "int8", "int32")


def use_too_much_lds(x, y, i):
    shared = T.alloc_buffer((20_000,), "float32", scope="shared.dyn")
    store(shared[x[i].astype("int32")], x[i])
    store(y[i], shared[i])


@pytest.mark.parametrize(
    ("make", "chip", "message"),
    [
        (lambda: kernel(copy), "gfx999", "LLVM knows no mcpu gfx999"),
        (lambda: kernel(copy, threads=512), "gfx942", "512 threads in a block.* at most 256"),
        (half_matmul, "gfx1100", "mcpu gfx1100: .*mfma.f32.16x16x16f16"),
        (lambda: half_matmul("gfx950", weight="mxfp4"), "gfx942", "gfx942 lacks .*cvt.scalef32"),
        (lambda: kernel(use_too_much_lds), "gfx942", r"\(80000\) exceeds limit \(65536\)"),
        (
            lambda: kernel(lambda x, y, i: store(y[i], tirx.exp(x[i])), "float64"),
            "gfx942",
            "LLVM cannot compile the kernel for mcpu gfx942: .*exp",
        ),
    ],
)
def test_what_llvm_cannot_compile_is_a_python_error(make, chip, message):
    with pytest.raises(ValueError, match=message):
        linked(make(), rocm(chip))


def test_gfx950_has_more_lds():
    assert "group_segment_fixed_size 80000" in linked(
        kernel(use_too_much_lds), rocm("gfx950")
    ).inspect_source("asm")


def test_amds_intrinsics_are_refused_elsewhere():
    with pytest.raises(ValueError, match=r"llvm\.amdgcn\.mfma.* is for rocm targets.* llvm"):
        tvm.compile(half_matmul(), "llvm", tir_pipeline="numerics")
    with pytest.raises(RuntimeError, match='compile these intrinsics with tir_pipeline="numerics"'):
        tvm.compile(half_matmul(), rocm())


def test_emulation_needs_no_rocm_and_compiling_names_what_is_missing(monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("ROCM_PATH", str(tmp_path))
        x, y = np.arange(64, dtype="float32"), poisoned(64, "float32")
        tn.emulate(kernel(copy), rocm())(x, y)
        np.testing.assert_array_equal(y, x)
        with pytest.raises(RuntimeError, match="could not find bitcode"):
            tvm.compile(kernel(copy), rocm(), tir_pipeline="numerics")
    monkeypatch.setattr(rocm_tools.utils, "which", lambda name: None)
    with pytest.raises(RuntimeError, match=r"cannot find ld\.lld"):
        linked(kernel(copy), rocm())
