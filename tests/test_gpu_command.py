"""`python -m benchmarks.gpu` goes on past a part that fails, crashes or hangs."""

import os
import sys
import time

import psutil
import pytest
from harness_tools import eventually, gone

from benchmarks.gpu import report
from benchmarks.gpu.__main__ import claimed
from benchmarks.gpu.running import Part, run

HANG = """
import signal, subprocess, time
from benchmarks.gpu.records import emit
signal.signal(signal.SIGINT, signal.SIG_IGN)
emit("child", pid=subprocess.Popen(["sleep", "60"]).pid)
time.sleep(60)
"""


def python(name, code, limit=30):
    return Part(name, [sys.executable, "-S", "-c", code], limit)


def test_it_goes_on_past_failures_and_time_limits():
    parts = [
        python("raises", "1 / 0"),
        python("killed", "import os; os.kill(os.getpid(), 9)"),
        Part("absent", ["/no/such/program"], 30),
        python("hangs", HANG, limit=1.5),
        python("passes", "pass"),
    ]
    reports = []
    run(parts, dict(os.environ), time.monotonic() + 30, lambda _: reports.append(report.details(parts)), grace=0.1)
    assert [part.status for part in parts] == ["failed", "failed", "failed", "timed out", "passed"]
    assert "ZeroDivisionError" in reports[1] and "Killed" not in reports[1] and "Killed" in reports[-1]
    (child,) = parts[3].records
    eventually(lambda: all(gone(each) for each in psutil.process_iter() if each.pid == child["pid"]), seconds=2)

    late = [python("cut short", "import time; time.sleep(60)"), python("too late", "pass")]
    run(late, dict(os.environ), time.monotonic() + 0.2, lambda _: None, grace=0.1)
    assert [part.status for part in late] == ["timed out", "not run"]
    assert "1 of 7 parts passed" in report.summary(parts + late, "cuda", 0.1)


def test_a_second_run_keeps_the_first_ones_results(tmp_path):
    out = tmp_path / "runs" / "gpu.md"
    claimed(out).write_text("figures")
    assert [claimed(out).name, claimed(out).name] == ["gpu-2.md", "gpu-3.md"]
    assert out.read_text() == "figures"
    with pytest.raises(OSError, match="is a folder"):
        claimed(out.parent)
