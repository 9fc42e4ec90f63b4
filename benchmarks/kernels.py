"""The contenders that TVM compiles: ours, stock TVM's, and a kernel that only reads."""

from dataclasses import astuple, replace
from pathlib import Path

import tvm
from cases import REPACKED, SUITES, Case
from tvm import te, tirx
from tvm.s_tir import dlight
from tvm.script import tirx as T

from tvm_numerics.schedules.selection import rules_for

OURS, MMA_SYNC, STOCK, READ_ONLY = "tvm-numerics", "ours, mma.sync only", "stock TVM", "read only"
OURS_REPACKED, HUMMING, CUBLAS = "ours, repacked", "Humming", "cuBLAS"
OURS_DYNAMIC = "ours, dynamic M"
READING_WARPS = 132 * 32  # half of what an H100 holds, which leaves room for the next launch


def contenders_for(case: Case) -> list[str]:
    if case in SUITES["wide"]:
        return [OURS]
    if case in SUITES["dynamic"]:
        return [OURS_DYNAMIC, OURS]
    names = [OURS] + [OURS_REPACKED] * (case.weight == "mxfp4")
    if case.weight and case.m <= 16:  # with more rows, stock TVM takes milliseconds
        names += [READ_ONLY] + [STOCK] * (case.weight == "mxfp4")
    if case.m == case.n == case.k and case.dtype in ("float16", "bfloat16"):
        names += [MMA_SYNC, STOCK]
    return names


def built_for(case: Case, name: str) -> Case:
    """What a contender is compiled for. One library serves all of a dynamic M."""
    return replace(case, m="m") if name == OURS_DYNAMIC else case


def build(case: Case, name: str, arch: str, folder: str) -> str:
    """Compile a contender into a library, and return its path."""
    target = tvm.target.Target({"kind": "cuda", "arch": arch})
    if name == STOCK:  # dlight has tensor cores for sm_90, though not for sm_90a
        gpu, mod = dlight.gpu, tvm.IRModule({"main": _plain_func(case)})
        with target:
            mod = dlight.ApplyDefaultSchedule(
                gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.Fallback()
            )(mod)
        executable = tvm.compile(mod, target)
    elif name == READ_ONLY:
        executable = tvm.compile(_read_only(weight_bytes(case) // 16), target)
    else:
        func = (replace(case, weight=REPACKED) if name == OURS_REPACKED else case).func()
        if name == MMA_SYNC:
            rule = rules_for(func, target)[-1]
            func = rule.kernel(rule.default())
        executable = tvm.compile(func, target, tir_pipeline="numerics")
    path = Path(folder) / f"{abs(hash((astuple(case), name)))}.so"
    executable.export_library(str(path))
    return str(path)


def weight_bytes(case: Case) -> int:
    """Codes and scales together."""
    return case.n * case.k // 32 * (17 if case.weight == "mxfp4" else 33)


def _plain_func(case: Case) -> tirx.PrimFunc:
    """For MXFP4, a short decode that gets extreme scales wrong; dlight cannot compile ours."""
    if not case.weight:
        return case.func()
    m, n, k = (tirx.const(extent, "int64") for extent in (case.m, case.n, case.k))
    a = te.placeholder((m, k), case.dtype, "A")
    codes = te.placeholder((n, k // 2), "uint8", "codes")
    scales = te.placeholder((n, k // 32), "uint8", "scales")

    def weight(j, r):
        code = codes[j, r // 2].astype("int32") >> (r % 2 * 4).astype("int32")
        half = (code & 8) << 12 | (code & 7) << 9  # the element over 2^14, as a float16
        scale = scales[j, r // 32].astype("int32") + 14 << 23
        element = tirx.reinterpret("float16", half.astype("uint16")).astype("float32")
        return element * tirx.reinterpret("float32", scale)

    w, r = te.compute((n, k), weight, "W"), te.reduce_axis((0, k), "r")
    sums = te.compute((m, n), lambda i, j: te.sum(a[i, r].astype("float32") * w[j, r], r))
    c = te.compute((m, n), lambda i, j: sums[i, j].astype(case.dtype), "C")
    return te.create_prim_func([a, codes, scales, c])


def _read_only(vectors: int) -> tirx.PrimFunc:
    """Sums as many bytes as the weights have, and starts before the previous kernel ends."""
    blocks, threads = READING_WARPS // 16, READING_WARPS * 32
    rounds = -(-vectors // threads)

    @T.prim_func(s_tir=True)
    def main(words: T.Buffer((vectors * 4,), "int32"), sums: T.Buffer((READING_WARPS,), "int32")):
        T.func_attr({"tirx.kernel_launch_params": ["tirx.use_programtic_dependent_launch"]})
        for block in T.thread_binding(blocks, "blockIdx.x"):
            for thread in T.thread_binding(512, "threadIdx.x"):
                parts = T.alloc_buffer((4,), "int32", scope="local")
                T.ptx.griddepcontrol.launch_dependents()
                parts[T.Ramp(0, 1, 4)] = T.Broadcast(0, 4)
                for number in T.serial(rounds, annotations={"pragma_unroll": 4}):
                    vector = T.meta_var(number * threads + block * 512 + thread)
                    if vector < vectors:
                        parts[T.Ramp(0, 1, 4)] += words[T.Ramp(vector * 4, 1, 4)]
                total = T.meta_var(parts[0] + parts[1] + parts[2] + parts[3])
                T.ptx.redux_sync.add.s32(parts[0], total, T.uint32(0xFFFFFFFF))
                T.ptx.griddepcontrol.wait()
                if thread % 32 == 0:
                    sums[block * 16 + thread // 32] = parts[0]

    return main
