import contextlib
import json
import os
import shlex
import shutil
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest
from harness_tools import COMMAND, ROOT, cli, eventually, gone, header, running, table, without_seconds, write
from packaging.requirements import Requirement
from script_tools import QUICK, edited

import psgd
from psgd_bench.runners.workers.remote import free_devices
from psgd_bench.suites.errors import needs_extra

DASK = Path(sys.executable).with_name("dask")
LOOPBACK = ("--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0", "--no-dashboard")
RUN = ("run", "suite/suite.yaml", "--no-report", "--out")


def worker(address, folder, **options):
    folder.mkdir()
    return running(
        DASK,
        "worker",
        address,
        *LOOPBACK,
        "--nthreads",
        1,
        "--no-nanny",
        "--local-directory",
        folder,
        cwd=folder,
        **options,
    )


@pytest.fixture
def address(tmp_path):
    with running(
        DASK,
        "scheduler",
        *LOOPBACK,
        "--port",
        0,
        "--scheduler-file",
        "scheduler.json",
        cwd=tmp_path,
        log="scheduler.log",
    ):
        file = tmp_path / "scheduler.json"
        yield json.loads(
            eventually(lambda: file.is_file() and file.read_text().strip().endswith("}") and file.read_text())
        )["address"]


@pytest.mark.slow
def test_workers_get_the_clients_variables_and_secrets(tmp_path, address):
    write(tmp_path / "suite/mine.py", """
        import torch
        class Mine(torch.optim.SGD):
            def __init__(self, params, lr=1e-4, given="", password=""):
                super().__init__(params, lr)
                self.values = given, password
            def step(self):
                self.steps = getattr(self, "steps", 0) + 1
                if self.steps < 15:  # So that the check before the run doesn't meet it.
                    return super().step()
                is_right = self.values == ("MADE-UP-A", "MADE-UP-B")
                raise RuntimeError(f"{is_right} for {self.values}")
    """)  # fmt: skip
    write(tmp_path / "suite/suite.yaml", """
        seeds: 1
        problems: [rosenbrock]
        optimizers: [{name: "mine.py:Mine", lr: 1e-4, given: "${GIVEN}", password: MADE-UP-B}]
    """)  # fmt: skip
    with worker(address, tmp_path / "worker", env=os.environ | {"GIVEN": "the worker's own"}):
        done = cli(*RUN, "out", "--scheduler", address, cwd=tmp_path, code=3, env=os.environ | {"GIVEN": "MADE-UP-A"})
    assert "True for ('${GIVEN}', '${SECRET_" in done.stderr and "MADE-UP" not in done.stderr


@pytest.mark.slow
def test_a_cluster_gives_the_local_scores_even_when_a_worker_is_killed(tmp_path, address):
    write(tmp_path / "code/pace.py", "PAUSE = 0.01")
    write(tmp_path / "code/mine.py", """
        import os, time, psgd, pace
        class Mine(psgd.KronWhiten):
            def step(self, closure):
                time.sleep(pace.PAUSE)
                if "MARK" in os.environ:
                    open(os.environ["MARK"], "w").write(__file__)
                return super().step(closure)
    """)  # fmt: skip
    write(tmp_path / "suite/suite.yaml", """
        steps: 60
        seeds: 3
        problems: [logistic_regression]
        optimizers: [{name: ../code/mine.py:Mine, lr: 0.01}, {name: kron_newton, tune: {lr: [0.03, 0.1, 0.3]}}]
    """)  # fmt: skip
    cli(*RUN, "local", cwd=tmp_path)
    mark = tmp_path / "mark"
    with (
        worker(address, tmp_path / "a", env={**os.environ, "MARK": str(mark)}) as victim,
        worker(address, tmp_path / "b"),
    ):
        eventually(lambda: all("Registered to" in (tmp_path / name / "log").read_text() for name in "ab"))
        with running(COMMAND, *RUN, "remote", "--scheduler", address, cwd=tmp_path) as client:
            assert eventually(lambda: mark.is_file() and mark.read_text()).startswith(
                str(tmp_path / "a")
            )  # A shipped copy.
            children = psutil.Process(victim.pid).children(recursive=True)
            victim.kill()
            assert client.wait(300) == 0, (tmp_path / "log").read_text()
        eventually(lambda: all(map(gone, children)), 30)
    for name in ("trials", "curves"):
        assert without_seconds(table(tmp_path / "remote", name)) == without_seconds(table(tmp_path / "local", name))


@pytest.mark.slow
def test_stored_trials_are_checked_where_they_would_run(tmp_path, address):
    write(tmp_path / "suite/p.py", header("""
        class P(Problem):
            def model(self):
                return torch.nn.ParameterList([torch.ones(1)])
            def loss(self, model, batch):
                return model[0].sum() * len(os.path.expandvars("$GAIN"))
    """))  # fmt: skip
    write(
        tmp_path / "suite/suite.yaml", "{steps: 2, seeds: 2, problems: [p.py:P], optimizers: [{name: accsgd, lr: 1}]}"
    )
    with worker(address, tmp_path / "a", env={**os.environ, "GAIN": "1"}):
        for said in ("2 to run (2 new)", "0 to run"):
            assert said in cli(*RUN, "out", "--scheduler", address, cwd=tmp_path).stderr
    assert "2 to run (2: behaviour changed)" in cli(*RUN, "out", cwd=tmp_path).stderr


def test_a_worker_with_other_code_is_refused(tmp_path, address):
    copy = shutil.copytree(Path(psgd.__file__).parent, tmp_path / "other/psgd")
    (copy / "_preconditioners/noise.py").write_text(
        (copy / "_preconditioners/noise.py").read_text("utf-8") + "# edited\n", "utf-8"
    )
    with worker(address, tmp_path / "a", env={**os.environ, "PYTHONPATH": str(copy.parent)}):
        eventually(lambda: "Registered to" in (tmp_path / "a/log").read_text())
        assert "has other code" in cli("run", "smoke", "--scheduler", address, cwd=tmp_path, code=2).stderr


def test_an_interrupted_run_stops_its_trials_on_the_cluster(tmp_path, address):
    write(
        tmp_path / "suite/suite.yaml",
        "{steps: 1e9, seeds: 1, problems: [rosenbrock], optimizers: [{name: apollo, lr: 1e-5}]}",
    )
    with worker(address, tmp_path / "a") as host:
        with running(COMMAND, *RUN, "out", "--scheduler", address, cwd=tmp_path):
            children = eventually(
                lambda: [p for p in psutil.Process(host.pid).children() if "workers.main" in str(p.cmdline())]
            )
        eventually(lambda: all(map(gone, children)), 60)


def test_an_unreachable_scheduler_is_bad_input(tmp_path, monkeypatch):
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "1s")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        output = cli("run", "smoke", "--scheduler", f"tcp://127.0.0.1:{closed.getsockname()[1]}", cwd=tmp_path, code=2)
    assert "can't reach" in output.stderr


def test_a_gpu_is_lent_to_one_trial_at_a_time(tmp_path):
    gpus = {"0": "a", "1": "b", "2": "c"}
    with contextlib.ExitStack() as second:
        with contextlib.ExitStack() as first:
            assert free_devices(gpus, 2, first, tmp_path) == ["0", "1"]
            assert free_devices(gpus, 2, second, tmp_path) == []  # And it holds none while it waits.
            assert [free_devices(gpus, 1, second, tmp_path) for _ in range(2)] == [["2"], []]
        assert free_devices(gpus, 1, second, tmp_path) == ["0"]
        assert free_devices({"0": "d"}, 1, second, tmp_path) == ["0"]  # Another job's first GPU.


SLOW = """
    import os, time, psgd
    class Slow(psgd.AccSGD):
        def step(self):
            if self._progress["steps"] < 12:  # The checks take fewer, and are no progress.
                return super().step()
            time.sleep(float(os.environ.get("PAUSE", 0)))
            if "MARK" in os.environ:
                open(os.environ["MARK"], "w").write(f"{os.getpid()} {os.environ['MALLOC_TRIM_THRESHOLD_']}")
            super().step()
"""


def write_slow_suite(folder, steps, checkpoint_every):
    write(folder / "slow.py", SLOW)
    write(folder / "suite.yaml", f"""
        steps: {steps}
        seeds: 1
        checkpoint_every: {checkpoint_every}
        problems: [logistic_regression]
        optimizers: [{{name: 'slow.py:Slow', lr: 0.01}}]
    """)  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint_every", [0.1, 1000])
def test_a_trial_outlives_any_number_of_evictions_only_if_it_gets_further(tmp_path, address, checkpoint_every):
    write_slow_suite(tmp_path / "suite", 300, checkpoint_every)
    mark, evicted = tmp_path / "mark", []

    def next_trial():
        words = mark.read_text().split() if mark.is_file() else []
        return len(words) == 2 and words[0] not in evicted and words

    environment = {**os.environ, "MARK": str(mark), "PAUSE": "0.1", "MALLOC_TRIM_THRESHOLD_": "65536"}
    with (
        worker(address, tmp_path / "a", env=environment),
        running(COMMAND, *RUN, "remote", "--scheduler", address, cwd=tmp_path) as client,
    ):
        for _ in range(6 if checkpoint_every < 1 else 5):
            pid, threshold = eventually(next_trial)
            evicted.append(pid)
            time.sleep(2)
            psutil.Process(int(pid)).terminate()
        assert client.wait(300) == (0 if checkpoint_every < 1 else 3), (tmp_path / "log").read_text()
    assert int(threshold) == 512 << 20  # Ours, and not that of Dask's nanny.
    if checkpoint_every < 1:
        cli(*RUN, "local", cwd=tmp_path)
        assert without_seconds(table(tmp_path / "remote", "curves")) == without_seconds(
            table(tmp_path / "local", "curves")
        )
    else:
        assert "lost 5 workers in a row" in table(tmp_path / "remote", "trials")[0]["error"]


@pytest.mark.slow
def test_it_says_when_no_workers_are_left_and_goes_on_with_new_ones(tmp_path, address):
    write_slow_suite(tmp_path / "suite", 20, 60)
    mark, log = tmp_path / "mark", tmp_path / "log"
    with running(COMMAND, *RUN, "out", "--scheduler", address, cwd=tmp_path) as client:
        eventually(lambda: "no workers yet" in log.read_text())
        with worker(address, tmp_path / "a", env={**os.environ, "MARK": str(mark), "PAUSE": "1"}):
            eventually(mark.is_file)
        eventually(lambda: "no workers left" in log.read_text())
        with worker(address, tmp_path / "b"):
            assert client.wait(300) == 0


SBATCH = """
import pathlib, subprocess, sys, psutil
script, log = pathlib.Path(sys.argv[1]).read_text(), open("jobs.log", "a")  # It is deleted once submitted.
job = subprocess.Popen(["bash", "-c", script], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
print(job.pid, psutil.Process(job.pid).create_time(), file=open("jobs", "a"))
print("Submitted batch job", job.pid)
"""
SCANCEL = """
import contextlib, pathlib, sys, psutil
with contextlib.suppress(psutil.NoSuchProcess):
    job = psutil.Process(int(sys.argv[1]))
    if f"{job.pid} {job.create_time()}" in pathlib.Path("jobs").read_text().splitlines():  # Ids are used again.
        for process in [job, *job.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
"""


@pytest.mark.slow
def test_the_slurm_example_outlasts_its_jobs(tmp_path):
    example = (ROOT / "examples/slurm.py").read_text("utf-8")
    for real, here in {"ib0": "lo", "230m": "20s", "4m": "1s", "cuda": "cpu", "16GB": "4GB"}.items():
        assert f'"{real}"' in example
        example = example.replace(f'"{real}"', f'"{here}"')
    write(tmp_path / "example.py", example)
    for name, script in {"sbatch": SBATCH, "scancel": SCANCEL}.items():
        write(tmp_path / "bin" / name, f"#!{sys.executable}\n{script}").chmod(0o755)
    write_slow_suite(tmp_path, 300, 0.5)
    environment = {**os.environ, "PAUSE": "0.1", "PATH": f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    with running(sys.executable, "example.py", cwd=tmp_path, env=environment) as client:
        assert client.wait(500) == 0, (tmp_path / "log").read_text()
    assert len((tmp_path / "jobs").read_text().splitlines()) > 1
    assert "resumes from its checkpoint" in (tmp_path / "log").read_text()
    cli("run", "suite.yaml", "--no-report", "--out", "local", cwd=tmp_path)
    there, here = (without_seconds(table(tmp_path / name, "curves")) for name in ("runs/suite", "local"))
    assert there == here


def test_a_missing_extra_is_installed_by_the_names_of_its_packages():
    command = shlex.split(needs_extra("--scheduler", "dask").partition(": ")[2])
    assert command[:4] == [sys.executable, "-m", "pip", "install"]
    assert [Requirement(each).name for each in command[4:]] == ["dask", "dask-jobqueue"]


@pytest.mark.slow
def test_a_script_is_checked_and_run_on_two_ranks_of_a_worker(tmp_path, address):
    edits = QUICK | {
        "# made": "import torch.distributed as d; d.init_process_group('gloo'); assert os.environ['ON_A_WORKER']",
        "# ended": "d.barrier(); d.destroy_process_group()",
    }
    write(tmp_path / "suite/train.py", edited(edits))
    problem = "{script: train.py, launcher: torchrun --nproc-per-node 2}"
    write(tmp_path / "suite/suite.yaml", f"problems: [{problem}]\noptimizers: [{{name: kron, lr: 0.01}}]\nseeds: 1")
    with worker(address, tmp_path / "worker", env=os.environ | {"ON_A_WORKER": "1"}):
        cli(*RUN, "out", "--scheduler", address, cwd=tmp_path)
    (row,) = table(tmp_path / "out", "trials")
    assert row["status"] == "ok" and row["params"]["shard"] and (tmp_path / "out/trials" / row["trial"]).is_dir()
