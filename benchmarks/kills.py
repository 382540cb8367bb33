"""Kill a run at random moments, and compare its end with an unbroken run's: python -m benchmarks.kills"""

import argparse
import contextlib
import random
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.common import command, quietly
from psgd_bench.results import load_results

SUITE = """
steps: 500
seeds: 3
schedule: cosine
checkpoint_every: 0.05
problems: [logistic_regression, tensor_decomposition]
optimizers: [kron_whiten, lra_newton, apollo, {name: kron_newton, dQ: EQ}]
"""


def _alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _same(first: Path, second: Path) -> bool:
    frames = [
        [r.trials().drop(columns="seconds"), r.curves().drop(columns="seconds")]
        for r in map(load_results, (first, second))
    ]
    return all(a.equals(b) for a, b in zip(*frames))


def main(kills: int, folder: Path) -> bool:
    (folder / "suite.yaml").write_text(SUITE)
    run = command("run", folder / "suite.yaml", "--no-report", "--out")
    quietly([*run, str(folder / "unbroken")])
    start = time.monotonic()
    quietly([*run, str(folder / "unbroken")])
    start_up = time.monotonic() - start
    generator, done, orphans, matches, resumed = random.Random(0), 0, 0, [], 0
    while done < kills or (folder / str(len(matches))).exists():
        out = folder / str(len(matches))
        with (folder / "log").open("w") as log:
            process = subprocess.Popen([*run, out], stdout=log, stderr=log)
        try:
            code = process.wait(generator.uniform(0.5 * start_up, start_up + 3) if done < kills else None)
        except subprocess.TimeoutExpired:
            workers = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(generator.choice([signal.SIGKILL] * 3 + [signal.SIGTERM, signal.SIGINT]))
            process.wait()
            time.sleep(0.5)
            done, orphans = done + 1, orphans + sum(map(_alive, workers))
        else:
            matches.append(code == 0 and _same(out, folder / "unbroken"))
        resumed += (folder / "log").read_text().count("resumes from its checkpoint")
    print(f"{done} kills, {resumed} resumes in mid-trial, {orphans} workers left behind")
    print(f"{sum(matches)} of {len(matches)} interrupted runs ended with the unbroken run's trials and curves")
    return all(matches) and not orphans


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    with tempfile.TemporaryDirectory() as scratch:
        raise SystemExit(not main(parser.parse_args().kills, Path(scratch)))
