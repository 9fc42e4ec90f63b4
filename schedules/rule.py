"""A rule: a family of kernels for one matmul, told apart by a few integer decisions.

The decisions are sampled and noted on the function's root block, so the untuned default, a
replayed record and a tuning candidate differ in those numbers only.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from tvm import s_tir

from .grouped import GroupedMatmul
from .problem import Declined, Matmul, Operand

Decisions = Mapping[str, int]

Ranges = Sequence[tuple[int, int | None]]  # both ends count, and None is no end

RECORD_VERSION = 1
VERSION_KEY = "numerics.version"
PROBLEM_KEY = "numerics.problem"
RULE_KEY = "numerics.rule"
_DECISION_PREFIX = "numerics.decision."


@dataclass(frozen=True)
class Alternative:
    """Other decisions, for some numbers of dynamic rows."""

    decisions: Decisions
    ranges: Ranges


class Rule(ABC):
    """Constructed for a matmul and a target; raises Declined if it does not apply to them."""

    name: ClassVar[str]
    takes_groups: ClassVar[bool] = False
    fits_tiles_to_rows: ClassVar[bool] = False  # so fewer rows get another kernel, decisions alike

    def __init__(self, matmul: Matmul, target: Any) -> None:
        if isinstance(matmul, GroupedMatmul) and not self.takes_groups:
            raise Declined(f"rule {self.name} takes no grouped matmul on {target.kind.name}")
        self.matmul = matmul
        self.target = target

    @property
    @abstractmethod
    def device(self) -> str:
        """The hardware to which this rule's records apply."""

    @abstractmethod
    def choices(self) -> Mapping[str, Sequence[int]]:
        """The values that each decision can take."""

    @abstractmethod
    def default(self) -> Decisions:
        """The decisions for a matmul that nobody tuned."""

    @abstractmethod
    def fault(self, decisions: Decisions) -> str | None:
        """Why these decisions give no valid kernel, or None if they do."""

    @abstractmethod
    def kernel(self, decisions: Decisions) -> Any:
        """The tensorized PrimFunc."""

    def completed(self, decisions: Decisions) -> Decisions:
        """A record's decisions. One that was added since takes its first value, the old way."""
        return {name: decisions.get(name, values[0]) for name, values in self.choices().items()}

    def misfit(self, decisions: Decisions) -> str | None:
        """Which of a record's decisions this rule does not offer, or None if it offers all."""
        choices = self.choices()
        strange = [f"{n}={v}" for n, v in decisions.items() if v not in choices.get(n, ())]
        return f"rule {self.name} has no {', '.join(strange)}" if strange else None

    @property
    def goes_first(self) -> bool:
        """Whether this rule is preferred for the matmul even to those that are listed before it."""
        return False

    def alternatives(self, decisions: Decisions, above: int) -> Sequence[Alternative]:
        """For more than so many dynamic rows: where other kernels beat that of `decisions`."""
        return ()

    def can_rival(self, preferred: Any) -> bool:
        """Whether this rule deserves trials beside the one that is preferred for the matmul."""
        return True

    def is_promising(self, decisions: Decisions) -> bool:
        """Whether valid decisions deserve a tuning trial."""
        return True

    def modelled_cycles(self, decisions: Decisions) -> float | None:
        """A rough run time that compares with other rules' on the target; None without a model."""
        return None

    def features(self, decisions: Decisions) -> list[float]:
        """What the cost model sees of a candidate."""
        return [float(decisions[name]) for name in self.choices()]

    @cached_property
    def problem(self) -> str:
        """The key of tuning records: all that shapes the main loop, and no more.

        Names, operand order and the epilogue are left out, so equivalent functions share records.
        """
        matmul = self.matmul

        def describe(operand: Operand) -> str:
            if operand.quantized:
                storage = f"{operand.quantized.fmt.name}>{operand.dtype}"
            elif matmul.is_contiguous(operand.value, matmul.k):
                storage = operand.dtype
            else:
                is_transposed = matmul.runs_along_rows(operand)
                storage = operand.dtype + (".T" if is_transposed else ".gathered")
            return f"{storage}[{operand.rows.size},{matmul.k.size}]"

        operands = " x ".join(sorted(map(describe, (matmul.a, matmul.b))))
        batch = f"{matmul.batch.size}{' experts' * isinstance(matmul, GroupedMatmul)}"
        return f"{self.device}: {batch} x {operands}".replace("None", "?")

    def sample(self, sch: s_tir.Schedule, decisions: Decisions | None = None) -> None:
        """Sample decisions, or replay given ones, into a schedule of the function."""
        root = sch.get_sblock("root")
        sch.annotate(root, VERSION_KEY, RECORD_VERSION)
        sch.annotate(root, PROBLEM_KEY, self.problem)
        sch.annotate(root, RULE_KEY, self.name)
        default = self.default()
        for name, values in self.choices().items():
            # The search starts out near the default.
            center = values.index(default[name])
            weights = [0.5 ** abs(number - center) for number in range(len(values))]
            choice = sch.sample_categorical(
                list(values),
                [weight / sum(weights) for weight in weights],
                None if decisions is None else values.index(decisions[name]),
            )
            sch.annotate(root, _DECISION_PREFIX + name, choice)


def noted_decisions(func: Any) -> tuple[str, Decisions] | None:
    """The rule's name and the decisions that `Rule.sample` left on a function, if any."""
    is_block = isinstance(func.body, s_tir.SBlockRealize)
    return decisions_in(func.body.block.annotations if is_block else {})


def decisions_in(notes: Mapping[str, Any]) -> tuple[str, Decisions] | None:
    """The rule's name and the decisions among a root block's annotations, if any."""
    if RULE_KEY not in notes:
        return None
    if int(notes[VERSION_KEY]) != RECORD_VERSION:
        raise ValueError(
            f"a tuning record has format version {int(notes[VERSION_KEY])}, and this release reads "
            f"version {RECORD_VERSION}; upgrade tvm-numerics"
        )
    return str(notes[RULE_KEY]), {
        key.removeprefix(_DECISION_PREFIX): int(value)
        for key, value in notes.items()
        if key.startswith(_DECISION_PREFIX)
    }
