"""The candidates that a search tries first, from the records of its problem and of near ones."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from math import inf, log
from typing import Any

from ..schedules.records import fastest_first, shipped_problems, shipped_records
from .space import Candidate, Space

_NEAR_PROBLEMS = 2
_OPERAND = re.compile(r"(\S+)\[(\d+),(\d+)\]")


def untuned_candidate(space: Space) -> Candidate:
    """The kernel that a user gets without tuning."""
    return next(_fitted(space, shipped_records(space.problem)), space.default())


def near_candidates(space: Space, records: Mapping[str, Sequence[Any]]) -> Iterator[Candidate]:
    """The best decisions of the nearest other problems, among `records` and the shipped ones."""
    others = {*records, *shipped_problems()} - {space.problem}
    distances = sorted((_distance(space.problem, other), other) for other in others)
    for distance, other in distances[:_NEAR_PROBLEMS]:
        if distance < inf and (
            best := next(_fitted(space, records.get(other) or shipped_records(other)), None)
        ):
            yield best


def _fitted(space: Space, records: Iterable[Any]) -> Iterator[Candidate]:
    return filter(None, (space.nearest(*noted) for noted in fastest_first(records)))


def _distance(problem: str, other: str) -> float:
    """Infinite unless both have the same device and types, and both or neither are grouped."""
    (kind, sizes), (other_kind, other_sizes) = _parts(problem), _parts(other)
    if kind != other_kind:
        return inf
    return sum(abs(log(max(a, 1) / max(b, 1))) for a, b in zip(sizes, other_sizes, strict=True))


def _parts(problem: str) -> tuple[list[str], list[int]]:
    device, _, product = problem.rpartition(": ")
    operands = sorted((kind, int(rows), int(k)) for kind, rows, k in _OPERAND.findall(product))
    batch, _, experts = product.partition(" x ")[0].partition(" ")
    if len(operands) != 2 or not batch.isdigit():  # a dynamic extent
        return [problem], []
    (a, rows_a, k), (b, rows_b, _) = operands
    return [device, experts, a, b], [int(batch), rows_a, rows_b, k]
