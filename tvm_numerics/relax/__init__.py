"""Whole models: the Relax pipeline, and MX weights for Relax modules."""

from .mx_op import MxLinear, mx_linear
from .parameters import load_parameters
from .pipeline import lower_to_functions
from .weights import QuantizeWeights

__all__ = ["MxLinear", "QuantizeWeights", "load_parameters", "lower_to_functions", "mx_linear"]
