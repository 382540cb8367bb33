import json
import signal
import sqlite3
import time
from contextlib import closing
from dataclasses import replace

import pytest
from harness_tools import COMMAND, cli, eventually, invent_store, running, write

from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.storage.status import Owner, Status, read_status, write_status
from psgd_bench.results.text.status import status_of, status_text
from psgd_bench.runners.rounds.entries import RunningEntry

HELD = """
    import pathlib, time, psgd
    class Held(psgd.AccSGD):
        def __init__(self, params, lr=1e-4, fault="none"):
            super().__init__(params, lr)
            self.fault, self.count = fault, 0
        def step(self):
            self.count += 1
            if self.count == 15 and self.fault == "raise":
                raise KeyError("planted")
            if self.count >= 15 and self.fault == "wait":
                time.sleep(0.6 if self.count == 15 else 1000)
            super().step()
"""
SUITE = """
    steps: 20
    seeds: 1
    problems: [rosenbrock]
    optimizers:
      - {name: accsgd, lr: 1e-5}
      - {name: accsgd, lr: 10, label: wild}
      - {name: held.py:Held, lr: 1e-5, sweep: {fault: [raise, wait]}}
"""
RUN = ("run", "suite.yaml", "--out", "out", "--no-report", "--workers", "1")


@pytest.mark.slow
def test_a_run_is_watched_to_each_kind_of_end(tmp_path):
    write(tmp_path / "held.py", HELD)
    suite, folder = write(tmp_path / "suite.yaml", SUITE), tmp_path / "out"

    def is_held(process):
        status = read_status(folder)
        return status and status.process.pid == process.pid and [job.step for job in status.running] == [15]

    with running(COMMAND, *RUN, cwd=tmp_path) as process:
        eventually(lambda: is_held(process))
        with closing(sqlite3.connect(folder / "results.sqlite")) as store:
            store.execute("BEGIN EXCLUSIVE")  # It must not need the store.
            found = json.loads(cli("status", "out", "--json", cwd=tmp_path).stdout)
        assert [found[key] for key in ("state", "phase", "phase_trials_done", "phase_trials")] == [
            "running",
            "final trials",
            3,
            4,
        ]
        assert found["running"] == [
            {"problem": "rosenbrock", "optimizer": "Held[fault=wait]", "trials": 1, "step": 15, "steps": 20}
        ]
        assert (found["diverged"], found["failed"], found["failures"][0]["error"]) == (1, 1, "KeyError: 'planted'")
        assert [leader["optimizer"] for leader in found["leaders"]] == ["accsgd"] and found["seconds_left"] > 0
        assert "step 15 of 20" in status_text(status_of(folder))
        process.kill()
        eventually(lambda: status_of(folder).state == "killed")  # Also before its parent has collected it.
    write(suite, SUITE.replace("accsgd, lr: 10", "accsgd, lr: -1"))
    cli(*RUN, cwd=tmp_path, code=2)
    assert status_of(folder).state == "killed"
    write(suite, SUITE)
    with running(COMMAND, *RUN, cwd=tmp_path) as process:
        eventually(lambda: is_held(process))
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130 and status_of(folder).state == "interrupted"
    write(suite, SUITE.partition("      - {name: held")[0])
    cli(*RUN, cwd=tmp_path)
    written = status_of(folder)
    (folder / ".status.json").write_text("{")
    stored = status_of(folder)
    assert written.state == stored.state == "finished" and written.trials_done == stored.trials_done == 2
    assert written.leaders == stored.leaders and written.seconds_left is None


def test_a_run_on_another_machine_is_judged_by_its_silence(tmp_path):
    with pytest.raises(StoreError, match=r"has no results\.sqlite"):
        status_of(tmp_path)
    invent_store(tmp_path, {"p": {"a": [1.0]}})
    elsewhere = replace(Owner.this_process(), host="another", pid=2**30)
    for age, state in ((5, "running"), (100, "unresponsive")):
        write_status(tmp_path, Status("s", "running", "tuning", 0, time.time() - age, process=elsewhere))
        assert status_text(status_of(tmp_path)).startswith(f"s: {state}")


def test_the_steps_to_come_are_the_rest_of_the_whole_cost(entry):
    top = "steps: 8\nseeds: {min: 4, max: 16}\nreference: adamw\nspeedup: [1, 2]\ntuning: {budget: 20}"
    running_entry = RunningEntry(entry("rosenbrock", "adamw", top=top))
    for end, seeds in enumerate((4, 16)):
        longer = running_entry.cost()[end] - 20 - seeds
        assert running_entry.steps_to_come(end) == (8 * seeds, 8 * (20 - len(running_entry.tune)) + 16 * longer)
