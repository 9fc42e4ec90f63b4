"""Markdown tables, whole or a row at a time."""

from collections.abc import Iterable, Sequence


def row(*cells: object) -> str:
    """Floats are times, and get one decimal."""
    return f"| {' | '.join(f'{x:.1f}' if isinstance(x, float) else str(x) for x in cells)} |"


def heading(*titles: object) -> str:
    return row(*titles) + "\n" + row(*["---"] * len(titles))


def table(titles: Sequence[object], rows: Iterable[Sequence[object]]) -> list[str]:
    """Its lines, and an empty one."""
    return [heading(*titles), *(row(*cells) for cells in rows), ""]
