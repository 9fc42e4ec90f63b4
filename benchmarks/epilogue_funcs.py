"""The functions that epilogues.py times."""

from tvm import te, tirx

import tvm_numerics as tn


def nearest_func(*case) -> tirx.PrimFunc:
    return tn.matmul(*case)


def stochastic_func(*case) -> tirx.PrimFunc:
    return tn.matmul(*case, rounding=tn.RoundingMode.RS)


def _product(m: int, n: int, k: int, is_mxfp4: bool = False) -> tuple[list, te.Tensor]:
    a, w = (te.placeholder((rows, k), "bfloat16") for rows in (m, n))
    stored, r = [w], te.reduce_axis((0, k))
    if is_mxfp4:
        stored = [te.placeholder((n, k // per_byte), "uint8") for per_byte in (2, 32)]
        w = tn.mx.dequantize_tensor(*stored, "mxfp4")
    return [a, *stored], te.compute(
        (m, n), lambda i, j: te.sum(a[i, r].astype("float32") * w[j, r].astype("float32"), r)
    )


def gelu_func(m: int, n: int, k: int) -> tirx.PrimFunc:
    (factors, sums), bias = _product(m, n, k), te.placeholder((n,), "bfloat16")
    x = te.compute((m, n), lambda i, j: sums[i, j] + bias[j].astype("float32"))
    y = te.compute(
        (m, n),
        lambda i, j: (0.5 * x[i, j] * (1 + tn.math.erf(x[i, j] * 0.5**0.5))).astype("bfloat16"),
    )
    return te.create_prim_func([*factors, bias, y])


def residual_func(m: int, n: int, k: int, is_mxfp4: bool = False) -> tirx.PrimFunc:
    (factors, sums), x = _product(m, n, k, is_mxfp4), te.placeholder((m, n), "bfloat16")
    y = te.compute((m, n), lambda i, j: (sums[i, j] + x[i, j].astype("float32")).astype(x.dtype))
    return te.create_prim_func([*factors, x, y])


def cast_func(shape: tuple[int, ...], dtype: str) -> tirx.PrimFunc:
    x, noise = te.placeholder(shape, "float32"), [tirx.Var(name, "int64") for name in "so"]
    return te.create_prim_func([x, *noise, tn.stochastic_cast(x, dtype, *noise)])
