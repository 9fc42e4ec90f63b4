"""Decides how a function is compiled: by which rule and with which decisions, or why by none."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from ..expressions.script import nodes_in
from ..targets import as_target
from .analysis import analyze
from .catalog import RULES
from .general import general_schedule
from .problem import Declined
from .records import fastest_first, shipped_records, users_records
from .rule import Decisions, Rule, noted_decisions


@dataclass(frozen=True)
class Choice:
    """What `tir_pipeline="numerics"` does with a function.

    `source` is "your records", "shipped records" or "default" for a tensorized function, and
    "general schedule" or "already scheduled" for any other. `reason` says why no rule took it.
    """

    source: str
    rule: Rule | None = None
    decisions: Decisions | None = None
    reason: str | None = None

    @property
    def tensorized(self) -> bool:
        """Whether one of our rules makes the kernel."""
        return self.rule is not None

    def __str__(self) -> str:
        if self.rule is None or self.decisions is None:
            return self.source + (f", because {self.reason}" if self.reason else "")
        listed = ", ".join(f"{name}={self.decisions[name]}" for name in self.rule.choices())
        return f"rule {self.rule.name} for {self.rule.problem}, from {self.source}: {listed}"


def rules_for(func: Any, target: Any) -> list[Rule]:
    """The rules that take a function, the preferred one first. Raises Declined if none does."""
    if not RULES.get(target.kind.name):
        raise Declined(f"there are rules for {', '.join(RULES)}, not for {target.kind.name}")
    matmul, rules = analyze(func), []
    for kind in RULES[target.kind.name]:
        try:
            rules.append(kind(matmul, target))
        except Declined as declined:
            last_refusal = declined
    if not rules:
        raise last_refusal
    return rules


def explain(func: Any, target: Any) -> Choice:
    """How `tvm.compile(func, target, tir_pipeline="numerics")` would schedule a PrimFunc."""
    if not isinstance(func, tirx.PrimFunc):
        raise TypeError(f"func must be a PrimFunc, not {type(func).__name__}")
    target = as_target(target)
    if _is_scheduled(func):
        return Choice("already scheduled")
    try:
        rules = rules_for(func, target)
    except Declined as declined:
        return Choice("general schedule", reason=str(declined))
    first, by_name = rules[0], {rule.name: rule for rule in rules}
    noted = noted_decisions(func)
    for source, recorded in (
        ("your records", [noted] if noted else fastest_first(users_records(first.problem))),
        ("shipped records", fastest_first(shipped_records(first.problem))),
    ):
        # Functions that share a record can differ in their epilogue, and so in what fits them.
        for name, decisions in recorded:
            if (rule := by_name.get(name)) and not rule.fault(rule.completed(decisions)):
                return Choice(source, rule, rule.completed(decisions))
    return Choice("default", first, first.default())


def schedule(func: Any, target: Any) -> Any:
    """The scheduled PrimFunc, as `tir_pipeline="numerics"` goes on to lower it."""
    choice = explain(func, target)
    if choice.rule is not None and choice.decisions is not None:
        return choice.rule.kernel(choice.decisions).with_attr("tirx.is_scheduled", True)
    return general_schedule(func, as_target(target)) if choice.reason else func


def _is_scheduled(func: Any) -> bool:
    if func.attrs.get("tirx.is_scheduled") or not nodes_in(func.body, s_tir.SBlock):
        return True
    if any(loop.kind != tirx.ForKind.SERIAL for loop in nodes_in(func.body, tirx.For)):
        return True
    return any(attr.attr_key == "thread_extent" for attr in nodes_in(func.body, tirx.AttrStmt))
