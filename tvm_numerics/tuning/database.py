"""A folder of MetaSchedule's JSON files, read so that one bad line costs one record."""

from __future__ import annotations

import fcntl
import json
import os
import warnings
from bisect import insort
from codecs import BOM_UTF8
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from ..schedules.records import RECORDS_FILE, WORKLOADS_FILE, SkippedRecordWarning, seconds_of


def open_records(work_dir: str | os.PathLike[str]) -> Any:
    """The database in a folder that tuning wrote, for `with db: tvm.compile(...)`.

    Unlike JSONDatabase, it warns of a line that it cannot use, and skips it. It changes no file.
    """
    if not Path(work_dir, RECORDS_FILE).is_file():
        raise ValueError(f"{work_dir} holds no records; tuning writes them to {RECORDS_FILE}")
    return Records(Path(work_dir))


@derived_object
class Records(ms.database.PyDatabase):
    """Each record that is committed is in the files when the call returns."""

    def __init__(self, folder: Path) -> None:
        self.path_workload = str(folder / WORKLOADS_FILE)
        self.path_tuning_record = str(folder / RECORDS_FILE)
        self._memory = ms.database.MemoryDatabase()
        self._fastest_first: list[Any] = []  # the order in which JSONDatabase lists records
        self._numbers: dict[Any, int] = {}  # each workload's place in its file
        workloads = _read(Path(self.path_workload), self._workload_from)
        self._numbers.update({one: n for n, one in enumerate(workloads) if one is not None})

        def commit(entry: Any) -> None:
            number, record = entry
            if not 0 <= number < len(workloads) or workloads[number] is None:
                raise ValueError(f"{WORKLOADS_FILE} lacks its workload")
            self._keep(ms.database.TuningRecord.from_json(record, workloads[number]))

        _read(Path(self.path_tuning_record), commit)

    def _workload_from(self, entry: Any) -> Any:
        return self._memory.commit_workload(ms.database.Workload.from_json(entry).mod)

    def _keep(self, record: Any) -> None:
        self._memory.commit_tuning_record(record)
        insort(self._fastest_first, record, key=seconds_of)

    def has_workload(self, mod: Any) -> bool:
        return bool(self._memory.has_workload(mod))

    def commit_workload(self, mod: Any) -> Any:
        return self._memory.commit_workload(mod)

    def commit_tuning_record(self, record: Any) -> None:
        if (workload := record.workload) not in self._numbers:
            self._numbers[workload] = _append(Path(self.path_workload), workload.as_json())
        _append(Path(self.path_tuning_record), [self._numbers[workload], record.as_json()])
        self._keep(record)

    def get_top_k(self, workload: Any, top_k: int) -> Any:
        return self._memory.get_top_k(workload, top_k)

    def get_all_tuning_records(self) -> Any:
        return list(self._fastest_first)

    def __len__(self) -> int:
        return len(self._memory)


def _read(path: Path, parse: Callable[[Any], Any]) -> list[Any]:
    """What `parse` makes of each line that is not blank; None where that fails."""
    parsed = []
    for number, line in enumerate(_lines(path.read_bytes() if path.exists() else b""), 1):
        if line.strip():
            try:
                parsed.append(parse(json.loads(line)))
            except Exception as error:  # TVM raises many types
                cause = str(error).strip().rpartition("\n")[2][:200]
                message = f"skipped line {number} of {path}: {cause}"
                warnings.warn(message, SkippedRecordWarning, stacklevel=2)
                parsed.append(None)
    return parsed


def _lines(content: bytes) -> list[bytes]:
    return content.removeprefix(BOM_UTF8).splitlines(keepends=True)


def _append(path: Path, entry: Any) -> int:
    """Add a line, and return how many entries precede it. Runs may share a folder."""
    with path.open("a+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        content = file.read()
        lines = _lines(content)
        if lines and not content.endswith((b"\n", b"\r")):
            if _is_half_written(lines[-1]):  # it holds nothing, and would stop TVM's own reader
                file.truncate(len(content) - len(lines.pop()))
            else:
                file.write(b"\n")
        file.write(json.dumps(entry, separators=(",", ":")).encode() + b"\n")
    return sum(1 for line in lines if line.strip())


def _is_half_written(line: bytes) -> bool:
    try:
        json.loads(line)
    except ValueError:
        return line.startswith(b"[")
    return False
