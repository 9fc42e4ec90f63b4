"""Finds the best measured decisions for a problem, in a user's database or the shipped ones."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from statistics import median
from typing import Any

from tvm.s_tir import meta_schedule as ms

from ..targets import as_target
from .catalog import RULES
from .grouped import find_matmul
from .problem import Declined
from .rule import PROBLEM_KEY, Decisions, Rule, decisions_in

TUNE_LOGS = Path(__file__).parent.parent / "tune_logs"
RECORDS_FILE, WORKLOADS_FILE = "database_tuning_record.json", "database_workload.json"
FAILED_SECONDS = 1e10  # MetaSchedule's time for a failed trial
_REMEMBERED = 2**15  # records: compiling a model goes through all of them for each kernel
_PROBLEM_IN_LINE = re.compile(rf'"\\"([^"]*)\\""\],\["{re.escape(PROBLEM_KEY)}"')


class SkippedRecordWarning(UserWarning):
    """A tuning record cannot be read or replayed, and is left where it is."""


@lru_cache(maxsize=_REMEMBERED)
def recorded_problem(record: Any) -> str | None:
    """The problem that one of our records was measured on; None for anybody else's record."""
    return next((str(note) for key, note in _notes(record.trace) if key == PROBLEM_KEY), None)


@lru_cache(maxsize=_REMEMBERED)
def recorded_decisions(record: Any) -> tuple[str, Decisions] | None:
    """The rule's name and the decisions of one of our records."""
    return decisions_in(dict(_notes(record.trace)))


def _notes(trace: Any) -> Iterator[tuple[str, Any]]:
    """The annotations that replaying a trace would make."""
    drawn = {}
    for step in trace.insts:
        if (kind := step.kind.name) == "SampleCategorical":
            drawn[step.outputs[0]] = step.attrs[0][int(trace.get_decision(step))]
        elif kind == "Annotate":
            yield str(step.attrs[0]), drawn.get(step.inputs[1], step.inputs[1])


def seconds_of(record: Any) -> float:
    """A record's time."""
    return median(float(seconds) for seconds in record.run_secs or [FAILED_SECONDS])


def fastest_first(records: Iterable[Any]) -> Iterator[tuple[str, Decisions]]:
    """The rule's name and the decisions of each of our records that ran."""
    for record in sorted(records, key=seconds_of):
        if seconds_of(record) < FAILED_SECONDS and (noted := recorded_decisions(record)):
            yield noted


def records_by_problem(database: Any) -> dict[str, list[Any]]:
    """Those of a database's records that are ours."""
    found: dict[str, list[Any]] = {}
    for record in database.get_all_tuning_records():
        if problem := recorded_problem(record):
            found.setdefault(problem, []).append(record)
    return found


def users_records(problem: str) -> list[Any]:
    """A problem's records in the database of an enclosing `with db:`."""
    database = ms.Database.current()
    records = {} if database is None else records_by_problem(database)
    return list(filter(replays, records.get(problem, ())))


def replays(record: Any) -> bool:
    """Whether this release has the rule and the decisions of a record of ours. Warns if not."""
    noted = recorded_decisions(record)
    if noted is None or record.target is None:
        reason: str | None = "it names no rule or no target"
    elif noted[0] not in (kind.name for kind in RULES.get(record.target.kind.name, ())):
        reason = f"there is no rule {noted[0]}"
    else:
        rule = _rule_for(record.workload, str(record.target), noted[0])
        # Shipped records of several row counts share a workload, which then says nothing of them.
        is_own = rule is not None and rule.problem == recorded_problem(record)
        reason = rule.misfit(noted[1]) if rule and is_own else None
    if reason:
        message = f"skipped a tuning record for {recorded_problem(record)}: {reason}"
        warnings.warn(message, SkippedRecordWarning, stacklevel=2)
    return reason is None


@lru_cache(maxsize=8)
def _rule_for(workload: Any, target_json: str, name: str) -> Rule | None:
    target = as_target(target_json)
    for kind in RULES[target.kind.name]:
        if kind.name == name:
            with suppress(Declined):
                return kind(find_matmul(workload.mod["main"]), target)
    return None


def shipped_problems() -> list[str]:
    """The problems for which records come with the package."""
    texts = (path.read_text() for path in sorted(TUNE_LOGS.glob(f"*/{RECORDS_FILE}")))
    return [problem for text in texts for problem in _PROBLEM_IN_LINE.findall(text)]


def shipped_records(problem: str) -> Iterator[Any]:
    """A problem's records among those that come with the package.

    A JSONDatabase would rebuild the function of every other record too, on each program's start.
    """
    for path in sorted(TUNE_LOGS.glob(f"*/{RECORDS_FILE}")):
        for line in path.read_text().splitlines():
            if problem in line:
                number, record = json.loads(line)
                workloads = path.with_name(WORKLOADS_FILE).read_text().splitlines()
                workload = ms.database.Workload.from_json(json.loads(workloads[number]))
                found = ms.database.TuningRecord.from_json(record, workload)
                if recorded_problem(found) == problem:
                    yield found
