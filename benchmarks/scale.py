"""Time and memory with 1,000 and 10,000 stored trials, and a worker's memory: python -m benchmarks.scale"""

import contextlib
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import command, hardware, quietly, table
from psgd_bench.runners.session import planned
from psgd_bench.runners.training.jobs import Job
from psgd_bench.suites import load_suite

SUITE = """
steps: 20
seeds: 10
timed: false
problems: [logistic_regression]
optimizers: [{name: kron_whiten, sweep: {lr: {log: [1e-4, 1e-1], points: CONTESTANTS}}}]
"""


def _cost(arguments: list[str]) -> tuple[float, float]:
    """Seconds, and the peak resident gigabytes of the command and its workers together."""
    start, peak = time.perf_counter(), 0
    process = psutil.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(p.memory_info().rss for p in [process, *process.children(recursive=True)]))
        time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"{arguments} exited with {process.returncode}")
    return time.perf_counter() - start, peak / 1e9


def stored(folder: Path) -> None:
    rows: dict[str, list[str]] = {}
    for trials in (1000, 10_000):
        suite, out = folder / f"{trials}.yaml", folder / str(trials)
        suite.write_text(SUITE.replace("CONTESTANTS", str(trials // 10)))
        run = command("run", suite, "--out", out, "--no-report")
        quietly(run)
        commands = {"run --dry-run": [*run, "--dry-run"], "run --no-report": run}
        commands |= {
            f"export --table {t}": command("export", out, "--table", t, "--format", "json")
            for t in ("trials", "curves", "summary")
        }
        for name, arguments in commands.items():
            rows.setdefault(name, []).append("{:.1f} s, {:.2f} GB".format(*_cost(arguments)))
    table(["Command", "1,000 trials", "10,000 trials"], [[f"`{name}`", *cells] for name, cells in rows.items()])


def worker(folder: Path) -> None:
    (folder / "w.yaml").write_text(
        "{steps: 10, problems: [logistic_regression], optimizers: [kron_whiten, kron_newton, adamw, lra_newton]}"
    )
    with planned(load_suite(folder / "w.yaml"), "cpu") as session:
        process = psutil.Process(session.planner.start().pid)
        for count in range(1, 1001):
            trial = session.plan.entries[count % 4].trial({"lr": 0.01}, count, "final")
            (result,) = session.planner.run(Job([trial], folder, folder), lambda _: None)
            assert result and result.outcome.status == "ok"
            if count in (100, 500, 1000):
                print(f"a worker after {count} trials: {process.memory_info().rss / 1e6:.0f} MB")


if __name__ == "__main__":
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        stored(Path(scratch))
        worker(Path(scratch))
