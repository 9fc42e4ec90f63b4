"""Searches the rules' decisions, and keeps the results as MetaSchedule's records."""

from ..schedules.records import SkippedRecordWarning
from .database import open_records
from .options import meta_schedule_options
from .plugins import DropUnfit, MatmulRule, MoveDecisions
from .run import tune

__all__ = [
    "DropUnfit",
    "MatmulRule",
    "MoveDecisions",
    "SkippedRecordWarning",
    "meta_schedule_options",
    "open_records",
    "tune",
]
