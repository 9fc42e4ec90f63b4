"""Matmul rules for CPUs."""

from .rules import Columns, FewRows, ManyRows

RULES = (FewRows, Columns, ManyRows)
