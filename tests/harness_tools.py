"""Driving the harness as a user does, and making stores without training."""

import contextlib
import json
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

from psgd_bench.results.records import Manifest, Outcome, Pairing, Result, Trial
from psgd_bench.results.store import Store

COMMAND = str(Path(sys.executable).with_name("psgd-bench"))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), "utf-8")
    return path


def cli(*arguments, cwd, code=0, **options):
    command = [COMMAND, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=cwd, capture_output=True, text=True, timeout=600, stdin=subprocess.DEVNULL, **options
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def running(*command, cwd, log="log", **options):
    with (cwd / log).open("w") as stream:
        process = subprocess.Popen(list(map(str, command)), cwd=cwd, stdout=stream, stderr=stream, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def table(folder, name):
    return json.loads(cli("export", folder, "--table", name, "--format", "json", cwd=folder).stdout)


def without_seconds(rows):
    return [{key: value for key, value in row.items() if key != "seconds"} for row in rows]


def eventually(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def invent_store(folder, scores, seconds=None, target=None, tuning=None, notes=None):
    """A store whose final trials fall geometrically from 10 to scores[problem][label][seed]; None diverges."""
    folder.mkdir(parents=True, exist_ok=True)
    pairings = []
    with Store(folder, create=True) as store:
        for problem, by_label in scores.items():
            for label, finals in by_label.items():
                pace, results = (seconds or {}).get(label, 1.0), []
                tunes = [("tune", 10_000 + i, 1.0) for i in range((tuning or {}).get(label, 0))]
                for phase, seed, score in [*tunes, *(("final", *item) for item in enumerate(finals))]:
                    trial = Trial(problem, {}, label, {"lr": 0.1}, seed, phase, 10, "float64", 1, "constant", 0, {})
                    values = (
                        [10.0, 20.0] if score is None else [10 * (score / 10) ** (i / 10) for i in range(10)] + [score]
                    )
                    curve = [
                        {"step": i, "gradients": i, "hvps": 0, "seconds": i * pace, "objective": x}
                        for i, x in enumerate(values)
                    ]
                    if score is not None:
                        curve[-1]["test_accuracy"] = 0.5 + 0.1 * seed**2
                    status = "diverged" if score is None else "ok"
                    results.append(
                        Result(trial, Outcome(status, score, 10.0, "objective", 10, 10, 0, 10 * pace, 80), curve)
                    )
                store.add(results)
                keys = {phase: [r.trial.key for r in results if r.trial.phase == phase] for phase in ("tune", "final")}
                pairings.append(Pairing(problem, label, **keys, params={"lr": 0.1}))
        targets = dict.fromkeys(scores, target)
        store.set_manifest(
            Manifest("made up", "steps: 10", {}, 0.01, targets, pairings, complete=True, notes=notes or {})
        )
    return folder
