import contextlib
import json
import os
import shutil
import socket
import sys
from pathlib import Path

import psutil
import pytest
from harness_tools import COMMAND, cli, eventually, gone, running, table, without_seconds, write

import psgd
from psgd_bench.runners.workers.cluster import free_gpu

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
    with contextlib.ExitStack() as second:
        with contextlib.ExitStack() as first:
            assert [free_gpu({"0": "a", "1": "b"}, stack, tmp_path) for stack in (first, second, second)] == [
                "0",
                "1",
                None,
            ]
        assert free_gpu({"0": "a", "1": "b"}, second, tmp_path) == "0"
        assert free_gpu({"0": "c"}, second, tmp_path) == "0"  # Another job's first GPU.
