"""The benchmark's report, on made-up times. Only its measuring needs a GPU."""

import json
from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import pytest


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    return import_module("tables")


def timed(**microseconds):
    return {
        name: {"microseconds": time, "host_microseconds": 9, "error": 1e-3}
        for name, time in microseconds.items()
    }


@pytest.mark.parametrize(
    ("suite", "peer", "line"),
    [
        ("mxfp4", "Humming", "| **mean speed, repacked** |" + " **4.00** |" * 6),
        ("mxfp8", "read only", "| 28672 x 4096 | 2.0 / 4.0 | 2.0 / 4.0 | 2.0 / 4.0 |"),
        ("dense", "cuBLAS", "| **mean speed** | **2.00** |"),
        ("8-bit", "cuBLAS", "| int8 | 4096 | 2.0 | 4.0 |  |  |"),
        ("dynamic", "cuBLAS", "| **mean speed, dynamic** |  |" + " **0.80** |" * 7),
        ("wide", "cuBLAS", "| **mean speed** |  |" + " **2.00** |" * 5),
    ],
)
def test_each_suite_from_a_saved_file(tables, suite, peer, line, tmp_path):
    others = {"ours, repacked": 1, "stock TVM": 8, "read only": 0.5} if suite == "mxfp4" else {}
    others |= {"ours, dynamic M": 5} if suite == "dynamic" else {}
    result = timed(**{"tvm-numerics": 2, "cuBLAS": 6} | others | {peer: 4})
    path = tmp_path / "results.json"
    path.write_text(json.dumps([asdict(case) | result for case in tables.SUITES[suite]]))
    assert line in str(tables.Report(suite, tables.load(path))).splitlines()
