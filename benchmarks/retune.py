"""Tunes the benchmark's matmuls on this machine's GPU, and writes the records that ship.

python benchmarks/retune.py tune_logs/nvidia-h100 [--seconds 240] [--only 64x10240x8192 'mxfp8' ...]
python benchmarks/retune.py scratch --only wide 5x512x4096:mxfp4

Shapes for which no record ships need a folder outside tune_logs/. The closing table compares each
best time with the untuned one. The folder is rewritten at each improvement, so the run
may be stopped at any time.
"""

import argparse
import json
import re
import shlex
import subprocess
from base64 import b64decode, b64encode
from contextlib import closing
from dataclasses import replace
from fnmatch import fnmatch
from importlib.metadata import version
from math import inf
from pathlib import Path
from time import monotonic

import tvm
import tvm_ffi
from cases import REPACKED, SUITES, TUNED, Case
from tvm.s_tir import meta_schedule as ms

from tvm_numerics.schedules.records import (
    RECORDS_FILE,
    WORKLOADS_FILE,
    recorded_decisions,
    recorded_problem,
)
from tvm_numerics.schedules.selection import rules_for
from tvm_numerics.tuning.database import Records
from tvm_numerics.tuning.measuring import Bench
from tvm_numerics.tuning.search import Search
from tvm_numerics.tuning.space import Space
from tvm_numerics.tuning.summary import summary
from tvm_numerics.tuning.trials import Trial, run_trials


def trials_for(case: Case) -> int:
    """Large matmuls have few good tilings."""
    has_few_rows = case.experts or (case.m <= 16 and "mxfp4" in str(case.weight))
    return 48 if has_few_rows else 32 if case.m <= 1024 else 16


def with_shared_nodes(mod: tvm.IRModule) -> tvm.IRModule:
    """An equal module that is stored in a fraction of the space: a decode repeats itself a lot."""
    seen: dict[int, list] = {}

    def shared(node):
        alike = seen.setdefault(tvm_ffi.structural_hash(node), [])
        alike.append(node)
        return next(other for other in alike if tvm_ffi.structural_equal(other, node))

    body = tvm_ffi.structural_map(mod["main"].body, ((tvm.ir.Expr, tvm.ir.PrimType), shared))
    return tvm.IRModule({"main": mod["main"].with_body(body)})


def workload_line(mod: tvm.IRModule) -> str:
    """Its hash, and in base64 the length and the text of the module's JSON, here not indented."""
    digest, encoded = ms.database.Workload(with_shared_nodes(mod)).as_json()
    text = compact(json.loads(b64decode(encoded)[8:])).encode()
    return compact([digest, b64encode(len(text).to_bytes(8, "little") + text).decode()])


def compact(entry) -> str:
    return json.dumps(entry, separators=(",", ":"))


class Shipped:
    """A folder that holds one record for each problem, and says where each was measured.

    Workloads are ten times the size of records, so the row counts of a layer share the layer's
    function of a dynamic M. A record's problem and arguments still give its own M.
    """

    def __init__(self, folder: Path, cases: dict[str, Case], origin: dict) -> None:
        self.folder, self.cases, self.origin = folder, cases, origin
        self.records = {recorded_problem(r): r for r in Records(folder).get_all_tuning_records()}
        self.entries = {problem: record.as_json() for problem, record in self.records.items()}
        self.workloads: dict[Case | str, str] = {}
        self.earlier = self._earlier_runs()

    def put(self, problem: str, record) -> None:
        self.records[problem], self.entries[problem] = record, record.as_json()
        self.earlier.pop(problem, None)
        numbers: dict[str, int] = {}
        lines = [
            compact([numbers.setdefault(self._workload(one), len(numbers)), self.entries[one]])
            for one in sorted(self.entries)
        ]
        texts = {
            WORKLOADS_FILE: "\n".join(numbers),
            RECORDS_FILE: "\n".join(lines),
            "origin.json": json.dumps(self._origins(), indent=1),
        }
        for name, text in texts.items():
            (self.folder / f"{name}.new").write_text(text + "\n")
        for name in texts:
            (self.folder / f"{name}.new").replace(self.folder / name)

    def _workload(self, problem: str) -> str:
        layer = replace(self.cases[problem], m="m") if problem in self.cases else None
        if (key := layer or problem) not in self.workloads:
            func = layer.func() if layer else self.records[problem].workload.mod["main"]
            self.workloads[key] = workload_line(tvm.IRModule({"main": func}))
        return self.workloads[key]

    def _earlier_runs(self) -> dict[str, dict]:
        """The run that each stored record comes from."""
        if not self.records:
            return {}
        latest = json.loads((self.folder / "origin.json").read_text())
        runs = {
            problem: run for run in latest.pop("earlier", []) for problem in run.pop("problems")
        }
        return {problem: runs.get(problem, latest) for problem in self.records}

    def _origins(self) -> dict:
        """This run, and under "earlier" those whose records are left."""
        runs: dict[str, dict] = {}
        for problem, run in sorted(self.earlier.items()):
            runs.setdefault(compact(run), run | {"problems": []})["problems"].append(problem)
        return self.origin | ({"earlier": list(runs.values())} if runs else {})


def retune(shipped: Shipped, searches: list[Search], trials, log) -> None:
    """A record is replaced once its own decisions have been timed again, and not before."""
    fastest: dict[Search, Trial] = {}
    awaited = {search: set(search.preferred) for search in searches}
    for count, trial in enumerate(trials, 1):
        search, space = trial.search, trial.search.space
        if log is not None:
            log.commit_tuning_record(trial.record(log.commit_workload(space.mod)))
        if trial.error:
            print(f"FAILED {space.problem} {trial.candidate}: {trial.error[-600:]}", flush=True)
        elif trial.seconds == search.best_seconds:
            fastest[search] = trial
        awaited[search].discard(trial.candidate)
        if search in fastest and not awaited[search]:
            shipped.put(space.problem, fastest.pop(search).record(ms.database.Workload(space.mod)))
        if count % 100 == 0:
            print(f"{count} trials; {len(shipped.earlier)} records are still old", flush=True)


def this_machine() -> tuple[tvm.target.Target, dict]:
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id=0"]
    card, driver = subprocess.check_output(query, text=True).strip().split(", ")
    return tvm.target.Target.from_device("cuda"), {"card": card, "driver": driver}


def names_of(case: Case) -> tuple[str, str]:
    """Experts come first, so that a pattern such as 64x* names rows of plain matmuls."""
    shape = "x".join(map(str, filter(None, (case.experts, case.m, case.n, case.k))))
    return shape, f"{shape}:{case.weight}"


def cases_named(pattern: str) -> list[Case]:
    """Cases that have a record; if none matches, other benchmarks; or else the shape itself."""
    for suites in TUNED, SUITES:
        matches = [
            case
            for suite, cases in suites.items()
            for case in cases
            if any(fnmatch(name, pattern) for name in (suite, *names_of(case)))
        ]
        if matches:
            return matches
    shape = re.fullmatch(r"(\d+)x(\d+)x(\d+)(?::(\w+))?", pattern)
    return [Case(*map(int, shape.groups()[:3]), "bfloat16", shape[4])] if shape else []


def is_shipping(folder: Path) -> bool:
    return "tune_logs" in folder.resolve().parts


def parse_options() -> tuple[argparse.Namespace, dict[Case, bool]]:
    """The options, and for each case that may have a record in the folder whether to tune it."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=int, help="the time limit, shared among the problems")
    parser.add_argument("--trials", type=int, help="for each problem; by default 16 to 48")
    parser.add_argument("--cores", type=int, help="that build candidates; by default all")
    parser.add_argument("--work-dir", type=Path, help="where to keep every trial's record")
    parser.add_argument(
        "--only",
        nargs="+",
        help="suites, or MxNxK[:weight], new or with wildcards; the other records are kept",
    )
    options = parser.parse_args()
    shipped = [case for cases in TUNED.values() for case in cases]
    is_chosen = dict.fromkeys(shipped if is_shipping(options.folder) else (), False)
    for pattern in options.only or ["*"]:
        if not (matches := cases_named(pattern)):
            parser.error(f"--only {pattern} is no suite of benchmarks/cases.py and no MxNxK")
        if is_shipping(options.folder) and not set(matches) <= set(shipped):
            parser.error(f"no record ships for {pattern}; give a folder outside tune_logs/")
        is_chosen |= dict.fromkeys(matches, True)
    return options, is_chosen


def command_of(options: argparse.Namespace) -> str:
    folder = "tune_logs/" * is_shipping(options.folder) + options.folder.name
    words = ["python", "benchmarks/retune.py", folder]
    for name in ("seconds", "trials"):
        words += [f"--{name}", str(value)] if (value := getattr(options, name)) else []
    return shlex.join(words + (["--only", *options.only] if options.only else []))


def main() -> None:
    options, is_chosen = parse_options()
    deadline = monotonic() + (options.seconds or inf)
    for folder in filter(None, (options.folder, options.work_dir)):
        folder.mkdir(parents=True, exist_ok=True)
    target, origin = this_machine()
    origin |= {name: version(name) for name in ("apache-tvm", "tvm-numerics")}
    spaces = {case: Space(rules_for(case.func(), target)) for case in is_chosen}
    cases = {space.problem: case for case, space in spaces.items()}
    shipped = Shipped(options.folder, cases, origin | {"command": command_of(options)})
    searches = []
    for problem, case in cases.items():
        if is_chosen[case]:
            searches.append(search := Search(spaces[case], options.trials or trials_for(case), {}))
            old = shipped.records.get(problem)
            plain = shipped.records.get(problem.replace(REPACKED, "mxfp4"))
            for record in filter(None, (old, plain)):
                if same := search.space.nearest(*recorded_decisions(record)):
                    search.preferred.append(same)
    with closing(run_trials(searches, Bench(target, workers=options.cores), deadline)) as trials:
        retune(shipped, searches, trials, options.work_dir and Records(options.work_dir))
    print(*summary(searches), sep="\n")
    size = sum(path.stat().st_size for path in options.folder.iterdir())
    print(f"{len(shipped.records)} records, {len(shipped.earlier)} of them old, in {size} bytes")


if __name__ == "__main__":
    main()
