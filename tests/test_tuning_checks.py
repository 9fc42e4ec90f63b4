"""The check on a candidate's output passes right kernels, and fails slightly wrong results."""

import numpy as np
import pytest
import tvm
from tvm import te, tirx

import tvm_numerics as tn
from tvm_numerics.schedules.analysis import analyze
from tvm_numerics.tuning.reference import checked_values, expected_outputs
from tvm_numerics.tuning.samples import arguments_on, samples_for


def fused(epilogue, *, transposed=False):
    """A float32 matmul with a bias, whose outputs are `epilogue(total)`."""
    a, bias = te.placeholder((5, 96), name="A"), te.placeholder((24,), name="bias")
    w, k = te.placeholder((96, 24) if transposed else (24, 96), name="W"), te.reduce_axis((0, 96))
    sums = te.compute(
        (5, 24), lambda i, j: te.sum(a[i, k] * (w[k, j] if transposed else w[j, k]), k)
    )
    output = te.compute((5, 24), lambda i, j: epilogue(sums[i, j] + bias[j]))
    return te.create_prim_func([a, w, bias, output, sums])


def fault_of(func, outputs):
    """The verdict on outputs that come from elsewhere."""
    samples, expected = samples_for(analyze(func)), expected_outputs(func)
    arguments, outputs = arguments_on(tvm.cpu(), samples), list(outputs)
    for argument, sample in zip(arguments, samples, strict=True):
        if sample.is_written:
            argument.copyfrom(outputs.pop(0).astype(sample.dtype))
    return expected.fault(checked_values(arguments, samples, expected.offsets))


def inputs_of(func):
    return [sample.array(seed) for seed, sample in enumerate(samples_for(analyze(func)))]


@pytest.mark.parametrize(
    ("dtype", "out_dtype", "k"),
    [("bfloat16", "bfloat16", 8192), ("int8", "int32", 8192), ("float8_e4m3fn", "float32", 128)],
)
def test_a_lost_step_along_k_is_caught(dtype, out_dtype, k):
    func = tn.matmul(24, 40, k, dtype, out_dtype=out_dtype)
    a, w = (array.astype("float64") for array in inputs_of(func)[:2])
    assert fault_of(func, [a @ w.T]) is None
    assert "outputs are wrong" in fault_of(func, [a[:, 16:] @ w[:, 16:].T])


def test_a_large_result_is_checked_in_every_tile_and_at_its_edges():
    func = tn.matmul(1000, 1000, 1024, "float32")
    rows, cols = np.divmod(expected_outputs(func).offsets[0], 1000)
    assert len(set(zip(rows // 32, cols // 32, strict=True))) == 32 * 32
    assert ((rows == 999) & (cols == 999)).any()


@pytest.mark.parametrize(
    ("epilogue", "oracle"),
    [(tirx.exp, np.exp), (lambda total: (total > 0).astype("int8"), lambda total: total > 0)],
    ids=["magnifies", "jumps"],
)
def test_epilogues_and_second_outputs(epilogue, oracle):
    func = fused(epilogue, transposed=True)
    a, w, bias = (array.astype("float64") for array in inputs_of(func)[:3])
    sums = a @ w
    assert fault_of(func, [oracle(sums * 1.001 + bias), sums]) is None
    assert fault_of(func, [oracle(sums + bias + 1), sums])
    one_unwritten = sums.copy()
    one_unwritten[2, 3] = np.nan
    assert "1 of 240" in fault_of(func, [oracle(sums + bias), one_unwritten])


@pytest.mark.parametrize(
    "arguments",
    [
        (8, 64, 512, "bfloat16", "mxfp8_e4m3"),
        (64, 128, 256, "bfloat16", "mxfp4", None, tn.RoundingMode.RS),
    ],
    ids=["mma.sync", "wgmma"],
)
def test_emulated_cuda_kernels_pass(arguments):
    func = tn.matmul(*arguments)
    arrays = [array if array.ndim else array.item() for array in inputs_of(func)]
    assert fault_of(func, arrays[-1:])
    tn.emulate(func, "nvidia/nvidia-h100")(*arrays)
    assert fault_of(func, arrays[-1:]) is None


@pytest.mark.gpu
def test_no_gpu_candidate_fails(tmp_path):
    funcs = [
        tn.matmul(8, 512, 4096, weight="mxfp4", rounding=tn.RoundingMode.RS),
        tn.matmul(200, 512, 8192, "float8_e4m3fn", out_dtype="bfloat16"),
        tn.matmul(100, 264, 520, "tf32"),
        tn.matmul(128, 256, 512, "int8", out_dtype="int32"),
    ]
    mod = tvm.IRModule({f"f{number}": func for number, func in enumerate(funcs)})
    database = tn.tune(mod, tvm.target.Target.from_device("cuda"), 4, tmp_path)
    times = [float(record.run_secs[0]) for record in database.get_all_tuning_records()]
    assert len(times) == 16
    assert max(times) < 1e-2  # the captured output has each failure's cause
