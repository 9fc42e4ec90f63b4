"""Which candidates `tn.tune` tries, with made-up times in place of a device."""

from itertools import count
from math import log2

import pytest
import tvm
from tuning_support import commit, outcomes, pretend
from tvm import relax

import tvm_numerics as tn
from tvm_numerics.cli import main
from tvm_numerics.targets import as_target
from tvm_numerics.tuning import open_records, run, trials
from tvm_numerics.tuning.database import Records
from tvm_numerics.tuning.problems import spaces_in
from tvm_numerics.tuning.search import Search
from tvm_numerics.tuning.space import Space

TARGET = {"kind": "llvm", "mtriple": "x86_64-linux-gnu", "mcpu": "haswell"}
FUNC = tn.matmul(1, 64, 128, "float32")
BEST = {"tile_a": 1, "tile_b": 2, "block_b": 64, "block_k": 8192, "prefetch": 0}


def bowl(problem, decisions):
    """Least at BEST, far from the default."""
    if decisions.keys() != BEST.keys():  # the other rule
        return 1e-5
    steps = sum(abs(log2((decisions[name] + 1) / (BEST[name] + 1))) for name in BEST)
    return 1e-6 * (1 + steps / 10)


def model(rows):
    """Three layers, of which two have one shape."""
    builder, x = relax.BlockBuilder(), relax.Var("x", relax.TensorType((rows, 8), "float32"))
    weights = [relax.Var("w", relax.TensorType(s, "float32")) for s in ((8, 8), (8, 8), (8, 4))]
    with builder.function("main", [x, *weights]):
        for weight in weights:
            x = builder.emit(relax.op.nn.softmax(relax.op.matmul(x, weight)))
        builder.emit_func_output(x)
    return builder.get()


def test_the_search_finds_the_best_and_reports_it(monkeypatch, tmp_path, capsys):
    tried, default = pretend(monkeypatch, bowl), tn.explain(FUNC, TARGET).decisions
    with tn.tune(FUNC, TARGET, 64, tmp_path):
        assert tn.explain(FUNC, TARGET).decisions == BEST
    assert tried[0][1] == default
    assert len({str(trial) for trial in tried}) == 64
    printed, slowness = capsys.readouterr(), f"{bowl('', default) * 1e6:.2f}"
    assert "64 trials, 0 failed" in printed.err
    assert printed.out.splitlines()[1].split()[-5:] == ["64", "0", slowness, "1.00", slowness]


def test_the_guess_ranks_candidates_before_a_time_is_known():
    (space,) = spaces_in(tn.matmul(64, 512, 1024, weight="mxfp4"), as_target("nvidia/nvidia-h100"))
    plans = (
        rule.planned(chosen) for rule, chosen in map(space.read, Search(space, 8, {}).propose(8))
    )
    default = space.first.planned(space.first.default())
    assert [plan.cycles() < 1.1 * default.cycles() for plan in plans] == [True] * 8


def test_a_space_that_is_used_up_ends_the_search(monkeypatch, tmp_path):
    tried, choice = pretend(monkeypatch, bowl), tn.explain(FUNC, TARGET)
    choices = {name: (value,) for name, value in choice.decisions.items()} | {
        "block_b": choice.rule.choices()["block_b"]
    }
    monkeypatch.setattr(type(choice.rule), "choices", lambda _: choices)
    monkeypatch.setattr(Space, "rivals", lambda space: [space.first])
    tn.tune(FUNC, TARGET, 1000, tmp_path)
    assert sorted(decisions["block_b"] for _, decisions in tried) == list(choices["block_b"])


def test_an_interrupted_run_resumes(monkeypatch, tmp_path):
    def interrupt(*_):
        if len(tried) == 5:
            raise KeyboardInterrupt

    tried = pretend(monkeypatch, bowl)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run.tqdm, "update", interrupt)
        tn.tune(FUNC, TARGET, 64, tmp_path)
    assert len(open_records(tmp_path)) == 5
    stored = outcomes(tn.tune(FUNC, TARGET, 4, tmp_path))
    assert len({str(decisions) for _, decisions in stored}) == len(tried) == 9


def test_a_time_limit_is_shared_among_problems(monkeypatch, tmp_path):
    tried = pretend(monkeypatch, bowl)
    for module in run, trials:  # a trial takes 100 seconds
        monkeypatch.setattr(module, "monotonic", lambda: 100.0 * len(tried))
    mod = tvm.IRModule({"a": FUNC, "b": tn.matmul(1, 64, 256, "float32")})
    assert len(tn.tune(mod, TARGET, work_dir=tmp_path, seconds=1800)) == 18
    assert sum("256" in problem for problem, _ in tried) == 9


def test_a_near_shape_seeds_the_search(monkeypatch, tmp_path):
    far = {**BEST, "block_b": 2048}
    for n, dtype, decisions in (96, "float32", BEST), (4096, "float32", far), (64, "float16", far):
        commit(
            Records(tmp_path), tn.explain(tn.matmul(1, n, 128, dtype), TARGET).rule, decisions, 1.0
        )
    tried = pretend(monkeypatch, bowl)
    tn.tune(FUNC, TARGET, 2, tmp_path)
    assert tried[1][1] == BEST


def test_a_machine_that_fails_every_trial_does_not_spoil_the_next_run(monkeypatch, tmp_path):
    tried = pretend(monkeypatch, lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match=r"every trial of .* failed: ZeroDivisionError"):
        tn.tune(FUNC, TARGET, 64, tmp_path)
    assert len(tried) < 16
    again = pretend(monkeypatch, bowl)
    tn.tune(FUNC, TARGET, 1, tmp_path)
    assert again == tried[:1]


def test_a_dynamic_m_gets_a_record_for_each_kernel(monkeypatch, tmp_path):
    func, times = tn.matmul("m", 512, 256, weight="mxfp4"), count(1)
    tried = pretend(monkeypatch, lambda *_: 1 / next(times))
    with tn.tune(func, "nvidia/nvidia-h100", 1, tmp_path):
        choice = tn.explain(func, "nvidia/nvidia-h100")
    assert len(tried) == 8
    assert {one.source for one in (choice, *dict(choice.bounded).values())} == {"your records"}


@pytest.mark.parametrize(
    ("suffix", "save"), [("json", tvm.ir.save_json), ("py", tvm.IRModule.script)]
)
def test_the_command_tunes_a_model(monkeypatch, tmp_path, suffix, save):
    tried, path, mod = pretend(monkeypatch, bowl), tmp_path / f"model.{suffix}", model(2)
    path.write_text(save(mod), "utf-8-sig", newline="\r\n")
    main(["tune", str(path), "--target", "llvm", "--trials", "1", "--work-dir", str(tmp_path)])
    assert len(tried) == 2
    functions = tn.relax.lower_to_functions(mod, "llvm").functions.items()
    with open_records(tmp_path):
        sources = [
            tn.explain(f, "llvm").source for name, f in functions if "matmul" in name.name_hint
        ]
    assert sources == ["your records"] * 2


def test_a_model_of_dynamic_rows(monkeypatch, tmp_path):
    tried = pretend(monkeypatch, lambda *_: 1.0)
    tn.tune(model(tvm.tirx.Var("n", "int64")), TARGET, 1, tmp_path)
    assert sorted(problem.count("?") for problem, _ in tried) == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("bad", [{"seconds": 0}, {"seconds": "1"}, {"workers": 0}])
def test_bad_options(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))}=.* must be"):
        tn.tune(FUNC, TARGET, **bad)
