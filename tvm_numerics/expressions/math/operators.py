"""The algorithms as TIR operators.

A function stays one call while it is scheduled, vectorised and simplified. TVM's LowerIntrin, the
last pass of every pipeline, then asks for the code of its target.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import tvm
from tvm import tirx

from ..script import Expr, dtype_of
from . import floats, integers, powers, warps
from .cuda import Cuda
from .llvm import Llvm
from .machine import Machine, WarpMachine, element_type, lane_count, lane_of
from .metal import Metal
from .rocm import Rocm

Algorithm = Callable[..., Expr]

_MACHINES: dict[str, type[Machine]] = {"cuda": Cuda, "llvm": Llvm, "metal": Metal, "rocm": Rocm}
_PURE: dict[str, Algorithm] = {
    "atan2": floats.atan2,
    "cube": powers.cube,
    "dp4a": integers.dp4a,
    "erf": floats.erf,
    "exp": floats.exp,
    "expm1": floats.expm1,
    "find_first_set": integers.find_first_set,
    "fmod": floats.fmod,
    "hypot": floats.hypot,
    "integer_mod_floor": integers.mod_floor,
    "integer_powi": integers.powi,
    "leading_zeros": integers.leading_zeros,
    "log1p": floats.log1p,
    "max": floats.maximum,
    "min": floats.minimum,
    "mod_floor": floats.mod_floor,
    "mulhi": integers.mulhi,
    "nearest_bfloat16": floats.nearest_bfloat16,
    "powf": powers.powf,
    "powi": powers.powi,
    "recip": floats.recip,
    "rhypot": floats.rhypot,
    "sigmoid": floats.sigmoid,
    "square": powers.square,
    "tanh": floats.tanh,
    "to_degrees": floats.to_degrees,
    "to_radians": floats.to_radians,
    "trailing_zeros": integers.trailing_zeros,
}
_COLLECTIVE: dict[str, Algorithm] = {
    f"warp_{kind}_{operation}": partial(warps.across_warp, kind, operation)
    for kind, operation in product(warps.KINDS, warps.OPERATIONS)
}
_PREFIX = "tirx.numerics_"


def call(name: str, dtype: str, *arguments: Expr) -> Expr:
    """A call of an operator. One with attributes is printed as TVMScript that parses again."""
    return tirx.call_intrin(dtype, _PREFIX + name, *arguments, attrs={})


def _lower(name: str, algorithm: Algorithm, kind: type[Machine], node: Expr) -> Expr:
    lanes = lane_count(node)
    m = kind(lanes if kind.has_vectors else 1)
    if name in _COLLECTIVE and isinstance(m, WarpMachine):
        _check_lanes(node.args[1:], m.width)
    arguments = [m.let(_exactly(m, argument)) for argument in node.args]
    is_narrow = element_type(node).endswith("float16")  # only min and max are called so
    if is_narrow and (packed := m.packed_extreme(name, *arguments)) is not None:
        return m.finished(packed)

    def applied(values: Sequence[Expr]) -> Expr:
        if is_narrow:
            values = [m.let(m.cast(value, "float32")) for value in values]
        return m.cast(algorithm(m, *values), element_type(node))

    if m.lanes == lanes:
        return m.finished(applied(arguments))
    each = [[m.let(lane_of(value, lane)) for value in arguments] for lane in range(lanes)]
    return m.finished(m.joined([m.let(applied(values)) for values in each]))


def _check_lanes(counts: Sequence[Expr], width: int) -> None:
    for count in counts:
        if isinstance(count, tirx.IntImm) and int(count) > width:
            raise ValueError(f"lanes={int(count)} is more than this target's warps have: {width}")


def _exactly(m: Machine, argument: Expr) -> Expr:
    """A float32 constant in a form that the target's printer does not round."""
    scalar = argument.value if isinstance(argument, tirx.Broadcast) else argument
    is_constant = isinstance(scalar, tirx.FloatImm) and dtype_of(scalar) == "float32"
    return m.constant(scalar.value) if is_constant else argument


def _refuse(name: str, _: Expr) -> Expr:
    raise ValueError(f"tn.math has {name} for {', '.join(_MACHINES)}, and not for this target")


for _name, _algorithm in (_PURE | _COLLECTIVE).items():
    _effect = tirx.CallEffectKind.Pure if _name in _PURE else tirx.CallEffectKind.Opaque
    tvm.ir.register_op_attr(_PREFIX + _name, "TCallEffectKind", _effect.value)
    tvm.ir.register_op_attr(_PREFIX + _name, "TVectorizable", True)
    tirx.register_intrin_lowering(_PREFIX + _name, "default", f=partial(_refuse, _name))
    for _target, _kind in _MACHINES.items():
        _lowering = partial(_lower, _name, _algorithm, _kind)
        tirx.register_intrin_lowering(_PREFIX + _name, _target, f=_lowering)
