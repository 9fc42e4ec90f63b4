"""Decides how a function is compiled: by which rule and with which decisions, or why by none."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from tvm import s_tir, tirx

from ..descriptions.arguments import require_type
from ..expressions.script import nodes_in
from ..targets import as_target
from .catalog import RULES
from .dispatch import DynamicRows
from .general import general_schedule
from .grouped import find_matmul
from .limits import check_extents, grid_fault, with_extent_checks
from .problem import Declined, Matmul
from .records import fastest_first, shipped_records, users_records
from .rule import Alternative, Decisions, Ranges, Rule, noted_decisions


@dataclass(frozen=True)
class Choice:
    """What `tir_pipeline="numerics"` does with a function.

    `source` is "your records", "shipped records" or "default" for a tensorized function, and
    "general schedule" or "already scheduled" for any other. `reason` says why no rule took it.
    With a dynamic number of rows, `bounded` holds the choices for up to so many rows, and this one
    is for all above those, except where one of the rule's `alternatives` is.
    """

    source: str
    rule: Rule | None = None
    decisions: Decisions | None = None
    reason: str | None = None
    bounded: tuple[tuple[int, Choice], ...] = ()
    alternatives: tuple[Alternative, ...] = ()

    @property
    def tensorized(self) -> bool:
        """Whether one of our rules makes the kernel."""
        return self.rule is not None

    def __str__(self) -> str:
        if self.rule is None or self.decisions is None:
            return self.source + (f", because {self.reason}" if self.reason else "")
        lines = [f"rule {self.rule.name} for {self.rule.problem}, {self._origin}"]
        for bound, one in self.bounded:
            lines.append(f"  rows <= {bound}: rule {one.rule and one.rule.name}, {one._origin}")
        for other in self.alternatives:
            spans = (f"{low} to {high}" if high else f"from {low}" for low, high in other.ranges)
            origin = Choice("default", self.rule, other.decisions)._origin
            lines.append(f"  rows {', '.join(spans)}: rule {self.rule.name}, {origin}")
        return "\n".join(lines)

    @property
    def _origin(self) -> str:
        assert self.rule is not None and self.decisions is not None
        listed = ", ".join(f"{name}={self.decisions[name]}" for name in self.rule.choices())
        return f"from {self.source}: {listed}"


def rules_for(func: Any, target: Any) -> list[Rule]:
    """The rules that take a function, the preferred one first. Raises Declined if none does."""
    if not RULES.get(target.kind.name):
        raise Declined(f"there are rules for {', '.join(RULES)}, not for {target.kind.name}")
    matmul = find_matmul(func)
    if any(axis.size == 0 for axis in (matmul.batch, matmul.a.rows, matmul.b.rows, matmul.k)):
        raise Declined("it has no products")
    check_extents(matmul)
    return _rules_taking(matmul, target)


def explain(func: Any, target: Any) -> Choice:
    """How `tvm.compile(func, target, tir_pipeline="numerics")` would schedule a PrimFunc."""
    require_type("func", func, tirx.PrimFunc, "a PrimFunc")
    target = as_target(target)
    if _is_scheduled(func):
        return Choice("already scheduled")
    try:
        rules = rules_for(func, target)
    except Declined as declined:
        return Choice("general schedule", reason=str(declined))
    noted = noted_decisions(func)
    choice, rows = _choose(rules, noted), DynamicRows.of(rules[0].matmul)
    if noted or rows is None:  # noted decisions ask for exactly one kernel
        return choice
    assert choice.rule is not None and choice.decisions is not None
    others = choice.rule.alternatives(choice.decisions, max(rows.bounds(target), default=0))
    return replace(
        choice, bounded=_bounded_choices(rows, target, choice), alternatives=tuple(others)
    )


def schedule(func: Any, target: Any) -> Any:
    """The scheduled PrimFunc, as `tir_pipeline="numerics"` goes on to lower it."""
    choice = explain(func, target)
    if choice.rule is None and not choice.reason:
        return func
    func = _dispatched(choice) if choice.rule else general_schedule(func, as_target(target))
    if fault := grid_fault(func):
        raise ValueError(f"the function is too large for one launch: {fault}")
    return func


def _dispatched(choice: Choice) -> Any:
    assert choice.rule is not None
    kernel, matmul = _kernel(choice), choice.rule.matmul
    others: list[tuple[Ranges, Any]] = [([(1, end)], _kernel(one)) for end, one in choice.bounded]
    others += [(one.ranges, choice.rule.kernel(one.decisions)) for one in choice.alternatives]
    if others and (rows := DynamicRows.of(matmul)):
        kernel = rows.branch(others, kernel)
    return with_extent_checks(kernel, matmul).with_attr("tirx.is_scheduled", True)


def _kernel(choice: Choice) -> Any:
    assert choice.rule is not None and choice.decisions is not None
    return choice.rule.kernel(choice.decisions)


def _rules_taking(matmul: Matmul, target: Any) -> list[Rule]:
    rules = []
    for kind in RULES[target.kind.name]:
        try:
            rules.append(kind(matmul, target))
        except Declined as declined:
            last_refusal = declined
    if not rules:
        raise last_refusal
    return sorted(rules, key=lambda rule: not rule.goes_first)


def _choose(rules: list[Rule], noted: tuple[str, Decisions] | None = None) -> Choice:
    first = rules[0]
    for source, recorded in (
        ("your records", [noted] if noted else fastest_first(users_records(first.problem))),
        ("shipped records", fastest_first(shipped_records(first.problem))),
    ):
        # Functions that share a record can differ in their epilogue, and so in what fits them.
        for name, decisions in recorded:
            if choice := _fitting(rules, source, name, decisions):
                return choice
    return Choice("default", first, first.default())


def _fitting(rules: list[Rule], source: str, name: str, decisions: Decisions) -> Choice | None:
    """The named rule with these decisions, if it is among `rules` and they are valid for it."""
    for rule in rules:
        if rule.name == name:
            completed = rule.completed(decisions)
            if not (rule.misfit(completed) or rule.fault(completed)):
                return Choice(source, rule, completed)
    return None


def _bounded_choices(
    rows: DynamicRows, target: Any, above: Choice
) -> tuple[tuple[int, Choice], ...]:
    """For each bound, what the static problem of that size gets, unless the next range has it."""
    found: list[tuple[int, Choice]] = []
    for bound in reversed(rows.bounds(target)):
        with suppress(Declined):
            rules = _rules_taking(rows.up_to(bound), target)
            static = _choose(_rules_taking(rows.fixed_at(bound), target))
            assert static.rule is not None and static.decisions is not None
            choice = _fitting(rules, static.source, static.rule.name, static.decisions)
            choice = choice or _choose(rules)
            if not _serves_too(above, choice):
                found.append((bound, above := choice))
    return tuple(reversed(found))


def _serves_too(wider: Choice, narrower: Choice) -> bool:
    """Whether a second kernel would gain nothing."""
    assert narrower.rule is not None
    is_alike = type(wider.rule) is type(narrower.rule) and wider.decisions == narrower.decisions
    return is_alike and not narrower.rule.fits_tiles_to_rows


def _is_scheduled(func: Any) -> bool:
    if func.attrs.get("tirx.is_scheduled") or not nodes_in(func.body, s_tir.SBlock):
        return True
    if any(loop.kind != tirx.ForKind.SERIAL for loop in nodes_in(func.body, tirx.For)):
        return True
    return any(attr.attr_key == "thread_extent" for attr in nodes_in(func.body, tirx.AttrStmt))
