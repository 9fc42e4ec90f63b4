"""The kernel for a few rows: lanes share out K, and simd_sum adds up their parts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ...descriptions.simdgroup import SIMDGROUP_LANES
from ...expressions.metal_decode import times_scale
from ...expressions.script import Buffer, Expr, Window, named, scratch, store, unrolled, when
from ..problem import Matmul
from ..tiles import clamped, count_tiles, is_inside
from .inputs import Input, clear
from .kernel import Kernel, Place, otherwise


@dataclass(frozen=True)
class Sharing:
    """The decisions of a dot-product kernel. "a" is the operand with few rows."""

    groups: int
    rows_a: int  # of one SIMD-group
    rows_b: int
    run: int  # neighbours along K that a lane takes at a time


class DotProductKernel(Kernel):
    """Streams `b` from device memory straight into registers."""

    threadgroup_bytes = 0

    def __init__(self, matmul: Matmul, a: Input, b: Input, sharing: Sharing) -> None:
        super().__init__(matmul, a, b)
        self.sharing, self.groups = sharing, sharing.groups
        self.block_a, self.block_b = sharing.rows_a, sharing.groups * sharing.rows_b

    @property
    def registers(self) -> int:
        sharing = self.sharing
        return sharing.rows_a * (sharing.rows_b + sharing.run) + sharing.run

    def _run(self, place: Place) -> None:
        rows_a, rows_b, run = self.sharing.rows_a, self.sharing.rows_b, self.sharing.run
        sums = scratch("sums", rows_a * rows_b, "float32")
        of_a, of_b = scratch("of_a", rows_a * run, "float32"), scratch("of_b", run, "float32")
        clear(Window(sums, [0]), rows_a * rows_b)
        own_b, stride = place.group * rows_b, SIMDGROUP_LANES * run
        with T.serial(count_tiles(self.matmul.k, stride)) as step:
            k = named("k_step", step) * stride + place.lane * run
            with when(is_inside(k, self.matmul.k, stride)):
                with unrolled("i", rows_a) as i:
                    row = clamped(place.first_a + i, self.matmul.a.rows, self.block_a)
                    self._read(self.a, Window(of_a, [i * run]), place, row, k)
                with unrolled("j", rows_b) as j:
                    row = clamped(place.first_b + own_b + j, self.matmul.b.rows, self.block_b)
                    self._read(self.b, Window(of_b, [0]), place, row, k)
                    with unrolled("i", rows_a) as i:
                        part = self._scaled(self._dot(Window(of_a, [i * run]), of_b), place, row, k)
                        store(sums[i * rows_b + j], sums[i * rows_b + j] + part)
        self._finish(sums, place, own_b)

    def _defers_scale(self, source: Input) -> bool:
        """Scaling a run's sum is cheaper than scaling its weights, and flushes none of them."""
        return source is self.b and source.codes is not None and source.operand.dtype == "float32"

    def _read(self, source: Input, target: Window, place: Place, row: Expr, k: Expr) -> None:
        run = self.sharing.run
        if source.codes:
            return source.decode(target, run, place.batch, row, k, not self._defers_scale(source))
        source = source.along_k()
        with unrolled("vector", run // source.width) as number:
            offset = number * source.width
            part = Window(target.buffer, [target.origin[0] + offset])
            with otherwise(
                partial(clear, part, source.width), is_inside(k + offset, source.k, run)
            ):
                source.copy_vector(part, place.batch, row, k + offset)

    def _dot(self, of_a: Window, of_b: Buffer) -> Expr:
        terms = [of_a[i] * of_b[i] for i in range(self.sharing.run)]
        return named("part", T.Bind(sum(terms[1:], terms[0])))

    def _scaled(self, part: Expr, place: Place, row: Expr, k: Expr) -> Expr:
        if not (self.b.codes and self._defers_scale(self.b)):
            return part
        scale = self.b.at(self.b.codes.scales, place.batch, row, k)
        return times_scale(part, self.b.codes.fmt.scale, scale)

    def _finish(self, sums: Buffer, place: Place, own_b: Expr) -> None:
        """Lane n keeps sum n, so that the epilogue is emitted and run only once."""
        rows_b, count = self.sharing.rows_b, int(sums.shape[0])
        own = scratch("own", 1, "float32")[0]
        with unrolled("number", count) as number:
            store(sums[number], tirx.call_extern("float32", "simd_sum", sums[number]))
            with when(place.lane == number):
                store(own, sums[number])
        with when(place.lane < count):
            self._write(place, place.lane // rows_b, own_b + place.lane % rows_b, own)
