"""What the commands print fits the terminal, loses nothing, and ends with the answer."""

import re
from dataclasses import replace

import pytest
from harness_tools import invent_store
from rich.cells import cell_len
from typer.testing import CliRunner

from benchmarks import report
from psgd_bench.cli import app
from psgd_bench.results.analysis.gate.finding import Finding
from psgd_bench.results.storage.baseline import BaselineEntry, Seed
from psgd_bench.results.storage.records import Ablation, Ladder, Result, Rung
from psgd_bench.results.storage.store import Store
from psgd_bench.results.text import check_output
from psgd_bench.results.text.terminal import print_table, wrapped

LABELS = [
    "kron_whiten[dQ=Q0.5EQ1.5, preconditioner_max_skew=inf]",
    "優化器" * 20,
    "x" * 130,
    "\x1b[2J\r[b]a\n\x9b\u202e",
]


@pytest.fixture(autouse=True)
def few_resamples(monkeypatch):
    """A speed-up's bootstrap would take most of these tests' time."""
    monkeypatch.setattr("psgd_bench.results.analysis.speedups._RESAMPLES", 40)


def printed(*arguments, columns=80):
    done = CliRunner().invoke(app, list(map(str, arguments)), env={"COLUMNS": str(columns)}, catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.output


def with_speedups(store, manifest):
    for reference in (entry for entry in manifest.entries if entry.label == "optimizer_0"):
        for run in store.trials(reference.final_ids).values():
            for steps, change in ((250, 1), (4000, -0.4)):
                trial = replace(run.trial, steps=steps, phase="speedup")
                outcome = replace(run.outcome, score=run.outcome.score + change + run.trial.seed**2 / 500)
                store.add([(trial.key, Result(trial, outcome, run.curve()))])
                reference.speedup_ids.append(trial.key)


def findings():
    seeds = [Seed(seed=0, status="ok", score=1.0, initial_score=9, evaluations=9, state_bytes=8, relative_time=2)]
    entries = [BaselineEntry(problem=label, optimizer=label, suite={}, options={}, seeds=seeds) for label in LABELS]
    return [Finding(entry, seeds, regressions=["score worse by a lot"] * 5, culprits=[0]) for entry in entries]


@pytest.fixture(scope="module")
def hard(tmp_path_factory):
    """Awkward labels, speed-ups, a ladder, an ablation, a failure, a note and a recorded check."""
    folder = tmp_path_factory.mktemp("hard") / "out"
    report.invent(folder, 6, 5, problems=3)
    with Store(folder) as store:
        manifest = store.manifest()
        with_speedups(store, manifest)
        names = {f"optimizer_{i}": label for i, label in enumerate(LABELS, 2)}
        for entry in manifest.entries:
            entry.label = names.get(entry.label, entry.label)
        for name, run in store.trials(manifest.entries[5].final_ids[:1]).items():
            outcome = replace(run.outcome, status="failed", score=None, error="Traceback\nOops: \x1b[2J")
            store.add([(name, Result(run.trial, outcome, run.curve()))])
        manifest.ladders = [
            Ladder("wider", "width", [Rung(f"problem_{i}", 2**i, 10**i) for i in range(3)], "problem_0")
        ]
        for design in manifest.designs.values():
            design.ablations = {LABELS[0]: Ablation("optimizer_1", "optimizer_1", "dQ")}
        manifest.notes, manifest.complete = {"problem_1": "These images are JPEGs."}, False
        store.set_manifest(manifest)
        commit = {"commit": "a" * 40, "dirty": True, "subject": "Mend it " * 9}
        run = {"suite": "s", "time": "2026-01-01T00:00", "environment": {}, "wandb": {}}
        store.add_check(run | commit | check_output.history_record(findings()))
    return folder


@pytest.mark.parametrize("columns", [60, 80, 120])
def test_every_line_fits_and_no_label_controls_the_terminal(hard, columns, monkeypatch, capsys):
    monkeypatch.chdir(hard.parent)
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr("psgd_bench.results.report.history.plot_history", lambda *_: [])
    check_output.print_findings("suite", findings())
    outputs = [capsys.readouterr().out]
    for command in (["show"], ["show", "--details"], ["history"], ["compare", *LABELS[2:]]):
        outputs.append(printed(command[0], "out", *command[1:], columns=columns))
    for output in outputs:
        prose = [line for line in output.split("\n") if not line.startswith("  psgd-bench trial ")]  # To be pasted.
        assert max(map(cell_len, prose)) <= columns
        assert "\\x1b[2J" in output and output.replace("\n", "").isprintable()
    assert all(title in outputs[1] for title in ("Ladder of wider", "Ablations", "Wins, ties and losses"))


def test_nothing_that_matters_is_lost_or_said_twice(hard):
    said = " ".join(printed("show", hard).split())
    for part in ("1 of 8 seeds failed", "the run is unfinished", "These images are JPEGs", "Oops", "interval: The"):
        assert said.count(part) == 1, part
    ending = said.partition("The answer")[2]
    assert all(part in ending for part in ("problem_2: ", "unfinished", "under the tables above", "over optimizer_0"))
    assert "lr=" not in said and "lr=" in printed("show", hard, "--details")


def test_one_problem_takes_one_screen(tmp_path):
    report.invent(tmp_path / "out", 3, 5, problems=1)
    with Store(tmp_path / "out") as store:
        with_speedups(store, manifest := store.manifest())
        manifest.warnings = {"problem_0": ["a warning of the usual length, which takes most of a line"]}
        store.set_manifest(manifest)
    tables, _, ending = printed("show", tmp_path / "out").partition("settings and costs")[0].rpartition("\n\n")
    assert len(f"{tables}\n\n{ending}settings and costs\nreport".splitlines()) <= 24
    assert "by seconds" in tables and tables.count("warning:") == 1 and "ranks first" in ending


def test_details_compare_with_the_leader_where_there_is_no_reference(tmp_path):
    invent_store(tmp_path, {"p": {"a": [1.0, 1.1, 1.2], "b": [2.0, 2.1, 2.2]}})
    assert "b is worse than a (difference +1" in printed("show", tmp_path, "--details")


def test_a_split_table_repeats_its_names_and_cuts_nothing(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "80")
    cells = [f"+0.{i} (+0.{i}01 to +0.{i}99)" for i in range(9)]
    print_table(["#", "optimizer", *"abcdefghi"], [["1", "mine", *cells], ["2", "y" * 99, *"–" * 9]], [1])
    parts = capsys.readouterr().out.split("\n\n")
    assert len(parts) > 1 and all(re.search(r"(?m)^1 +mine ", part) and part.count("y") == 99 for part in parts)
    assert all("".join(parts).count(cell) == 1 for cell in cells)


@pytest.mark.parametrize("whole", ["`psgd-bench show 'my results' --details`", "a-long/" * 20, "`seeds: 40`"])
def test_a_path_or_a_command_is_never_broken(monkeypatch, whole):
    monkeypatch.setenv("COLUMNS", "80")
    assert all(whole in wrapped(f"{'a ' * count}{whole} and more") for count in range(40))
