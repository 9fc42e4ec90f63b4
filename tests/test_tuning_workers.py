"""Tuning with real worker processes: faulty candidates, a tracker, and MetaSchedule's own loop."""

import signal
import time
from contextlib import ExitStack, closing
from math import inf
from tempfile import mkdtemp

import pytest
import tvm
from tuning_support import outcomes, pretend, skip_tvms_intrinsics
from tvm import relax, tirx
from tvm.rpc.server import Server
from tvm.rpc.tracker import Tracker
from tvm.s_tir import meta_schedule as ms

import tvm_numerics as tn
from tvm_numerics.schedules.records import FAILED_SECONDS
from tvm_numerics.tuning import measuring
from tvm_numerics.tuning.measuring import Bench, DevicesLost
from tvm_numerics.tuning.problems import spaces_in

TARGET = tn.native_target()
FUNC = tn.matmul(1, 8, 32, "bfloat16", rounding=tn.RoundingMode.RS)  # takes a seed and an offset
FAULTS = {
    "crash": tirx.call_extern("int32", "raise", int(signal.SIGSEGV)),
    "hang": tirx.call_extern("int32", "sleep", 1000),
    "no output": tirx.const(0),
    "no build": tirx.Var("undefined", "int32"),
}


def sabotage(monkeypatch, names):
    """Replace the first candidates with faulty kernels; None leaves one alone."""
    build, pending, built = Bench.build, list(names), []

    def faulty_build(bench, mod, folder):
        built.append(name := pending.pop(0) if pending else None)
        if name:
            mod = tvm.IRModule({"main": mod["main"].with_body(tirx.Evaluate(FAULTS[name]))})
        return build(bench, mod, folder)

    monkeypatch.setattr(Bench, "build", faulty_build)
    return built


def failures(database):
    return [seconds == FAILED_SECONDS for seconds, _ in outcomes(database)]


def test_a_faulty_candidate_costs_one_trial(monkeypatch, tmp_path, capsys):
    built = sabotage(monkeypatch, ["no output", "hang", None, "no build", "crash"])
    monkeypatch.setattr(measuring, "_patience", lambda _: 0.2 if built[-1] == "hang" else 120)
    assert failures(tn.tune(FUNC, TARGET, 6, tmp_path, workers=1)) == [False] * 2 + [True] * 4
    assert "8 of 8 checked outputs are wrong" in capsys.readouterr().out


def test_where_the_cpu_cannot_run_a_function_the_untuned_kernel_stands_in(monkeypatch, tmp_path):
    monkeypatch.setattr(measuring, "expected_outputs", divmod)  # raises in the worker
    (space,) = spaces_in(FUNC, TARGET)
    mod = space.schedule(space.default()).mod
    sabotage(monkeypatch, [None, None, "no output"])
    with closing(Bench(TARGET, workers=1)) as bench:
        expected = bench.expect(space, mod)
        right, wrong = (bench.build(mod, mkdtemp(dir=tmp_path)) for _ in range(2))
        assert bench.checked_seconds(right, space, expected, inf) > 0
        with pytest.raises(ValueError, match="checked outputs are wrong"):
            bench.checked_seconds(wrong, space, expected, inf)


def test_a_tracker_with_two_servers(monkeypatch, tmp_path):
    with ExitStack() as cleanup:
        tracker = Tracker("127.0.0.1", 29190, 29290, silent=True)
        cleanup.callback(tracker.terminate)
        for name in "ab":
            server = Server(
                "127.0.0.1",
                29300,
                29400,
                tracker_addr=("127.0.0.1", tracker.port),
                key="cpu",
                server_init_callback=logging_to(str(tmp_path / name)),
            )
            cleanup.callback(server.terminate)
        rpc = ms.runner.RPCConfig("127.0.0.1", tracker.port, "cpu", session_timeout_sec=120)
        for _ in range(600):  # servers report to the tracker in their own time
            if rpc.count_num_servers() == 2:
                break
            time.sleep(0.1)
        sabotage(monkeypatch, [None, "crash", "no output", "crash"])
        database = tn.tune(FUNC, TARGET, 6, tmp_path, rpc=rpc, workers=1)
        assert rpc.count_num_servers() == 2
    assert failures(database) == [False] * 3 + [True] * 3
    assert all("start serving" in (tmp_path / name).read_text() for name in "ab")


def test_losing_the_last_server_ends_the_run_and_blames_no_candidate(monkeypatch, tmp_path):
    def serverless(*_):
        raise DevicesLost("no server")

    pretend(monkeypatch, serverless)
    with pytest.raises(ConnectionError, match="no server"):
        tn.tune(FUNC, TARGET, 4, tmp_path)
    assert not list(tmp_path.iterdir())


def logging_to(path):
    """A server's start-up code, after which it writes its log to a file."""

    def start():
        import logging

        logging.getLogger("RPCServer").addHandler(logging.FileHandler(path))

    return start


def test_the_parts_plug_into_metaschedule(monkeypatch, tmp_path):
    skip_tvms_intrinsics(monkeypatch)
    func, builder = tn.matmul(2, 8, 32, "float32"), relax.BlockBuilder()
    x, w = (relax.Var("x", relax.TensorType(shape, "float32")) for shape in ((1, 32), (32, 8)))
    with builder.function("main", [x, w]):
        builder.emit_func_output(relax.op.nn.softmax(relax.op.matmul(x, w)))
    mod = tn.relax.lower_to_functions(builder.get(), TARGET)
    sabotage(monkeypatch, ["no output"])
    with tn.tuning.meta_schedule_options(TARGET, workers=1) as options:
        options["num_trials_per_iter"] = 2
        of_func = ms.tune_tir(func, TARGET, str(tmp_path / "tir"), 4, **options)
        of_model = ms.relax_integration.tune_relax(
            mod, {}, TARGET, str(tmp_path / "relax"), 2, **options
        )
    assert failures(of_func) == [False] * 3 + [True]
    assert failures(of_model) == [False] * 2
    with of_func:
        assert tn.explain(func, TARGET).decisions == outcomes(of_func)[0][1]
    with of_model:
        assert tn.explain(mod["matmul"], TARGET).source == "your records"
