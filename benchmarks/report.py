"""The report's size, and the time to write and to open it: python -m benchmarks.report

The stores are invented, with curves of 21 points and three metrics. It needs Chromium on the PATH.
"""

import argparse
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import sync_playwright

from benchmarks.common import command, hardware, table
from psgd_bench.results.storage.records import FIRST_TUNING_SEED, Design, Entry, Manifest, Outcome, Result, Trial
from psgd_bench.results.storage.store import Store

PROBLEMS, TUNING_TRIALS, SEEDS = 10, 32, 8
QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def _result(problem: str, label: str, options: dict[str, float], seed: int, skill: float, points: int) -> Result:
    phase = "tune" if seed >= FIRST_TUNING_SEED else "final"
    trial = Trial(problem, {}, label, options, seed, phase, 1000, "float32", 50, "cosine", 0, {})
    noise, steps = np.random.default_rng(int(trial.key, 16)), np.linspace(0, 1000, points).astype(int)
    end = skill + 0.2 * np.log10(options["lr"] / 0.01) ** 2 + 0.3 * (options["momentum"] - 0.8) ** 2
    losses = end + (4 - end) * np.exp(-steps / 150) + noise.normal(0, 0.01, points)
    curve = [
        {"step": step, "gradients": step, "hvps": 0, "seconds": step * skill / 100}
        | {"val_loss": loss, "train_loss": loss + noise.normal(0, 0.03), "val_accuracy": float(np.exp(-loss / 2))}
        for step, loss in zip(steps.tolist(), losses.tolist())
    ]
    first, last = curve[0]["val_loss"], curve[-1]["val_loss"]
    return Result(trial, Outcome("ok", last, first, "val_loss", 1000, 1000, 0, 10 * skill, 10**6), curve)


def invent(folder: Path, contestants: int, points: int, problems: int = PROBLEMS) -> None:
    folder.mkdir()
    noise, entries = np.random.default_rng(0), []
    names, labels = [f"problem_{i}" for i in range(problems)], [f"optimizer_{i}" for i in range(contestants)]
    with Store(folder, create=True) as store:
        for problem, label in ((problem, label) for problem in names for label in labels):
            skill, tried = noise.uniform(1, 1.5), noise.uniform(size=(TUNING_TRIALS, 3)).tolist()
            settings = [{"lr": 10 ** (-4 * a), "momentum": b, "weight_decay": 10 ** (-3 * c)} for a, b, c in tried]
            tuning = [_result(problem, label, each, FIRST_TUNING_SEED, skill, 21) for each in settings]
            best = min(tuning, key=lambda result: result.outcome.rank_score(False)).trial.options
            finals = [_result(problem, label, best, seed, skill, points) for seed in range(SEEDS)]
            store.add([(result.trial.key, result) for result in tuning + finals])
            tune_ids, final_ids = ([result.trial.key for result in each] for each in (tuning, finals))
            entries.append(Entry(problem, label, tune_ids, final_ids, best, list(best), searches=[TUNING_TRIALS]))
        manifest = Manifest("invented", "", {}, 0.01, dict.fromkeys(names), entries, complete=True)
        manifest.designs = dict.fromkeys(names, Design(labels[0], [SEEDS]))
        store.set_manifest(manifest)


def written(folder: Path) -> tuple[float, float]:
    """The seconds until the page is there, and until figures/ is too."""
    start = time.time()
    subprocess.run(command("report", folder), check=True, stderr=subprocess.DEVNULL)
    return (folder / "report.html").stat().st_mtime - start, time.time() - start


def opened(path: Path) -> tuple[float, float]:
    """The seconds from opening the page until its first figure is drawn, and then to hide a contestant."""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_BROWSER).new_page()
        start = time.perf_counter()
        page.goto(path.as_uri())
        figure = page.locator("figure").first
        figure.scroll_into_view_if_needed()
        page.wait_for_selector("figure[data-drawn]")
        ready, drawn = time.perf_counter(), figure.get_attribute("data-drawn")
        page.locator("[name=who]").first.uncheck()
        page.wait_for_function("drawn => document.querySelector('figure').dataset.drawn > +drawn", arg=drawn)
        return ready - start, time.perf_counter() - ready


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--contestants", type=int, nargs="+", default=[25, 50, 100])
    parser.add_argument("--points", type=int, default=21, help="of each final trial's curve")
    arguments, rows = parser.parse_args(), []
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as scratch:
        for count in arguments.contestants:
            invent(folder := Path(scratch) / str(count), count, arguments.points)
            seconds = [*written(folder), *opened(folder / "report.html")]
            size, trials = (folder / "report.html").stat().st_size / 1e6, count * PROBLEMS * (TUNING_TRIALS + SEEDS)
            rows.append([str(count), f"{trials:,}", f"{size:.1f} MB", *(f"{x:.1f} s" for x in seconds)])
    table(["Contestants", "Trials", "Page", "Written in", "With `figures/`", "Usable in", "To hide one"], rows)


if __name__ == "__main__":
    main()
