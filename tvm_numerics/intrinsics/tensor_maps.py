"""A tensor's description for the copy engine (TMA), and its loads and stores of one box."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx
from tvm.script.ir_builder import tirx as T

from ..expressions.script import Expr, dtype_of, item_bytes, named

ALIGNMENT = 16  # of the start and of every stride, in bytes
_SWIZZLE_MODES = {32: 1, 64: 2, 128: 3}  # by the box's width in bytes
_FETCH_128_BYTES_INTO_L2 = 2  # 256 cost 15% on an H100 where rows are not multiples of 128
_TFLOAT32 = 11  # in CUtensorMapDataType


@dataclass(frozen=True, eq=False)
class TensorMap:
    """An encoded tensor. A corner is (along, across, batch). One thread issues each copy."""

    handle: Expr
    rank: int

    @classmethod
    def encode(
        cls,
        name: str,
        first: Expr,
        extents: Sequence[Expr],
        strides: Sequence[Expr],
        box: tuple[Expr, int],
        rounds_to_tf32: bool = False,
    ) -> TensorMap:
        """On the host: describe boxes of (lines, width), swizzled over their width.

        The contiguous axis comes first in `extents`; `strides` has the others', in elements.
        """
        (lines, width), rank, size = box, len(extents), item_bytes(dtype_of(first))
        handle = T.Bind(T.tvm_stack_alloca("tensormap", 1), var=T.handle("tensormap"))
        T.evaluate(
            T.call_packed(
                "runtime.cuTensorMapEncodeTiled",
                named(name, handle),
                "float32" if rounds_to_tf32 else f"uint{8 * size}",
                rank,
                tirx.address_of(first),
                *(tirx.convert(extent).astype("int64") for extent in extents),
                *(stride.astype("int64") * size for stride in strides),
                *(width, lines, 1, 1, 1)[:rank],
                *[1] * rank,  # every element of the box
                0,  # not interleaved
                _SWIZZLE_MODES[width * size],
                _FETCH_128_BYTES_INTO_L2,
                0,  # zeros beyond the edges
                *[_TFLOAT32] * rounds_to_tf32,
            )
        )
        return cls(handle, rank)

    def prefetch(self) -> None:
        """Fetch the description ahead of its first use."""
        T.evaluate(T.ptx["prefetch.tensormap"](tirx.address_of(self.handle)))

    def load(self, target: Expr, corner: tuple[Expr, ...], barrier: Expr, blocks: int) -> None:
        """Copy a box to one place in `blocks` blocks, and count its bytes on their barriers."""
        mnemonic = (
            f"cp.async.bulk.tensor.{self.rank}d.shared::cluster.global.mbarrier::complete_tx::bytes"
        )
        mask = [tirx.const((1 << blocks) - 1, "uint16")] if blocks > 1 else []
        instruction = T.ptx[mnemonic + ".multicast::cluster" * len(mask)]
        T.evaluate(instruction(tirx.address_of(target), *self._operands(corner), barrier, *mask))

    def store(self, source: Expr, corner: tuple[Expr, ...]) -> None:
        """Copy a box out of shared memory, as a group of its own. Edges are clipped."""
        instruction = T.ptx[f"cp.async.bulk.tensor.{self.rank}d.global.shared::cta.bulk_group"]
        T.evaluate(instruction(*self._operands(corner), tirx.address_of(source)))
        T.evaluate(T.ptx["cp.async.bulk.commit_group"]())

    def _operands(self, corner: tuple[Expr, ...]) -> list[Expr]:
        indices = [tirx.convert(index).astype("int32") for index in corner[: self.rank]]
        return [tirx.address_of(self.handle), *indices]
