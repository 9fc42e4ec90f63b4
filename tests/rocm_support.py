"""What the ROCm tests share: targets, real code objects, and matmuls scheduled by a user."""

import os
import re
from functools import cache
from pathlib import Path
from unittest import mock

import custom_schedules
import tvm
from tvm import te

import tvm_numerics as tn

CHIPS = ("gfx90a", "gfx942", "gfx950")
SHAPES = ("16x16x16", "32x32x8")
HALVES = ("float16", "bfloat16")


@cache
def rocm(chip="gfx942"):
    return tvm.target.Target({"kind": "rocm", "mcpu": chip})


def linked(func, target):
    """The device module, built with the installed device libraries and linker."""
    # Debian keeps the libraries beside its others, where TVM does not look.
    debian = [str(path.parent) for path in Path("/usr/lib").glob("*/amdgcn")]
    with mock.patch.dict(os.environ, {"ROCM_PATH": debian[0]} if debian else {}):
        return tvm.compile(func, target, tir_pipeline="numerics").mod.imports[0]


def scratch_bytes(assembly):
    """What each kernel asks for."""
    return [int(x) for x in re.findall(r"\.private_segment_fixed_size: +(\d+)", assembly)]


def scheduled_matmul(group, dtype, trans_a=False, trans_b=False, weight=None):
    """A function of A (128 x 64), B (64 x 64) or its codes and scales, and C."""
    a = te.placeholder((64, 128) if trans_a else (128, 64), dtype, "A")
    b = te.placeholder((64, 64), dtype, "B")
    inputs = [a, b]
    if weight:
        columns = 32 if "fp4" in weight else 64, 4 if weight == "nvfp4" else 2
        inputs[1:] = [te.placeholder((64, count), "uint8") for count in columns]
        b = tn.mx.dequantize_tensor(*inputs[1:], weight, dtype, "B")
    c = custom_schedules.product(a, b, "float32", trans_a, trans_b)
    sch = tvm.s_tir.Schedule(te.create_prim_func([*inputs, c]))
    custom_schedules.tensorize_matmul(sch, "C", group, decode=weight and "B")
    return sch.mod["main"]
