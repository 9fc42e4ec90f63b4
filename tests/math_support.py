"""What the tests of tn.math share. The oracles are those of the script that prints the table."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest

accuracy = SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parent.parent / "benchmarks" / "math_accuracy.py"))
)

GPUS = ["emulated-cuda", "emulated-metal", pytest.param("cuda", marks=pytest.mark.gpu)]
PLACES = ["cpu", *GPUS]
