"""Searches the rules' decisions, and keeps the results as MetaSchedule's records."""

from ..schedules.records import SkippedRecordWarning
from .database import open_records
from .plugins import DropUnfit, MatmulRule, MoveDecisions, meta_schedule_options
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
