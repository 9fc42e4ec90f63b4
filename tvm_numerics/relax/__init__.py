"""Whole models: the Relax pipeline, and MX weights for Relax modules."""

from .pipeline import lower_to_functions

__all__ = ["lower_to_functions"]
