"""On CUDA, an elementwise function moves vectors where it safely can."""

import numpy as np
import pytest
import tvm
from support import DEVICES, SM90, cuda_source, poisoned, run, small_integers, target_of
from tvm import te, tirx

import tvm_numerics as tn


def gated(rows, width):
    """Halves of one input, a row that broadcasts, and an input that lies the other way."""
    x, scale = te.placeholder((rows, 2 * width), "bfloat16"), te.placeholder((width,), "float32")
    other = te.placeholder((width, rows), "float16")
    product = te.compute((rows, width), lambda i, j: (x[i, j] * x[i, width + j]).astype("float32"))
    y = te.compute(
        product.shape, lambda i, j: (product[i, j] * scale[j]).astype("float16") + other[j, i]
    )
    return te.create_prim_func([x, scale, other, y])


def has_vector_kernel(func):
    return "uint4" in cuda_source(func, SM90).rpartition("#")[2]


def arguments(rows, width):
    shapes = {"bfloat16": (rows, 2 * width), "float32": (width,), "float16": (width, rows)}
    random = np.random.default_rng(0)
    x, scale, other = inputs = [small_integers(random, shapes[t], t) for t in shapes]
    halves = np.split(x.astype(float), 2, axis=1)
    return [*inputs, poisoned((rows, width), "float16")], halves[0] * halves[1] * scale + other.T


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rows", "width"), [(0, 24), (101, 24), (5, 20)])
def test_dynamic_rows_and_mixed_inputs(device, rows, width):
    func, (arrays, expected) = gated(te.var("m", "int64"), width), arguments(rows, width)
    assert has_vector_kernel(func) == (width % 8 == 0)
    run(func, target_of(device), device, *arrays)
    np.testing.assert_array_equal(arrays[-1], expected)


@pytest.mark.gpu
@pytest.mark.parametrize("shifted", range(4))
def test_a_misaligned_argument_takes_the_scalar_kernel(shifted):
    torch = pytest.importorskip("torch")
    arrays, expected = arguments(7, 24)
    tensors = [
        torch.from_numpy(x.view("uint8")).cuda().view(getattr(torch, x.dtype.name)) for x in arrays
    ]
    flat = tensors[shifted].flatten()
    tensors[shifted] = torch.cat([flat[:1], flat])[1:].view(arrays[shifted].shape)
    tvm.compile(gated(7, 24), target_of("gpu"), tir_pipeline="numerics")(*tensors)
    np.testing.assert_array_equal(tensors[-1].cpu().numpy(), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_a_guarded_load_stays_guarded(device):
    x = te.placeholder((3, 16), "float32")
    y = te.compute((4, 16), lambda i, j: tirx.if_then_else(i > 0, x[i - 1, j], 0.0))
    values, padded = np.ones((3, 16), "float32"), poisoned((4, 16), "float32")
    run(te.create_prim_func([x, y]), target_of(device), device, values, padded)
    np.testing.assert_array_equal(padded, np.pad(values, ((1, 0), (0, 0))))


def test_a_function_that_looks_across_its_warp_keeps_a_lane_for_each_element():
    x = te.placeholder((64,), "float32")
    y = te.compute((64,), lambda i: tn.math.warp_reduce(x[i]))
    assert not has_vector_kernel(te.create_prim_func([x, y]))
