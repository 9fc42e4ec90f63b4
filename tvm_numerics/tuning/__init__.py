"""Searches the rules' decisions, and keeps the results as MetaSchedule's records."""

from .database import open_records
from .run import tune

__all__ = ["open_records", "tune"]
