"""Record files as crashes, editors and other releases leave them."""

import json
import sys
from pathlib import Path

import pytest
import tvm
from tuning_support import commit, outcomes, pretend
from tvm.s_tir import meta_schedule as ms

import tvm_numerics as tn
from tvm_numerics.schedules import records
from tvm_numerics.schedules.records import RECORDS_FILE, WORKLOADS_FILE
from tvm_numerics.tuning import SkippedRecordWarning, open_records

FUNC, OTHER = tn.matmul(1, 64, 128, "float32"), tn.matmul(2, 64, 128, "float32")
TARGET = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}
pytestmark = pytest.mark.filterwarnings("error::tvm_numerics.tuning.SkippedRecordWarning")


@pytest.fixture
def folder(tmp_path):
    """Written by TVM itself. FUNC's block_b is 1024 on the last line, and 128 in a slower one."""
    database = ms.database.JSONDatabase(work_dir=str(tmp_path))
    for func, block_b, seconds in (OTHER, 64, 3.0), (FUNC, 128, 2.0), (FUNC, 1024, 1.0):
        choice = tn.explain(func, TARGET)
        commit(database, choice.rule, {**choice.decisions, "block_b": block_b}, seconds)
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def chosen_from(folder):
    before = contents(folder)
    with open_records(folder):
        choice = tn.explain(FUNC, TARGET)
    assert contents(folder) == before
    assert choice.source == "your records"
    return choice.decisions["block_b"]


def add_trials(folder, monkeypatch, func=FUNC):
    pretend(monkeypatch, lambda *_: 5.0)
    return tn.tune(func, TARGET, 1, folder, progress=False)


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: b"\xef\xbb\xbf" + text,
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: b"\n" + text.replace(b"\n", b"\n \r\n"),
        lambda text: text.rstrip(),
    ],
    ids=["BOM", "CRLF", "CR", "blank lines", "no final newline"],
)
def test_files_that_an_editor_saved(folder, monkeypatch, resave):
    for name, text in contents(folder).items():
        (folder / name).write_bytes(resave(text))
    assert chosen_from(folder) == 1024
    before, new = contents(folder), tn.matmul(3, 64, 128, "float32")
    add_trials(folder, monkeypatch, new)
    assert all(text.startswith(before[name]) for name, text in contents(folder).items())
    stored = open_records(folder).get_all_tuning_records()
    rows = {records.seconds_of(r): int(r.workload.mod["main"].params[0].shape[0]) for r in stored}
    assert rows == {1.0: 1, 2.0: 1, 3.0: 2, 5.0: 3}


def test_a_half_written_record(folder, monkeypatch):
    path = folder / RECORDS_FILE
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.warns(SkippedRecordWarning, match=f"line 3 of .*{RECORDS_FILE}"):
        assert chosen_from(folder) == 128
        add_trials(folder, monkeypatch)
    assert [time for time, _ in outcomes(ms.database.JSONDatabase(work_dir=str(folder)))] == [
        2,
        3,
        5,
    ]


def test_a_half_written_workload(folder, monkeypatch):
    with (folder / WORKLOADS_FILE).open("a") as file:
        file.write('["123","AAA')
    with pytest.warns(SkippedRecordWarning, match=f"line 3 of .*{WORKLOADS_FILE}"):
        add_trials(folder, monkeypatch, tn.matmul(3, 64, 128, "float32"))
    assert len(ms.database.JSONDatabase(work_dir=str(folder))) == 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("GetSBlock", "GetTile", "line 3 of"),
        ('"root"', '"gone"', "line 3 of"),
        ("[1,[[[", "[7,[[[", "line 3 of .* lacks its workload"),
        ("cpu_few_rows", "cpu_old_rows", "there is no rule cpu_old_rows"),
        ("[64,128,256,512,1024,2048]", "[64,128,256,512,0,2048]", "has no block_b=0"),
        ("decision.prefetch", "decision.unroll", "has no unroll="),
    ],
)
def test_a_record_that_no_longer_replays(folder, monkeypatch, old, new, message):
    *lines, last = (folder / RECORDS_FILE).read_text().splitlines(keepends=True)
    assert old in last
    (folder / RECORDS_FILE).write_text(text := "".join(lines) + last.replace(old, new))
    with pytest.warns(SkippedRecordWarning, match=message):
        assert chosen_from(folder) == 128
    with pytest.warns(SkippedRecordWarning, match=message):
        add_trials(folder, monkeypatch)
    assert (folder / RECORDS_FILE).read_text().startswith(text)


def test_a_broken_workload_costs_only_its_own_records(folder):
    _, second = (folder / WORKLOADS_FILE).read_text().splitlines(keepends=True)
    (folder / WORKLOADS_FILE).write_text('["1"]\n' + second)
    with pytest.warns(SkippedRecordWarning, match="line 1 of"):
        assert chosen_from(folder) == 1024


def test_records_stay_with_their_device(folder):
    h100, layer = tvm.target.Target("nvidia/nvidia-h100"), tn.matmul(8, 64, 128)
    choice = tn.explain(layer, h100)
    commit(open_records(folder), choice.rule, choice.decisions, 1.0)
    with open_records(folder):
        assert tn.explain(layer, h100).source == "your records"
        for target in "nvidia/nvidia-a100", "apple/m2-gpu", TARGET:
            assert tn.explain(layer, target).source == "default"
        assert tn.explain(FUNC, TARGET | {"mcpu": "znver3"}).source == "default"


def test_shipped_records_are_small_and_open_in_tvm():
    assert sum(path.stat().st_size for path in records.TUNE_LOGS.glob("*/*")) < 2e6
    database = ms.database.JSONDatabase(work_dir=str(records.TUNE_LOGS / "nvidia-h100"))
    assert sorted(records.records_by_problem(database)) == sorted(records.shipped_problems())


def test_the_database_of_a_run_answers_as_a_json_database(tmp_path, monkeypatch):
    times = iter([3.0, 1.0, 2.0])
    pretend(monkeypatch, lambda *_: next(times))
    ours = tn.tune(FUNC, TARGET, 3, tmp_path, progress=False)
    mod, target = tvm.IRModule({"main": FUNC}), tvm.target.Target(TARGET)

    def answers(database):
        with database:
            decisions = tn.explain(FUNC, TARGET).decisions
        database.dump_pruned(pruned := ms.database.MemoryDatabase())
        found = [
            *database.get_all_tuning_records(),
            *database.get_top_k(database.commit_workload(mod), 2),
            database.query_tuning_record(mod, target, "main"),
            database.query(mod, target, kind="record"),
            *pruned.get_all_tuning_records(),
        ]
        assert [records.seconds_of(one) for one in found] == [1, 2, 3, 1, 2, 1, 1, 1]
        assert database.has_workload(mod)
        assert database.query_tuning_record(tvm.IRModule({"main": OTHER}), target, "main") is None
        script = database.query_schedule(mod, target, "main").mod.script()
        return decisions, script, len(database), database.path_workload, database.path_tuning_record

    assert answers(ours) == answers(ms.database.JSONDatabase(work_dir=str(tmp_path)))


@pytest.fixture
def retune(monkeypatch):
    """Runs the script on two small cases. Returns its trials, and the folder's records."""
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    import retune

    cases = [retune.Case(m, 64, 128, "float32") for m in (1, 2, 3)]
    monkeypatch.setattr(retune, "TUNED", {"small": cases[:2]})
    monkeypatch.setattr(retune, "SUITES", {"small": cases[:2], "untuned": cases[2:]})

    def run(folder, card, seconds_for, *options):
        tried = pretend(monkeypatch, seconds_for)
        monkeypatch.setattr(retune, "Bench", tn.tuning.run.Bench)
        machine = tvm.target.Target(TARGET), {"card": card}
        monkeypatch.setattr(retune, "this_machine", lambda: machine)
        monkeypatch.setattr(sys, "argv", ["retune.py", str(folder), *options])
        retune.main()
        return tried, outcomes(ms.database.JSONDatabase(work_dir=str(folder)))

    return run


def test_retune_keeps_other_shapes_out_of_the_shipped_records(tmp_path, retune, capsys):
    options = "card", lambda *_: 1.0, "--trials", "1", "--only", "untuned", "5x64x128:mxfp4"
    with pytest.raises(SystemExit):
        retune(tmp_path / "tune_logs" / "card", *options)
    assert "no record ships for untuned" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
    ((first, _), (second, _)), stored = retune(tmp_path, *options)
    assert "float32[3,128]" in first
    assert "bfloat16[5,128] x mxfp4" in second
    assert len(stored) == 2


def test_retune_replaces_only_what_it_measured(tmp_path, retune):
    folder = tmp_path / "tune_logs" / "card"
    times = iter(range(100, 0, -1))
    _, first = retune(folder, "old", lambda *_: float(next(times)), "--trials", "2")
    tried, second = retune(folder, "new", lambda *_: 200.0, "--trials", "1", "--only", "1x64x*")
    ((problem, decisions),) = tried
    assert decisions != tn.explain(FUNC, TARGET).decisions
    assert second[1] == (200, decisions)
    assert second[0] in first
    assert len((folder / WORKLOADS_FILE).read_text().splitlines()) == 1
    origin = json.loads((folder / "origin.json").read_text())
    assert origin["card"] == "new"
    assert origin["command"].endswith("--trials 1 --only '1x64x*'")
    ((card, problems),) = [(one["card"], one["problems"]) for one in origin["earlier"]]
    assert (card, problems) == ("old", [problem.replace("[1,128]", "[2,128]")])
