"""The integer algorithms. What may wrap is computed unsigned, where C defines it."""

from tvm import tirx

from ..script import Expr
from .machine import Machine, element_type


def mulhi(m: Machine, a: Expr, b: Expr) -> Expr:
    return m.high_product(a, b)


def leading_zeros(m: Machine, x: Expr) -> Expr:
    return m.zeros(_unsigned(m, x), leading=True)


def trailing_zeros(m: Machine, x: Expr) -> Expr:
    return m.zeros(_unsigned(m, x), leading=False)


def find_first_set(m: Machine, x: Expr) -> Expr:
    return m.select(m.equal(x, 0), 0, trailing_zeros(m, x) + 1)


def mod_floor(m: Machine, x: Expr, y: Expr) -> Expr:
    # Division by 0, and of the lowest integer by -1, would trap. Division by 1 gives their 0.
    if not _is_signed(x):
        return tirx.Mod(x, m.let(tirx.max(y, m.constant(1, element_type(y)))))
    rest = m.let(tirx.Mod(x, m.select(tirx.Or(m.equal(y, 0), m.equal(y, -1)), 1, y)))
    is_on_wrong_side = tirx.And((rest ^ y) < 0, tirx.Not(m.equal(rest, 0)))
    return rest + m.select(is_on_wrong_side, y, 0)


def powi(m: Machine, x: Expr, n: Expr) -> Expr:
    """By squaring. The compiler drops the steps that a constant exponent does not need."""
    factor, exponent = _unsigned(m, x), _unsigned(m, n)
    power = m.let(m.constant(1, element_type(factor)))
    for place in range(n.ty.dtype.bits):
        bit = exponent & m.constant(1 << place, element_type(exponent))
        power = m.select(m.equal(bit, 0), power, power * factor)
        factor = m.let(factor * factor)
    result = m.cast(power, element_type(x))
    if not _is_signed(n):
        return result
    # Powers of 1 and -1 depend on the parity alone, so theirs are right already.
    is_unit = tirx.Or(m.equal(x, 1), m.equal(x, -1 if _is_signed(x) else 1))
    return m.select(tirx.Or(n >= 0, is_unit), result, 0)


def dp4a(m: Machine, a: Expr, b: Expr, total: Expr) -> Expr:
    if (native := m.dp4a(a, b, total)) is not None:
        return native

    def byte(word: Expr, number: int) -> Expr:
        top = m.cast(
            _unsigned(m, word) << m.constant(24 - 8 * number, "uint32"), element_type(word)
        )
        return m.cast(top >> m.constant(24, element_type(word)), "int32")

    first, *others = (byte(a, number) * byte(b, number) for number in range(4))
    products = _unsigned(m, sum(others, first))
    return m.cast(_unsigned(m, total) + products, element_type(total))


def _is_signed(x: Expr) -> bool:
    return element_type(x).startswith("int")


def _unsigned(m: Machine, x: Expr) -> Expr:
    return m.let(m.cast(x, f"uint{x.ty.dtype.bits}"))
