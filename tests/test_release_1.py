"""What release 3fd5eb5 stored still opens, and what it named still works. fixtures/make_v1.py made the files."""

import contextlib
import csv
import importlib
import inspect
import io
import json
import pickle
import shutil
import sqlite3

import pytest
import torch
import typer
from harness_tools import FIXTURES, cli, table

import psgd
from psgd_bench.cli import app
from psgd_bench.results import load_results
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.store import Store
from psgd_bench.results.wandb.runs import study_uploads
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.planning.options import optimizer_options
from psgd_bench.runners.training import checkpoints
from psgd_bench.suites import plugins
from psgd_bench.suites.format import schema
from psgd_bench.suites.format.options import constructor_options
from psgd_bench.suites.registry import PROBLEMS

OWN = FIXTURES / "own"
SURFACE = json.loads((FIXTURES / "surface.json").read_text("utf-8"))


def assert_exports_as_then(folder, fixtures):
    for name in ("trials", "curves", "summary"):
        exported = csv.DictReader(io.StringIO(cli("export", ".", "--table", name, cwd=folder).stdout))
        with (fixtures / f"{name}.csv").open(encoding="utf-8") as file:
            for now, then in zip(exported, csv.DictReader(file), strict=True):
                assert list(then.items()) == list(now.items())[: len(then)]


@pytest.mark.parametrize("fixtures", [FIXTURES, OWN], ids=["built in", "own"])
def test_a_store_opens_whole_and_reading_leaves_it_alone(tmp_path, fixtures):
    shutil.copy(fixtures / "results.sqlite", tmp_path)
    assert_exports_as_then(tmp_path, fixtures)
    assert "processor" in load_results(tmp_path).report().read_text("utf-8")
    assert "kron_whiten" in cli("history", ".", cwd=tmp_path).stdout
    assert (tmp_path / "results.sqlite").read_bytes() == (fixtures / "results.sqlite").read_bytes()


def test_its_verdicts_and_wandb_runs_are_the_same(tmp_path):
    shutil.copy(OWN / "results.sqlite", tmp_path)
    rows = json.loads(cli("compare", ".", "kron_whiten", "kron_newton", "--json", cwd=tmp_path).stdout)
    # The release's sentence miscounted: beside it stands "seeds": 0.
    released = (OWN / "compare.json").read_text("utf-8").replace("to compare; 1 seed", "to compare; 0 seeds")
    for now, then in zip(rows, json.loads(released), strict=True):
        assert {name: now[name] for name in then} == {name: pytest.approx(x) if x else x for name, x in then.items()}
    with Store(tmp_path) as store:
        marks = [upload.mark for upload in study_uploads(Study(store), set(), False)]
    assert marks == (OWN / "wandb_marks.txt").read_text().split()


def stored_rows(folder):
    with contextlib.closing(sqlite3.connect(folder / "results.sqlite")) as db:
        query = "SELECT key, trial, outcome, points FROM trials JOIN curves USING (key)"
        return set(db.execute(query)) | set(db.execute("SELECT * FROM checks"))


def test_a_rerun_says_why_loses_nothing_and_scores_the_same(tmp_path):
    folder = shutil.copytree(OWN, tmp_path / "own")
    before, rows = table(folder, "trials"), stored_rows(folder)
    run = ("run", "suite.yaml", "--out", ".", "--no-report", "--workers", "1")
    output = cli(*run, cwd=folder).stderr
    assert "18 to run" in output and "stored by an earlier release" in output and "can't be proved fresh" in output
    assert rows < stored_rows(folder)
    assert_exports_as_then(folder / "before-upgrade", OWN)
    assert len(list(folder.glob("before-upgrade/checkpoints/*.pt"))) == 4
    # The fixture is in float64, and from another processor.
    assert [row["score"] for row in table(folder, "trials")] == pytest.approx([r["score"] for r in before], rel=1e-5)
    assert "0 to run, 18 stored" in cli(*run, cwd=folder).stderr


@pytest.mark.parametrize("fixtures", [FIXTURES, OWN], ids=["built in", "own"])
def test_a_baseline_still_checks(tmp_path, fixtures):
    arguments = ("--baseline", fixtures / "baseline.json", "--workers", "1")
    assert "No regression in" in cli("check", fixtures / "suite.yaml", *arguments, cwd=tmp_path).stdout


@pytest.mark.parametrize("label", ["kron_whiten", "kron_newton", "adamw", "Descent"])
def test_a_checkpoint_opens_whole(label):
    path = OWN / "checkpoints" / json.loads((OWN / "checkpoints.json").read_text())[label]["file"]
    state = checkpoints.load(path).state
    assert state["step"] == 11 and repr(state) == repr(torch.load(path, weights_only=True)["state"])


PICKLED = pickle.loads((FIXTURES / "pickled.pkl").read_bytes())


@pytest.mark.parametrize("name", sorted(PICKLED.keys() - {"names"}))
def test_a_pickled_optimizer_trains_on(name):
    optimizer, *diagnostics = pickle.loads(PICKLED[name]["pickle"])
    params = optimizer.param_groups[0]["params"]
    assert type(optimizer) is getattr(psgd, name) and all(found == optimizer.diagnostics() for found in diagnostics)

    def closure():
        loss = sum((p**4).sum() + (p**2).sum() for p in params)
        if not diagnostics:
            optimizer.zero_grad()
            loss.backward()
        return loss

    for _ in range(2):
        optimizer.step(closure)
    torch.testing.assert_close(params, PICKLED[name]["two_steps_later"])


def test_every_public_name_unpickles():
    assert all(value is getattr(psgd, name) for name, value in pickle.loads(PICKLED["names"]).items())


def test_every_python_name_takes_the_same_arguments():
    for name, then in SURFACE["python"].items():
        module, _, path = name.partition(":")
        value = importlib.import_module(module)
        for part in path.split("."):
            value = getattr(value, part)
        if then is not None:
            found = inspect.signature(value).parameters.values()
            now = [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]
            positional = [p for p in then if p[1] != "KEYWORD_ONLY"]
            assert now[: len(positional)] == positional and all(p in now for p in then), name
            assert all(default is not None for *_, default in (p for p in now if p not in then)), name


def test_every_flag_key_and_option_is_still_there():
    commands = typer.main.get_command(app).commands
    for name, flags in SURFACE["commands"].items():
        assert set(flags) <= {option for parameter in commands[name].params for option in parameter.opts}
    for block, defaults in SURFACE["keys"].items():
        assert defaults.items() <= getattr(schema, block)().model_dump().items()
    assert set(SURFACE["suites"]) <= schema.shipped_suites().keys()
    for name, options in SURFACE["problems"].items():
        assert set(options) <= constructor_options(plugins.load(PROBLEMS[name], OWN)).keys()
    for name, options in SURFACE["optimizers"].items():
        if not OPTIMIZERS[name].reference.startswith(("torch.", "pytorch_optimizer")):  # Theirs follow their versions.
            assert set(options) <= optimizer_options(plugins.load(OPTIMIZERS[name].reference, OWN)).keys()
