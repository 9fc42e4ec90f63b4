"""Prints the largest error of each float function of tn.math, in ulp, against float64.

    python benchmarks/math_accuracy.py [cpu | cuda | emulated-cuda | emulated-metal] [--count N]

Unary functions of the 16-bit types get every value. The others get N samples: special values
against each other, random bits, and values from the range where the function does its work.
"""

import argparse
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import tvm
from tvm import te

import tvm_numerics as tn

DTYPES = ("float32", "float16", "bfloat16")
PLACES = ("cpu", "cuda", "emulated-cuda", "emulated-metal")
FLOAT32_TINY = 2.0**-126


def signed_extreme(extreme: Callable, tie: Callable) -> Callable:
    """numpy leaves the sign of a tie between zeros to the CPU."""
    return lambda a, b: np.where(a == b, tie(a.view("u8"), b.view("u8")).view("f8"), extreme(a, b))


minimum = signed_extreme(np.minimum, np.bitwise_or)
maximum = signed_extreme(np.maximum, np.bitwise_and)

# Each function's number of arguments, and its oracle.
ORACLES: dict[str, tuple[int, Callable]] = {
    "erf": (1, np.vectorize(math.erf)),
    "log1p": (1, np.log1p),
    "expm1": (1, np.expm1),
    "recip": (1, np.reciprocal),
    "to_degrees": (1, np.degrees),
    "to_radians": (1, np.radians),
    "powf": (2, np.power),
    "powi": (2, np.power),
    "hypot": (2, np.hypot),
    "rhypot": (2, lambda x, y: 1 / np.hypot(x, y)),
    "atan2": (2, np.arctan2),
    "fmod": (2, np.fmod),
    "mod_floor": (2, np.mod),
    "min": (2, minimum),
    "max": (2, maximum),
    "clamp": (3, lambda x, low, high: minimum(maximum(x, low), high)),
}


@dataclass(frozen=True)
class Errors:
    """The largest errors of one function. A wrong NaN, infinity or zero counts as infinite."""

    normal: float
    subnormal: float  # where an argument or the result is subnormal in float32
    flushed: float  # the same, if such values may be taken for zero
    worst: str


def run(func, place: str, *arrays: np.ndarray) -> None:
    """Run a function on numpy arrays, which are updated in place."""
    if place.startswith("emulated"):
        target = "metal" if place.endswith("metal") else {"kind": "cuda", "arch": "sm_90"}
        return tn.emulate(func, target)(*arrays)
    device = tvm.device(place)
    target = tn.native_target() if place == "cpu" else tvm.target.Target.from_device(device)
    tensors = [tvm.runtime.tensor(array, device) for array in arrays]
    tvm.compile(func, target, tir_pipeline="numerics")(*tensors)
    for array, tensor in zip(arrays, tensors, strict=True):
        array[...] = tensor.numpy()


def special_values(dtype: str) -> np.ndarray:
    info = ml_dtypes.finfo(dtype)
    tiny = [float(x) for x in (info.smallest_subnormal, info.smallest_normal, info.eps)]
    near_one = [1 - float(info.epsneg), 1 + float(info.eps)]
    sizes = [0, *tiny, 3 * tiny[0], 0.5, 1, *near_one, 2, 2.5, 3, 2**24 - 1, info.max, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], np.float64)


def samples(name: str, dtype: str, count: int, random: np.random.Generator) -> list[np.ndarray]:
    """The arguments of one function."""
    arity, bits = ORACLES[name][0], np.dtype(f"u{np.dtype(dtype).itemsize}")
    if arity == 1 and dtype != "float32":
        return [np.arange(2**16).astype(bits).view(dtype)]

    def any_bits(size: int) -> np.ndarray:
        values = np.frombuffer(random.bytes(size * bits.itemsize), dtype).astype(np.float64)
        return np.where(np.isnan(values), np.nan, values)  # C's pow treats signalling NaNs apart

    def moderate(size: int) -> np.ndarray:
        return random.uniform(-1, 1, size) * random.choice([0.5, 1, 4, 100], size)

    specials = [x.ravel() for x in np.meshgrid(*[special_values(dtype)] * min(arity, 2))]
    specials += [random.permutation(specials[0])] * (arity - 2)
    tiny, share = float(ml_dtypes.finfo(dtype).smallest_normal), count // 8
    columns = [
        np.concatenate([edge, any_bits(2 * share), moderate(share) * tiny, moderate(count)])[:count]
        for edge in specials
    ]
    if name in ("powf", "powi"):
        # Results from all over the range, where the error of a logarithm counts the most.
        x, y = (column[-3 * share :] for column in columns)
        x[:share] = any_bits(share)
        x[share : 2 * share] = 1 + random.uniform(-0.3, 0.45, share) ** random.integers(1, 9, share)
        x[:] = x.astype(dtype)
        y[:] = random.uniform(-1.2, 1.05, len(x)) * -math.log2(tiny) / np.log2(abs(x))
        y[:] = np.where(x < 0, np.rint(y), y)
    arguments = [column.astype(dtype) for column in columns]
    if name == "powi":
        arguments[1] = np.nan_to_num(columns[1]).clip(-(2**31), 2**31 - 1).astype(np.int32)
    return arguments


def ulp_errors(results: np.ndarray, exact: np.ndarray, dtype: str) -> np.ndarray:
    info = ml_dtypes.finfo(dtype)
    beyond = 2.0**info.maxexp  # what infinity stands for when a result overflows
    near, wanted = (np.clip(x.astype(np.float64), -beyond, beyond) for x in (results, exact))
    exponents = np.frexp(np.maximum(abs(wanted), float(info.smallest_normal)))[1]
    errors = abs(near - wanted) / np.ldexp(float(info.eps), np.minimum(exponents, info.maxexp) - 1)
    is_special = np.isinf(exact) | (exact == 0)
    is_wrong = (np.signbit(near) != np.signbit(wanted)) | is_special & (near != wanted)
    errors = np.where(is_wrong | np.isnan(near), np.inf, errors)
    return np.where(np.isnan(exact), np.where(np.isnan(near), 0, np.inf), errors)


def judge(name: str, dtype: str, arguments: list[np.ndarray], results: np.ndarray) -> Errors:
    def flush(x: np.ndarray) -> np.ndarray:
        return np.where(abs(x) < FLOAT32_TINY, np.copysign(0, x), x)

    oracle, wide = ORACLES[name][1], [x.astype(np.float64) for x in arguments]
    exact = oracle(*wide)
    errors = ulp_errors(results, exact, dtype)
    is_tiny = np.any([(abs(x) < FLOAT32_TINY) & (x != 0) for x in (*wide, exact)], 0)
    flushed = errors[is_tiny]
    if is_tiny.any():
        for allowed in (exact[is_tiny], oracle(*(flush(x[is_tiny]) for x in wide))):
            for value in (allowed, flush(allowed)):
                flushed = np.minimum(flushed, ulp_errors(results[is_tiny], value, dtype))
    lenient = errors.copy()
    lenient[is_tiny] = flushed
    at = lenient.argmax() if lenient.max() > 4 else errors.argmax()
    call = f"{name}({', '.join(repr(float(x[at])) for x in wide)})"
    worst = f"{call} = {float(results[at])!r} in {dtype}, for {float(exact[at])!r}"
    return Errors(
        errors[~is_tiny].max(), errors[is_tiny].max(initial=0), flushed.max(initial=0), worst
    )


def measure(place: str, dtype: str, count: int) -> Iterator[tuple[str, Errors]]:
    """The errors of every function, from one compiled module."""
    random = np.random.default_rng(0)
    with np.errstate(all="ignore"):
        arguments = {name: samples(name, dtype, count, random) for name in ORACLES}
    tensors, arrays, results = [], [], {}
    for name, columns in arguments.items():
        inputs = [te.placeholder(x.shape, x.dtype.name) for x in columns]
        results[name] = np.full_like(columns[0], 77)
        tensors += [*inputs, elementwise(getattr(tn.math, name), inputs)]
        arrays += [*columns, results[name]]
    run(te.create_prim_func(tensors), place, *arrays)
    for name in ORACLES:
        with np.errstate(all="ignore"):
            errors = judge(name, dtype, arguments[name], results[name])
        yield name, errors


def elementwise(function: Callable, inputs: list):
    return te.compute(inputs[0].shape, lambda i: function(*(x[i] for x in inputs)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("place", nargs="?", choices=PLACES, default="cpu")
    parser.add_argument("--count", type=int, default=2**18)
    options = parser.parse_args()
    table = [dict(measure(options.place, dtype, options.count)) for dtype in DTYPES]
    print(f"| Function | {' | '.join(DTYPES)} | Subnormals |\n" + "| --- " * 5 + "|")
    faults = []
    for name in ORACLES:
        row = [(column[name], limit) for column, limit in zip(table, (4, 1, 1), strict=True)]
        is_kept = all(errors.subnormal <= limit for errors, limit in row)
        cells = [max(x.normal, x.subnormal if is_kept else x.flushed) for x, _ in row]
        faults += [x.worst for cell, (x, limit) in zip(cells, row, strict=True) if cell > limit]
        listed = " | ".join(f"{cell:.2f}" for cell in cells)
        print(f"| {name} | {listed} | {'kept' if is_kept else 'flushed'} |")
    if faults:
        raise SystemExit("past the limit:\n" + "\n".join(faults))


if __name__ == "__main__":
    main()
