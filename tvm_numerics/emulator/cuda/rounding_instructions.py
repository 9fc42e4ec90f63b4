"""The instructions on pairs of 16-bit values that stochastic rounding uses."""

from .instructions import Instruction, emulates


@emulates(r"dp2a\.lo\.u32\.u32")
def _dp2a(instruction: Instruction) -> str:
    result, a, b, c = instruction.operands
    return f"{result} = ({a} & 0xFFFF) * ({b} & 0xFF) + ({a} >> 16) * ({b} >> 8 & 0xFF) + {c};"


@emulates(r"(min|max)\.NaN\.(b?f16)x2")
def _extremes(instruction: Instruction, name: str, element: str) -> str:
    """Codes order as their values do once negative ones are inverted; -0 is then below 0."""
    result, a, b = instruction.operands
    infinity, relation = (0x7F80 if element == "bf16" else 0x7C00), "<" if name == "min" else ">"
    return (
        "auto rank = [](uint16_t x) { return x & 0x8000 ? -1 - (x & 0x7FFF) : x; };"
        "auto pick = [&](uint16_t x, uint16_t y) -> uint32_t {"
        f"  if ((x & 0x7FFF) > {infinity} || (y & 0x7FFF) > {infinity}) return 0x7FFF;"
        f"  return rank(x) {relation} rank(y) ? x : y; }};"
        f"{result} = pick({a}, {b}) | pick({a} >> 16, {b} >> 16) << 16;"
    )
