"""Whole runs through the command line."""

import itertools
import os
import re
import resource
import shlex
import signal

import psutil
import pytest
from harness_tools import COMMAND, cli, eventually, gone, header, running, table, without_seconds, write

from psgd_bench.results import load_results
from psgd_bench.runners import run_suite
from psgd_bench.runners.planning.preflight import try_step
from psgd_bench.suites import SuiteError, load_suite

RUN = ("run", "suite.yaml", "--out", "out", "--no-report", "--workers", "1")


def test_tune_then_confirm_from_python(tmp_path):
    path = write(tmp_path / "suite.yaml", """
        steps: 30
        seeds: 3
        problems: [logistic_regression]
        optimizers: [{name: apollo, tune: {lr: [0.003, 0.01, 0.03]}}]
    """)  # fmt: skip
    results = run_suite(load_suite(path), tmp_path / "out", workers=1, report=False)
    trials, curves, summary = results.trials(), results.curves(), results.summary()
    trials["lr"] = [params["lr"] for params in trials.params]
    tune, final = trials[trials.phase == "tune"], trials[trials.phase == "final"]
    assert set(final.lr) == {tune.groupby("lr").score.mean().idxmin()} and final.lr.min() > 0.03
    assert not set(tune.seed) & set(final.seed)
    assert final.seconds.notna().all() and tune.seconds[:6].isna().all()
    assert summary.score[0] == final.score.median() and summary.tuning_trials[0] == len(tune)
    assert set(curves[curves.metric == "test_accuracy"].trial) == set(final.trial)


RELAY = """
    import os, time, torch
    class Relay(torch.optim.SGD):
        def step(self):
            lr, deadline = self.defaults["lr"], time.monotonic() + 60
            self.steps = getattr(self, "steps", 0) + 1
            if self.steps < 12:  # The checks take fewer.
                return super().step()
            if self.starts_it and lr > 0.002:
                open("extended", "w").close()
            while not self.starts_it and lr == 0.001 and not os.path.exists("extended"):
                assert time.monotonic() < deadline
                time.sleep(0.01)
            super().step()
    class Quick(Relay):
        starts_it = True
    class Waits(Relay):
        starts_it = False
"""


def test_an_idle_worker_starts_on_the_next_round(tmp_path):
    write(tmp_path / "relay.py", RELAY)
    write(tmp_path / "suite.yaml", """
        steps: 12
        seeds: 1
        tuning: {seeds: 1}
        problems: [logistic_regression]
        optimizers:
        - {name: "relay.py:Waits", tune: {lr: [0.001, 0.002]}}
        - {name: "relay.py:Quick", tune: {lr: [0.001, 0.002]}}
    """)  # fmt: skip
    done = cli(*RUN[:-1], "2", cwd=tmp_path)
    trials = load_results(tmp_path / "out").trials()
    assert set(trials.status) == {"ok"} and list(trials.optimizer.value_counts()) == [7, 7]
    assert done.stderr.count("extending grids: 2 to run (2 new), 0 stored") == 4


FAULTY = """
    import os, signal, time, psgd
    class Faulty(psgd.AccSGD):
        def __init__(self, params, lr=1e-5, fault="none"):
            super().__init__(params, lr)
            self.fault = fault
        def step(self):
            if self._progress["steps"] == 15 and self.fault != "no" and not os.path.exists("mended"):
                if self.fault == "raise":
                    raise KeyError("planted")
                if self.fault == "die":
                    os.kill(os.getpid(), signal.SIGKILL)
                if self.fault == "memory":
                    bytearray(2**60)
                if self.fault == "hang":
                    time.sleep(1000)
            print("chatter")
            super().step()
"""


@pytest.mark.slow
def test_each_fault_costs_only_its_own_trial(tmp_path):
    write(tmp_path / "faulty.py", FAULTY)
    write(tmp_path / "suite.yaml", """
        steps: 20
        seeds: 1
        problems: [{name: rosenbrock, timeout: 8}]
        optimizers:
          - {name: ./faulty.py:Faulty, lr: 1e-5, sweep: {fault: [raise, die, memory, hang, "no"]}}
          - {name: accsgd, lr: 10}
    """)  # fmt: skip
    assert "chatter" not in cli(*RUN, cwd=tmp_path, code=3).stdout
    rows = table(tmp_path / "out", "trials")
    assert [row["status"] for row in rows] == ["failed", "failed", "failed", "timeout", "ok", "diverged"]
    for row, cause in zip(rows, ["faulty.py", "SIGKILL", "MemoryError", "timeout of 8 s"]):
        assert cause in row["error"] and row["steps"] == 15
    assert {row["trial"] for row in table(tmp_path / "out", "curves")} == {row["trial"] for row in rows}
    assert table(tmp_path / "out", "summary")[0]["optimizer"] == "Faulty[fault=no]"
    (tmp_path / "mended").touch()
    assert "4 to run (4: failed before), 2 stored" in cli(*RUN, cwd=tmp_path).stderr


@pytest.mark.slow
def test_trials_are_reused_exactly_when_nothing_changed(tmp_path):
    write(tmp_path / "helpers/__init__.py", "")
    write(tmp_path / "helpers/gain.py", "GAIN = 1")
    write(tmp_path / "data.txt", "3")
    write(tmp_path / "mine.py", """
        import psgd
        class Mine(psgd.AccSGD):
            def step(self):
                from helpers.gain import GAIN
                self.param_groups[0]["params"][0].grad *= GAIN
                super().step()
    """)  # fmt: skip
    write(tmp_path / "bowl.py", """
        import torch
        from psgd_bench.suites import Problem
        class Bowl(Problem):
            def __init__(self, file):
                self.centre = float(open(file).read())
            def model(self):
                return torch.nn.ParameterList([torch.randn(2)])
            def loss(self, model, batch):
                return (model[0] - self.centre).square().sum()
    """)  # fmt: skip

    def run(optimizers, *more):
        write(
            tmp_path / "suite.yaml",
            f"{{steps: 5, seeds: 1, problems: [{{name: 'bowl:Bowl', file: data.txt}}], optimizers: [{optimizers}]}}",
        )
        output = cli(*RUN, *more, cwd=tmp_path)
        return output.stderr + output.stdout

    mine, other = "{name: 'mine.py:Mine', lr: 0.01}", "{name: apollo, lr: 0.1}"
    run(f"{mine}, {other}")
    before = table(tmp_path / "out", "trials")[0]["score"]
    assert "0 to run, 2 stored" in run(f"{{name: apollo, lr: 1e-1, label: Renamed, beta: 0.9}}, {mine}")
    assert [row["optimizer"] for row in table(tmp_path / "out", "trials")] == ["Renamed", "Mine"]
    write(tmp_path / "helpers/gain.py", "GAIN = 2")
    assert "1 to run (1: optimizer source changed), 1 stored" in run(f"{mine}, {other}")
    assert table(tmp_path / "out", "trials")[0]["score"] != before
    write(tmp_path / "data.txt", "4")
    assert "in all: 2 to run (2: data changed)" in run(f"{mine}, {other}", "--dry-run")


LONG = """
    steps: 400
    seeds: 2
    checkpoint_every: 0.02
    schedule: cosine
    problems: [logistic_regression]
    optimizers: [{name: kron_whiten, tune: {lr: [0.003, 0.01, 0.1]}}]
    tuning: {seeds: 1}
"""


@pytest.mark.slow
def test_signals_lose_nothing_and_leave_no_workers(tmp_path):
    write(tmp_path / "suite.yaml", LONG)
    cli(*RUN[:2], "--out", "unbroken", "--no-report", "--workers", "2", cwd=tmp_path)
    for stop, code in ((signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 130)):
        old = {path: path.stat().st_mtime_ns for path in tmp_path.glob("out/checkpoints/*.pt")}
        with running(COMMAND, *RUN, cwd=tmp_path) as process:
            eventually(
                lambda old=old: any(old.get(path) != modified(path) for path in tmp_path.glob("out/checkpoints/*.pt"))
            )
            workers = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(stop)
            assert process.wait(60) == code
        assert workers
        eventually(lambda workers=workers: all(map(gone, workers)), 30)
    assert "resumes from its checkpoint" in (tmp_path / "log").read_text()
    cli(*RUN, cwd=tmp_path)
    for name in ("trials", "curves"):
        assert without_seconds(table(tmp_path / "out", name)) == without_seconds(table(tmp_path / "unbroken", name))
    assert not list(tmp_path.glob("out/checkpoints/*"))


def modified(path):
    try:
        return path.stat().st_mtime_ns
    except FileNotFoundError:
        return None


def test_a_second_run_in_the_same_folder_is_refused(tmp_path):
    write(tmp_path / "suite.yaml", LONG.replace("400", "1e8"))
    with running(COMMAND, *RUN, cwd=tmp_path):
        eventually(lambda: "to run" in (tmp_path / "log").read_text())
        assert "another psgd-bench is running" in cli(*RUN, cwd=tmp_path, code=2).stderr


def test_a_missing_compiler_is_named_before_any_training(tmp_path):
    write(tmp_path / "suite.yaml", "problems: [rosenbrock]\noptimizers:\n  - {name: kron, compile: true}")
    output = cli(*RUN, "--device", "cpu", cwd=tmp_path, code=2, env=os.environ | {"CXX": "no-such-compiler"})
    assert "suite.yaml:3" in output.stderr and "apt install g++" in output.stderr and "to run" not in output.stderr


@pytest.mark.slow
def test_a_full_disk_gives_a_clear_error_and_an_intact_store(tmp_path):
    write(
        tmp_path / "suite.yaml",
        "{steps: 50, seeds: 20, problems: [rosenbrock], optimizers: [{name: apollo, lr: 1e-3}]}",
    )
    output = cli(
        *RUN, cwd=tmp_path, code=4, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (90_000, 90_000))
    )
    assert "disk full" in output.stderr and "Traceback" not in output.stderr
    stored = len(table(tmp_path / "out", "trials"))
    assert 0 < stored < 20 and "unfinished" in table(tmp_path / "out", "summary")[0]["warnings"][0]
    assert f"{stored} stored" in cli(*RUN, cwd=tmp_path).stderr


def test_timed_contestants_take_turns(tmp_path):
    write(
        tmp_path / "logged.py",
        f"""
        import torch

        class Logged(torch.optim.SGD):
            def __init__(self, params, lr, tag: str):
                super().__init__(params, lr)
                self.tag = tag

            def step(self):
                with open({str(tmp_path / "order")!r}, "a") as file:
                    file.write(self.tag)
                super().step()
        """,
    )
    write(
        tmp_path / "suite.yaml",
        """
        steps: 5
        seeds: 3
        problems: [rosenbrock]
        optimizers: [{name: logged.py:Logged, lr: 1e-4, sweep: {tag: [a, b]}}]
        """,
    )
    cli(*RUN, cwd=tmp_path)
    turns = "".join(tag for tag, _ in itertools.groupby((tmp_path / "order").read_text()))
    assert turns.endswith("ababab")


@pytest.mark.slow
def test_a_probe_warns_on_every_table_falls_back_and_is_stored(tmp_path):
    source = header("""
        class Cycles(Problem):
            stackable, drawn = True, 0
            def model(self):
                if torch.initial_seed() == 7919:  # Seed 1. The look at its behaviour has only seed 0.
                    print("built a model", flush=True)
                return torch.nn.Linear(1, 1)
            def batch(self, step, generator):
                self.drawn += STRIDE
                return (torch.tensor([1.0 + self.drawn]),)
            def loss(self, model, batch):
                return model(batch[0]).square().sum()
            def evaluate(self, model):
                return {"loss": self.loss(model, (torch.ones(1),))}
    """)
    write(tmp_path / "p.py", source.replace("STRIDE", "1"))
    suite = """
        steps: 2
        timed: false
        problems: ["p.py:Cycles", rosenbrock]
        optimizers: [{name: accsgd, lr: 1e-6}, {name: apollo, lr: 1e-6, steps: 3, recipe: {autocast: bfloat16}}]
    """
    command = ("run", write(tmp_path / "s.yaml", suite), "--no-report", "--workers", 1)
    first, again = cli(*command, cwd=tmp_path), cli(*command, cwd=tmp_path)
    assert first.stderr.index("the same batches") < first.stderr.index("final trials")
    assert (
        "Cycles runs its trials alone" in first.stderr
        and "rosenbrock runs its trials alone, not stacked: autocast" in first.stderr
    )
    said = " ".join(again.stdout.split())
    assert "the same batches" in said and "built a model" not in again.stderr
    assert "unequal lengths: accsgd for 2 steps; apollo for 3 steps" in said or "apollo for 3 steps; accsgd" in said
    write(tmp_path / "p.py", source.replace("STRIDE", "0"))
    assert "the same batches" not in " ".join(cli(*command, cwd=tmp_path).stdout.split())


OWN_RATE = """
    class Opt(torch.optim.Optimizer):
        def __init__(self, params, lr=0.1, deaf_steps=10**9):
            super().__init__(params, {"lr": lr})
            self.lr, self.deaf_steps = lr, deaf_steps
        @torch.no_grad()
        def step(self):
            self.deaf_steps -= 1
            for p in self.param_groups[0]["params"]:
                p -= (self.lr if self.deaf_steps > 0 else self.param_groups[0]["lr"]) * p.grad.sign()
"""


def test_an_optimizer_that_ignores_the_schedule_is_refused_unless_it_opts_out(entry, tmp_path):
    write(tmp_path / "o.py", header(OWN_RATE))

    def tried(name):
        try_step(entry("rosenbrock", name, top="steps: 60\nschedule: cosine"), tmp_path, [])

    renamed = OWN_RATE.replace("lr=0.1", "step_size=0.1").replace('"lr": lr', "").replace("= lr,", "= step_size,")
    write(tmp_path / "renamed.py", header(renamed))
    for name in ("'o.py:Opt'", "'renamed.py:Opt', step_size: 0.1", "'torch.optim:Rprop'"):
        with pytest.raises(SuiteError, match=r"it ignores the schedule cosine.*`schedule: constant`"):
            tried(name)
    for name in ("'o.py:Opt', schedule: constant", "'o.py:Opt', deaf_steps: 40", "'torch.optim:ASGD'"):
        tried(name)
    tried("'pytorch_optimizer:Prodigy'")  # Its first steps are lost in rounding.


def test_a_failed_trial_comes_with_a_command_that_repeats_it(tmp_path):
    write(tmp_path / "my suites/o.py", header("""
        class Opt(torch.optim.SGD):
            def step(self):
                self.count = getattr(self, "count", 0) + 1
                assert self.count < 70, "planted"
                super().step()
    """))  # fmt: skip
    text = "problems: [rosenbrock]\noptimizers: [{name: 'o.py:Opt', lr: 1e-4}]\nseeds: 1\nsteps: 80"
    write(tmp_path / "my suites/suite.yaml", text)
    said = cli("run", "my suites/suite.yaml", "--out", "my out", "--no-report", cwd=tmp_path, code=3).stderr
    command = shlex.split(re.search(r"To run it again:\n  psgd-bench (.*)", said)[1])
    assert "AssertionError: planted" in cli(*command, cwd=tmp_path, code=3).stderr


@pytest.mark.parametrize(
    ("arguments", "when"),
    [("self", "True"), ("self, closure=None", "self.param_groups[0]['params'][0].grad is not None")],
)
def test_an_error_that_every_trial_would_meet_exits_2_before_any(tmp_path, arguments, when):
    write(tmp_path / "o.py", header(f"""
        class Opt(torch.optim.SGD):
            def step({arguments}):
                if {when}:
                    raise KeyError("planted")
    """))  # fmt: skip
    write(tmp_path / "suite.yaml", "problems: [rosenbrock]\noptimizers:\n  - sgd\n  - o.py:Opt")
    error = cli(*RUN, cwd=tmp_path, code=2).stderr
    assert (
        "suite.yaml:4: Opt on rosenbrock fails at its first step, so mend it or leave it out: KeyError: 'planted' (at "
        in error
        and not (tmp_path / "out").exists()
    )
