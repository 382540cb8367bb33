"""Who gets a GPU, and who shares one."""

import threading
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from harness_tools import eventually, write

from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.planning.plan import StackBudget
from psgd_bench.runners.rounds.dispatch import Dispatcher
from psgd_bench.runners.session import planned
from psgd_bench.runners.training.jobs import Job
from psgd_bench.runners.workers import remote
from psgd_bench.runners.workers.local import LocalPool
from psgd_bench.runners.workers.worker import Worker
from psgd_bench.suites import load_suite

TRIAL = Trial("rosenbrock", {}, "adamw", {}, 0, "final", 1, "", 1, "", 0, {"device": "cpu"})
TIMED, PLAIN, LARGE, SMALL = {"is_timed": True}, {}, {"stack_share": 0.7}, {"stack_share": 0.2}
SUITE = "problems: [rosenbrock]\noptimizers: [accsgd]"


@pytest.mark.parametrize(
    ("gpus", "kinds", "waves"),
    [
        (1, [TIMED, TIMED, PLAIN, PLAIN, TIMED], [[0], [1], [2, 3], [4]]),
        (2, [TIMED, TIMED, TIMED], [[0, 1], [2]]),
        (1, [LARGE, SMALL, LARGE], [[0, 1], [2]]),
        (0, [TIMED, TIMED, LARGE, LARGE], [[0, 1, 2, 3]]),
    ],
)
def test_a_timed_trial_has_its_gpu_to_itself_and_stacks_fit_theirs(tmp_path, monkeypatch, gpus, kinds, waves):
    started, may_end = set(), [threading.Event() for _ in kinds]
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(Worker, "run", lambda _, job, __: started.add(i := job.trials[0].seed) or may_end[i].wait(20))
    pool = LocalPool(Worker(), 4, gpus)
    for seed, kind in enumerate(kinds):
        pool.submit(Job([replace(TRIAL, seed=seed)], tmp_path, tmp_path, **kind))
    for wave in waves:
        eventually(lambda wave=wave: started >= set(wave))
        assert len(pool.idle()) == 4 - len(wave)
        for seed in wave:
            may_end[seed].set()
            pool.events.get(timeout=60)
    pool.close()


def test_jobs_say_what_they_need_of_a_gpu(entry, tmp_path):
    made, suite = entry("rosenbrock", "accsgd"), load_suite(write(tmp_path / "s.yaml", SUITE))
    plan, budget = SimpleNamespace(folder=tmp_path, imports=[]), StackBudget(10**6, 25_000, 0)
    dispatcher = Dispatcher(suite, plan, None, None, None, lambda _: budget)

    def needs(phase, count, timed):
        job = dispatcher._job(made, [made.trial({"lr": 0.1}, seed, phase) for seed in range(count)], timed)
        return job.is_timed, job.stack_share

    assert needs("tune", 1, True) == needs("final", 1, False) == (True, 0)
    assert needs("tune", 1, False) == (False, 0) and needs("final", 3, False) == (False, pytest.approx(0.3))


@pytest.mark.parametrize(("device", "planners"), [("cpu", [""]), ("auto", [None, ""])])
def test_workers_for_the_cpu_see_no_gpu(tmp_path, monkeypatch, device, planners):
    asked = []

    def call(worker, function, *arguments):
        asked.append(worker.gpu)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: worker.gpu != "")
        return function(*arguments)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(Worker, "preload", lambda *_: None)
    with planned(load_suite(write(tmp_path / "s.yaml", SUITE)), device, spares=1) as session:
        assert asked == planners and [worker.gpu for worker in session.pool(3).idle()] == [""] * 3


def test_nor_do_those_of_a_cluster(tmp_path):
    slot = SimpleNamespace(worker=Worker())
    remote._with_devices(Job([TRIAL], tmp_path, tmp_path), ExitStack(), slot)
    assert slot.worker.gpu == ""
