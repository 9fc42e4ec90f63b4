"""Tunes a matmul with stock MetaSchedule, and prints the best time against the time spent.

    python benchmarks/stock_tuning.py 4096 4096 4096 --seconds 420

The rules, the search, the cost model and the lowering are TVM's. Building and timing use our
workers, which stay alive between rounds and take turns on the GPU with benchmarks/tuning.py.
At the end, the best kernel is timed again beside ours.
"""

import argparse
import os
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import closing
from functools import partial
from math import inf
from tempfile import TemporaryDirectory
from threading import Thread
from time import monotonic
from typing import Any

import tvm
from tvm.s_tir import meta_schedule as ms

import tvm_numerics as tn
from tvm_numerics.schedules.grouped import find_matmul
from tvm_numerics.targets import cuda_chip
from tvm_numerics.tuning.measuring import Bench, turn_on
from tvm_numerics.tuning.reference import expected_outputs
from tvm_numerics.tuning.samples import Sample, samples_for

# With StorageRewrite, most tensor-core schedules that accumulate in float32 fail to build.
CONFIG = {"tirx.disable_storage_rewrite": True, "tirx.use_async_copy": True}
TRIALS_PER_ROUND, BUILD_SECONDS, RUN_SECONDS = 64, 30, 30  # MetaSchedule's defaults
FAILED_SECONDS = 1e10  # as MetaSchedule records a failure
LAUNCH_SECONDS = 50e-6  # that a rough time may hold besides the kernel


def build(mod: Any, target: Any, path: str) -> str:
    with tvm.transform.PassContext(config=CONFIG):
        tvm.tirx.build(mod, target).export_library(path)
    return path


def rough_seconds(path: str, device_type: str, samples: tuple[Sample, ...]) -> float:
    """The time of a second call. Timing a slow candidate in full would keep the GPU for seconds."""
    with turn_on(device_type):
        function, device = tvm.runtime.load_module(path)["main"], tvm.device(device_type)
        arguments = [tvm.runtime.empty(one.shape, one.dtype, device) for one in samples]
        for _ in range(2):
            start = monotonic()
            function(*arguments)
            device.sync()
        return monotonic() - start


class StockTuning:
    """The loop of MetaSchedule's task scheduler for one task, but reporting trial by trial."""

    def __init__(self, func: Any, target: Any, cores: int) -> None:
        self.func, self.target, self.cores = func, target, cores
        self.samples, self.expected = samples_for(find_matmul(func)), expected_outputs(func)
        self.bench, self.start, self.is_over = Bench(target, workers=cores), monotonic(), False
        self.finished, self.failed, self.best_seconds, self.best_path = 0, 0, inf, ""

    def report(self, text: str) -> None:
        if not self.is_over:
            elapsed = monotonic() - self.start
            print(f"{elapsed:6.1f} s  trial {self.finished:4}  {text}", flush=True)

    def search(self, trials: int, folder: str) -> None:
        threads = ThreadPoolExecutor(self.cores + 1)
        self.bench.warm_up(threads, self.cores)
        context = ms.TuneContext(
            self.func,
            target=self.target,
            space_generator="post-order-apply",
            search_strategy="evolutionary",
            num_threads=self.cores,
        )
        database = ms.database.MemoryDatabase()
        workload = database.commit_workload(context.mod)
        model = ms.cost_model.XGBModel(num_tuning_cores=self.cores)
        context.pre_tuning(trials, TRIALS_PER_ROUND, database=database, cost_model=model)
        submit = partial(threads.submit, self.bench.builders.call, BUILD_SECONDS, build)
        self.report("the search starts")
        while not self.is_over and (candidates := context.generate_measure_candidates()):
            self.report(f"{len(candidates)} new candidates")
            builds = [
                submit(one.sch.mod, self.target, f"{folder}/{number}.so")
                for number, one in enumerate(candidates, self.finished)
            ]
            times = {one: [self.trial(one)] for one in as_completed(builds)}
            self.report("the round is over")
            for one, built in zip(candidates, builds, strict=True):
                record = ms.database.TuningRecord(one.sch.trace, workload, times[built])
                database.commit_tuning_record(record)
            results = [ms.runner.RunnerResult(times[built], None) for built in builds]
            context.notify_runner_results(candidates, results)
            model.update(context, candidates, results)

    def trial(self, built: Future[str]) -> float:
        self.finished += 1
        try:
            path, device_type = built.result(), str(tvm.device_from_target(self.target).type)
            job = rough_seconds, path, device_type, self.samples
            seconds = self.bench.runners.call(RUN_SECONDS, *job)
            if seconds < 2 * self.best_seconds + LAUNCH_SECONDS:
                seconds = self.checked_seconds(path, self.best_seconds)
        except Exception as error:
            self.failed += 1
            self.report(f"FAILED {type(error).__name__}: {str(error)[-300:]}")
            return FAILED_SECONDS
        if seconds < self.best_seconds:
            self.best_seconds, self.best_path = seconds, path
            self.report(f"{seconds * 1e6:9.2f} us")
        return seconds

    def checked_seconds(self, path: str, best: float) -> float:
        seconds, values = self.bench.measure(path, self.samples, self.expected, best)
        if fault := self.expected.fault(values):
            raise ValueError(fault)
        return seconds


def gpu_target() -> Any:
    """TVM detects 48 KB of shared memory, though its kernels can use all that the chip has."""
    target = tvm.target.Target.from_device("cuda")
    if chip := cuda_chip(target):
        limit = {"max_shared_memory_per_block": chip.shared_bytes}
        return tvm.target.Target({**target.export(), **limit})
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for extent in "mnk":
        parser.add_argument(extent, type=int, nargs="?", default=4096)
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--seconds", type=float, default=420)
    parser.add_argument("--trials", type=int, default=100_000)
    parser.add_argument("--cores", type=int, default=os.cpu_count())
    options = parser.parse_args()
    func = tn.matmul(options.m, options.n, options.k, options.dtype)
    target = gpu_target()
    executable = tvm.compile(func, target, tir_pipeline="numerics")
    tuning = StockTuning(func, target, options.cores)
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder, closing(tuning.bench):
        # A round of the search cannot be interrupted, so at the limit it is left behind.
        search = Thread(target=tuning.search, args=[options.trials, folder], daemon=True)
        search.start()
        search.join(options.seconds)
        tuning.is_over, spent, path = True, monotonic() - tuning.start, tuning.best_path
        print(f"{tuning.finished} trials in {spent:.1f} s, {tuning.failed} failed", flush=True)
        tuning.bench.builders.close()
        if path:
            executable.export_library(ours := f"{folder}/ours.so")
            theirs, own = (tuning.checked_seconds(one, inf) * 1e6 for one in (path, ours))
            print(f"Stock {theirs:.2f} us, ours {own:.2f} us: {theirs / own:.2f}x", flush=True)
    os._exit(0 if path else 1)


if __name__ == "__main__":
    main()
