"""The table that closes a tuning run."""

from collections.abc import Iterator, Sequence
from math import inf

from .search import Search

_HEADINGS = "problem", "trials", "failed", "default us", "best us", "speedup"


def summary(searches: Sequence[Search]) -> Iterator[str]:
    """A row for each problem, then the first error of each that had one."""
    rows = [_HEADINGS, *map(_row, searches)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for name, *numbers in rows:
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, numbers, widths[1:])])
    for search in searches:
        if search.errors:
            cause = search.errors[0].strip().rpartition("\n")[2]
            yield f"A trial of {search.space.problem} failed: {cause}"


def _row(search: Search) -> tuple[str, ...]:
    default, best = search.times.get(search.untuned, inf), search.best_seconds
    times = (f"{seconds * 1e6:.2f}" if seconds < inf else "-" for seconds in (default, best))
    speedup = f"{default / best:.2f}" if default < inf else "-"
    return search.space.problem, str(search.finished), str(len(search.errors)), *times, speedup
