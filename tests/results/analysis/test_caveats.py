import os
import sys
from pathlib import Path

import pytest
from harness_tools import cli, invent_store, running, table, write

from psgd_bench.results import load_results
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.store import Store

HERE = {"machine": "Chip A, 1 thread", "seconds_waiting": 0.1}


@pytest.mark.parametrize(
    ("other", "warning"),
    [
        ({}, None),
        ({"seconds_waiting": 1.0}, None),
        ({"seconds_waiting": None}, None),
        ({"machine": "Chip A, 4 threads"}, "a on Chip A, 1 thread; b on Chip A, 4 threads"),
        ({"machine": "GPU B, 1 thread"}, "a on Chip A, 1 thread; b on GPU B, 1 thread"),
        ({"seconds_waiting": 5.0}, "load differed: b spent 50% of them waiting for a core, and a 1%"),
    ],
)
def test_seconds_that_are_not_comparable_carry_a_warning(tmp_path, other, warning):
    scores = {"p": {"a": [1.0] * 5, "b": [1.0] * 5}}
    results = load_results(invent_store(tmp_path, scores, outcomes={"a": HERE, "b": HERE | other}))
    for warnings in (*results.summary().warnings, *results.compare("a", "b").warnings):
        assert len(warnings) == bool(warning) and all(warning in text for text in warnings)


@pytest.mark.parametrize(("best", "warned"), [(9.0, False), (10.0, True), (10.5, True)])
def test_a_problem_on_which_nobody_learns_carries_a_warning(tmp_path, best, warned):
    results = load_results(invent_store(tmp_path, {"p": {"a": [best] * 5, "b": [11.0] * 5}}))
    assert ["an untrained model meets" in "".join(each) for each in results.summary().warnings] == [warned] * 2


def test_the_report_names_the_machines_that_ran_the_trials(tmp_path):
    folder = invent_store(tmp_path, {"p": {"a": [1.0]}}, outcomes={"a": {"machine": "Far away, 1 thread"}})
    assert "Far away, 1 thread" in load_results(folder).report().read_text("utf-8").partition("To repeat this")[2]


@pytest.mark.skipif(not Path("/proc/thread-self/schedstat").exists(), reason="the system doesn't tell of waiting")
@pytest.mark.slow
def test_trials_record_their_threads_and_their_waiting(tmp_path):
    def run(optimizers, threads, **options):
        write(tmp_path / "s.yaml", f"{{steps: 500, seeds: 1, problems: [rosenbrock], optimizers: [{optimizers}]}}")
        environment = {**os.environ, "OMP_NUM_THREADS": threads}
        done = cli("run", "s.yaml", "--out", ".", "--no-report", cwd=tmp_path, env=environment, **options)
        return " ".join(done.stdout.split())

    def on_one_core():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

    first = "{name: apollo, lr: 1e-4}"
    with running(sys.executable, "-c", "while True: pass", cwd=tmp_path, preexec_fn=on_one_core):
        run(first, "1", preexec_fn=on_one_core)
    with Store(tmp_path) as store:
        ((_, stored),) = Study(store).runs()
        assert 0.25 < stored.outcome.seconds_waiting / stored.outcome.seconds <= 1
    if len(os.sched_getaffinity(0)) > 1:
        assert "different machines or thread counts" in run(f"{first}, {{name: accsgd, lr: 1e-6}}", "2")
        assert [row["machine"].rpartition(", ")[2] for row in table(tmp_path, "trials")] == ["1 thread", "2 threads"]
