"""What the tests share: ways to run a kernel, and oracles that use none of the package's code."""

import re
import subprocess
import tempfile

import ml_dtypes
import numpy as np
import pytest
import tvm
from tvm.script import tirx as T
from tvm.support import nvcc

import tvm_numerics as tn
from tvm_numerics.nvrtc_header import without_unused_traits

SM80, SM86, SM89, SM90 = ({"kind": "cuda", "arch": f"sm_{sm}"} for sm in (80, 86, 89, 90))

# Parametrize "device" with this to run a test in the emulator and, where there is one, on a GPU.
DEVICES = ["emulator", pytest.param("gpu", marks=pytest.mark.gpu)]


def seeds_on_devices(emulated, on_gpu):
    """Parametrizes "device" and "seed". The emulator is slow, so it gets only the first seeds."""
    cases = [("emulator", seed) for seed in range(emulated)]
    cases += [pytest.param("gpu", seed, marks=pytest.mark.gpu) for seed in range(on_gpu)]
    return pytest.mark.parametrize(("device", "seed"), cases)


def target_of(device, emulated=SM90):
    return tvm.target.Target.from_device("cuda") if device == "gpu" else tvm.target.Target(emulated)


def run(func, target, device, *arguments):
    """Run `func` on numbers and numpy arrays, which are updated in place.

    `device` is "emulator", or else the target's own. Returns the emulation or the executable.
    """
    if device == "emulator":
        emulation = tn.emulate(func, target)
        emulation(*arguments)
        return emulation
    place = tvm.device_from_target(tvm.target.Target(target))
    values = [tvm.runtime.tensor(x, place) if isinstance(x, np.ndarray) else x for x in arguments]
    parameters = (func["main"] if isinstance(func, tvm.IRModule) else func).params
    executable = tvm.compile(func, target, tir_pipeline="numerics")
    executable(*map(_as_parameter, values, parameters))
    for array, value in zip(arguments, values, strict=True):
        if value is not array:
            array[...] = value.numpy()
    return executable


def _as_parameter(value, parameter):
    """numpy has no packed int4, so such arrays are bytes."""
    if not isinstance(value, tvm.runtime.Tensor) or parameter.dtype != "int4":
        return value
    return value._create_view(tuple(map(int, parameter.shape)), "int4")


def cubin(source, arch):
    """CUDA source compiled as TVM compiles it. Needs the `cuda_toolkit` fixture."""
    return bytes(nvcc.compile_cuda(without_unused_traits(source), "cubin", arch))


def sass(code):
    with tempfile.NamedTemporaryFile() as binary:
        binary.write(code)
        binary.flush()
        return subprocess.check_output(["cuobjdump", "-sass", binary.name], text=True)


def machine_code(source, arch):
    """The instructions in the SASS of `cubin`, without their predicates."""
    return re.findall(r"\*/\s+(?:@!?U?P\w+ )?([A-Z][^;]*);", sass(cubin(source, arch)))


def machine_opcodes(source, arch):
    return {re.match("[A-Z0-9]+", line)[0] for line in machine_code(source, arch)}


def cuda_source(func, target):
    return tvm.compile(func, target, tir_pipeline="numerics").mod.imports[0].inspect_source()


def with_decisions(rule, decisions):
    """The rule's function, as a tuning record with these decisions would leave it."""
    sch = tvm.s_tir.Schedule(rule.matmul.func)
    rule.sample(sch, decisions)
    return sch.mod["main"]


def random_decisions(rule, random):
    for _ in range(10_000):
        decisions = {name: int(random.choice(values)) for name, values in rule.choices().items()}
        if rule.fault(decisions) is None:
            return decisions
    raise AssertionError(f"no valid decisions for {rule.problem}")


def adding_in_place(m, n, k, transposed=False):
    """C += A @ B, which TE cannot write. A `transposed` B is stored as [n, k]."""
    shape = (n, k) if transposed else (k, n)

    def element(b, r, j):
        return b[j, r] if transposed else b[r, j]

    @T.prim_func(s_tir=True)
    def main(
        A: T.Buffer((m, k), "float16"),
        B: T.Buffer(shape, "float16"),
        C: T.Buffer((m, n), "float16"),
    ):
        sums = T.sblock_alloc_buffer((m, n), "float16")
        for i, j, r in T.grid(m, n, k):
            with T.sblock("sums"):
                vi, vj, vr = T.axis.remap("SSR", [i, j, r])
                with T.init():
                    sums[vi, vj] = T.float16(0)
                sums[vi, vj] += A[vi, vr] * element(B, vr, vj)
        for i, j in T.grid(m, n):
            with T.sblock("add"):
                vi, vj = T.axis.remap("SS", [i, j])
                C[vi, vj] += sums[vi, vj]

    return main


def small_integers(random, shape, dtype):
    """Values whose products and sums are exact in every type, so results can be equal."""
    return random.integers(0 if dtype == "uint8" else -3, 4, shape).astype(dtype)


def poisoned(shape, dtype):
    return np.full(shape, np.nan if "float" in dtype else -77).astype(dtype)


def mx_values(format, codes, scales):
    """MX bytes as float64, by ml_dtypes."""
    if "fp4" in format:
        pairs = np.stack([codes & 15, codes >> 4], -1)
        codes = pairs.reshape(*codes.shape[:-1], 2 * codes.shape[-1])
    if format == "mxint8":
        elements = codes.view(np.int8) / 64
    else:
        element_type = {
            "mxfp4": ml_dtypes.float4_e2m1fn,
            "nvfp4": ml_dtypes.float4_e2m1fn,
            "mxfp6_e2m3": ml_dtypes.float6_e2m3fn,
            "mxfp6_e3m2": ml_dtypes.float6_e3m2fn,
            "mxfp8_e4m3": ml_dtypes.float8_e4m3fn,
            "mxfp8_e5m2": ml_dtypes.float8_e5m2,
        }[format]
        elements = (codes & 63 if "fp6" in format else codes).view(element_type)
    scale_type = ml_dtypes.float8_e4m3fn if format == "nvfp4" else ml_dtypes.float8_e8m0fnu
    factors = scales.view(scale_type).astype(np.float64)
    with np.errstate(invalid="ignore"):
        block = 16 if format == "nvfp4" else 32
        return elements.astype(np.float64) * np.repeat(factors, block, -1)
