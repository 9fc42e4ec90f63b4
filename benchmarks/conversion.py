"""Times the CUDA quantise and dequantise kernels beside a device copy, and checks every result.

    python benchmarks/conversion.py [--formats mxfp4 nvfp4] [--dtype float32]

Needs the `bench` extra. Bandwidth counts the bytes read and written, for the copy too.
"""

import argparse
from collections.abc import Callable, Sequence
from statistics import median

import numpy as np
import torch
import tvm
from harness import ROUNDS, capture, copies_for, replay_milliseconds
from table_text import heading, row

import tvm_numerics as tn
from tvm_numerics.descriptions.formats import FORMATS
from tvm_numerics.intrinsics.upcast import UPCAST_DTYPES

DISTINCT_ROWS = 251  # numpy gives the answers for these, and the layer repeats them
REPLAYS = 10


class Conversion:
    """A kernel, captured over many sets of inputs and outputs so that all are cold."""

    def __init__(
        self, kernel: Callable, inputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]
    ) -> None:
        count = copies_for(*inputs)
        self.inputs = [[tensor.clone() for tensor in inputs] for _ in range(count)]
        self.outputs = [[tensor.clone() for tensor in expected] for _ in range(count)]
        self.bytes = sum(tensor.nbytes for tensor in (*inputs, *expected))
        self.graph = capture(lambda i: kernel(*self.inputs[i], *self.outputs[i]), count)
        for outputs in self.outputs:
            for tensor in outputs:
                tensor.zero_()
        self.graph.replay()
        self.is_exact = all(all(map(torch.equal, outputs, expected)) for outputs in self.outputs)

    def microseconds(self) -> float:
        return replay_milliseconds(self.graph, REPLAYS) * 1e3 / len(self.inputs)


def on_device(array: np.ndarray, rows: int) -> torch.Tensor:
    """A matrix is repeated to `rows` rows."""
    tensor = torch.from_numpy(array.view(np.uint8)).cuda().view(getattr(torch, array.dtype.name))
    return tensor[torch.arange(rows, device="cuda") % len(tensor)] if array.ndim == 2 else tensor


def report(name: str, conversion: Conversion, copy: Conversion) -> None:
    if not conversion.is_exact:
        raise SystemExit(f"{name} differs from numpy")
    rounds = [(conversion.microseconds(), copy.microseconds()) for _ in range(ROUNDS)]
    own, copying = map(median, zip(*rounds, strict=True))
    speed, limit = conversion.bytes / own / 1e6, copy.bytes / copying / 1e6
    print(row(name, own, f"{speed:.2f}", f"{limit:.2f}", f"{speed / limit:.0%}"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--dtype", choices=UPCAST_DTYPES, default="bfloat16")
    parser.add_argument("--layer", type=int, nargs=2, default=[14336, 4096], metavar=("N", "K"))
    options = parser.parse_args()
    (rows, k), dtype = options.layer, options.dtype
    target = {"kind": "cuda", "arch": "sm_{}{}".format(*torch.cuda.get_device_capability())}
    x = np.random.default_rng(0).standard_normal((DISTINCT_ROWS, k)).astype(dtype)
    dense = on_device(x, rows)
    copy = Conversion(lambda source, out: out.copy_(source), [dense], [dense])

    print(f"{torch.cuda.get_device_name()}, {rows} x {k}, {dtype}\n")
    print(heading("kernel", "microseconds", "TB/s", "copy, TB/s", "of the copy"))
    for format in options.formats:
        q = tn.mx.quantize(x, format)
        codes, scales, *tensor_scale = quantized = [on_device(array, rows) for array in q.arrays]
        decoded = on_device(q.dequantize().astype(dtype), rows)
        for name, builder, inputs, expected in (
            ("quantize", tn.mx.quantize_func, [dense, *tensor_scale], [codes, scales]),
            ("dequantize", tn.mx.dequantize_func, quantized, [decoded]),
        ):
            kernel = tvm.compile(builder(rows, k, format, dtype), target, tir_pipeline="numerics")
            report(f"{name} {format}", Conversion(kernel, inputs, expected), copy)


if __name__ == "__main__":
    main()
