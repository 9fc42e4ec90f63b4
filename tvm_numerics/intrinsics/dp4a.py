"""The dot product of four bytes with four bytes: one instruction on CUDA, and a few elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass

from tvm import tirx

from ..descriptions.arguments import require_one_of
from ..expressions.math import dp4a
from ..expressions.script import Buffer, Expr, Window, store
from .intrinsic import Intrinsic, Parameter

BYTE_DTYPES = ("int8", "uint8")
WORD_BYTES = 4
_SCOPES = ("local", "shared", "shared.dyn", "global")


@dataclass(frozen=True)
class Dp4a(Intrinsic):
    """C[0] += A[k] B[k] for four k, in int32."""

    a_dtype: str
    b_dtype: str
    load_scope: str = "local"
    store_scope: str = "local"

    def name_parts(self) -> Sequence[str]:
        return "dp4a", self.a_dtype, self.b_dtype, self.load_scope, self.store_scope

    def parameters(self) -> Sequence[Parameter]:
        return [
            Parameter("C", (1,), "int32", self.store_scope),
            Parameter("A", (WORD_BYTES,), self.a_dtype, self.load_scope, WORD_BYTES),
            Parameter("B", (WORD_BYTES,), self.b_dtype, self.load_scope, WORD_BYTES),
        ]

    def loops(self) -> tuple[str, tuple[int, ...]]:
        return "R", (WORD_BYTES,)

    def assignment(self, buffers: Sequence[Window], indices: Sequence[Expr]) -> tuple[Expr, Expr]:
        (c, a, b), (k,) = buffers, indices
        return c[0], c[0] + a[k].astype("int32") * b[k].astype("int32")

    def implement(self, *buffers: Buffer) -> None:
        c, a, b = buffers
        word = tirx.Ramp(0, 1, WORD_BYTES)
        store(c[0], dp4a(a[word], b[word], c[0]))


def get_dp4a_intrin(
    a_dtype: str = "int8",
    b_dtype: str = "int8",
    load_scope: str = "local",
    store_scope: str = "local",
) -> str:
    """The name of a TensorIntrin, for any target, that replaces a reduction loop of four steps.

    Its body is `C[...] += int32(A[..., k]) * int32(B[..., k])`, and k starts at a multiple of four.
    """
    require_one_of("a_dtype", a_dtype, BYTE_DTYPES)
    require_one_of("b_dtype", b_dtype, BYTE_DTYPES)
    require_one_of("load_scope", load_scope, _SCOPES)
    require_one_of("store_scope", store_scope, _SCOPES)
    return Dp4a(a_dtype, b_dtype, load_scope, store_scope).register()
