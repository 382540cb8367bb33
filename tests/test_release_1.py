"""What release 3fd5eb5 stored still opens, and what it named still works. fixtures/make_v1.py made the files."""

import importlib
import inspect
import json
import pickle
import shutil

import pytest
import torch
import typer
from harness_tools import FIXTURES, cli, table
from release_tools import (
    assert_compares_as_then,
    assert_exports_as_then,
    assert_names_unpickle,
    assert_opens_whole_and_is_left_alone,
    assert_pickle_trains_on,
    stored_rows,
)
from variants import CLIPPED_BY_DEFAULT

from psgd_bench.cli import app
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


@pytest.mark.parametrize("fixtures", [FIXTURES, OWN], ids=["built in", "own"])
def test_a_store_opens_whole_and_reading_leaves_it_alone(tmp_path, fixtures):
    assert_opens_whole_and_is_left_alone(tmp_path, fixtures, "kron_whiten")


def test_its_verdicts_and_wandb_runs_are_the_same(tmp_path):
    shutil.copy(OWN / "results.sqlite", tmp_path)
    # The release's sentence miscounted: beside it stands "seeds": 0.
    released = (OWN / "compare.json").read_text("utf-8").replace("to compare; 1 seed", "to compare; 0 seeds")
    assert_compares_as_then(tmp_path, OWN, "kron_whiten", "kron_newton", released)
    with Store(tmp_path) as store:
        marks = [upload.mark for upload in study_uploads(Study(store), set(), False)]
    assert marks == (OWN / "wandb_marks.txt").read_text().split()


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
    assert_pickle_trains_on(name, PICKLED[name])


def test_every_public_name_unpickles():
    assert_names_unpickle(PICKLED["names"])


def test_every_python_name_takes_the_same_arguments():
    for name, then in SURFACE["python"].items():
        module, _, path = name.partition(":")
        value = importlib.import_module(module)
        for part in path.split("."):
            value = getattr(value, part)
        if then is not None:
            found = inspect.signature(value).parameters.values()
            now = [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in found]
            if name.startswith("psgd:"):  # The changelog has the steps to upgrade.
                changed = CLIPPED_BY_DEFAULT | {("master_weights", "False"): "True"}
                then = [[argument, kind, changed.get((argument, default), default)] for argument, kind, default in then]
            positional = [p for p in then if p[1] != "KEYWORD_ONLY"]
            assert now[: len(positional)] == positional and all(p in now for p in then), name
            assert all(default is not None for *_, default in (p for p in now if p not in then)), name


def test_every_flag_key_and_option_is_still_there():
    commands = typer.main.get_command(app).commands
    for name, flags in SURFACE["commands"].items():
        assert set(flags) <= {option for parameter in commands[name].params for option in parameter.opts}
    for block, defaults in SURFACE["keys"].items():
        now = getattr(schema, block)().model_dump()
        changed = {key for key, value in defaults.items() if now[key] != value}
        assert changed == ({"seeds"} if block == "Settings" else set())  # The changelog has the step to upgrade.
    assert set(SURFACE["suites"]) <= schema.shipped_suites().keys()
    for name, options in SURFACE["problems"].items():
        assert set(options) <= constructor_options(plugins.load(PROBLEMS[name], OWN)).keys()
    for name, options in SURFACE["optimizers"].items():
        if not OPTIMIZERS[name].reference.startswith(("torch.", "pytorch_optimizer")):  # Theirs follow their versions.
            assert set(options) <= optimizer_options(plugins.load(OPTIMIZERS[name].reference, OWN)).keys()
