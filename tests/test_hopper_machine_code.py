"""NVIDIA's compiler makes of the default Hopper kernels what they are meant to be."""

import re

import pytest
import tvm
from support import SM90, cuda_source, machine_code, machine_opcodes

import tvm_numerics as tn
from tvm_numerics.schedules.selection import rules_for


@pytest.mark.parametrize(
    ("dtype", "weight", "out_dtype", "wanted"),
    [
        ("bfloat16", None, None, {"HGMMA", "UTMALDG", "STSM", "UTMASTG"}),
        ("bfloat16", "mxfp4", None, {"HGMMA", "UTMALDG", "STSM", "UTMASTG"}),
        ("float8_e4m3fn", None, "bfloat16", {"QGMMA", "UTMALDG", "STSM", "UTMASTG"}),
        ("int8", None, "int32", {"IGMMA", "UTMALDG"}),
    ],
)
def test_wgmma_tma_and_no_spills(dtype, weight, out_dtype, wanted, cuda_toolkit):
    source = cuda_source(tn.matmul(2048, 4096, 4096, dtype, weight, out_dtype), SM90)
    opcodes = machine_opcodes(source, "sm_90a")
    assert wanted <= opcodes
    assert not opcodes & {"STL", "LDL"}


def uses_of_unfinished_sums(instructions):
    """Those that touch a wgmma's sums after it, and before the wait for all."""
    busy, found = set(), []
    for line in instructions:
        registers = [int(number) for number in re.findall(r"\bR(\d+)", line)]
        if width := re.match(r".GMMA\.64x(\d+)x", line):
            busy |= set(range(registers[0], registers[0] + int(width[1]) // 2))
        elif line.startswith("WARPGROUP.DEPBAR.LE gsb0, 0x0"):
            busy = set()
        elif busy.intersection(registers):
            found.append(line)
    return found


@pytest.mark.parametrize(("k", "width"), [(2880, 256), (64, 256), (64, 160)])
def test_no_sum_is_read_before_its_products_are_done(k, width, cuda_toolkit):
    """ptxas 13.0 did that to the first of these, with a wait only after the loop."""
    (rule, *_) = rules_for(tn.matmul(256, 2880, k, weight="mxfp4"), tvm.target.Target(SM90))
    kernel = rule.kernel(rule.completed({"width": width, "steps": 2, "stages": 5}))
    assert not uses_of_unfinished_sums(machine_code(cuda_source(kernel, SM90), "sm_90a"))


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1024, 1024, 1024), (2048, 2880, 2880), (100, 18944, 3584)]
)
def test_a_k_tiles_products_are_issued_back_to_back(m, n, k, cuda_toolkit):
    """Where ptxas cannot prove that safe, it waits after each one, and only says so in its log."""
    code = machine_code(cuda_source(tn.matmul(m, n, k), SM90), "sm_90a")
    products = [line for line in code if line.startswith("HGMMA")]
    assert [line.strip().endswith("gsb0") for line in products].count(True) == 1 < len(products)


@pytest.mark.parametrize(("warps_a", "warps_k"), [(2, 1), (1, 2)])
def test_mx_tiles_at_the_register_limits_are_not_serialised(warps_a, warps_k, cuda_toolkit):
    """The widest tile that fits a thread's first registers, and the widest that fits at all."""
    rule = tn.explain(tn.matmul(576, 6912, 2560, weight="mxfp4_repacked_v1"), SM90).rule
    tiling = {"warps_a": warps_a, "warps_k": warps_k, "tiles_a": 2, "steps": 4, "stages": 3}
    tilings = [rule.completed(tiling | {"width": width}) for width in rule.choices()["width"]]
    valid = [one for one in tilings if not rule.fault(one)]
    modest = [one for one in valid if rule.planned(one).registers <= 168]
    for decisions in (modest[-1], valid[-1]):
        code = machine_code(cuda_source(rule.kernel(decisions), SM90), "sm_90a")
        assert not all("gsb0" in line for line in code if line.startswith("HGMMA"))
