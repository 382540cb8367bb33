"""`psgd-bench trial` and `psgd-bench settings`."""

import subprocess
import sys

import pytest
import torch
from harness_tools import COMMAND, TOKENS, write
from typer.testing import CliRunner

from psgd_bench.cli import app
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.runners import run_suite
from psgd_bench.runners.training.building import Stream, make_model, make_problem, stream_seed
from psgd_bench.suites import SuiteError

OWN = """
class Renamed(Tokens):
    def __init__(self, breaks: bool = False):
        self.breaks = breaks
    def loss(self, model, batch):
        hint = "a local"
        return batch["y"] if self.breaks else super().loss(model, batch)
    def roles(self, model):
        return super().roles(model) | {"2.weight": "head"}
class Own(torch.optim.SGD):
    def __init__(self, params, parameter_roles, lr=0.1, note="", limit=1.0):
        super().__init__([{"params": ps, "lr": lr * (1 + i)} for i, ps in enumerate(parameter_roles.values())])
"""
SUITE = """
steps: 8
seeds: 2
tuning: {seeds: 1, extend: false}
problems: ["my-task.py:Renamed", {name: rosenbrock, steps: 1}]
optimizers:
  - {name: adamw, label: 'a "b"', betas: [0.8, 0.9], tune: {lr: [1e-4, 0.03]}}
  - {name: muon, lr: 0.02, weight_decay: 0.1, recipe: {groups: [{params: [norm, bias], weight_decay: 0}]}}
  - {name: soap, lr: 0.02, recipe: {groups: [{params: head, optimizer: sgd, lr_scale: 3}]}}
  - {name: "my-task.py:Own", lr: 0.05, note: "it's \\"text\\"", limit: inf}
  - {name: kron_newton, lr: 0.1, preconditioner_dtype: float64, recipe: {groups: [{params: head, optimizer: adam}]}}
"""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("replay")
    write(folder / "my-task.py", TOKENS + OWN)
    return run_suite(write(folder / "s.yaml", SUITE), folder / "runs/s", workers=1, report=False)


@pytest.fixture
def bench(results, monkeypatch):
    monkeypatch.chdir(results.folder.parents[1])
    return lambda *arguments: CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def stored(results, label, phase="final"):
    trials = results.trials()
    return trials[(trials.problem == "Renamed") & (trials.optimizer == label) & (trials.phase == phase)]


def test_trial_repeats_the_stored_one_and_saves_its_model(results, bench, tmp_path):
    before, score = (results.folder / "results.sqlite").read_bytes(), float(stored(results, 'a "b"').score.iloc[1])
    output = bench("trial", "s.yaml", 'a "b"', "--problem", "renamed", "--seed", 1, "--save", tmp_path / "new/m.pt")
    assert "lr=0.03" in output and output.endswith(f"ok: loss {score!r} after 8 steps, as stored\n")
    problem = make_problem("my-task.py:Renamed", {}, "float32", "cpu", results.folder.parents[1])
    (model := problem.model()).load_state_dict(torch.load(tmp_path / "new/m.pt"))
    assert problem.evaluate(model)["loss"].item() == score
    output = bench("trial", "s.yaml", 'a "b"', "--id", stored(results, 'a "b"', "tune").trial.iloc[0])
    assert "seed 10000" in output and "lr=0.0001" in output and output.endswith("as stored\n")
    assert (results.folder / "results.sqlite").read_bytes() == before


def test_overrides_give_what_the_suite_would(entry, run, bench):
    changes = ["lr=0.1", "steps=5", "betas=[0.5, 0.6]", "clip=0.01", "warmup=40%", "problem.dtype=float64", "dim=3"]
    output = bench("trial", "s.yaml", 'a "b"', "--problem", "rosenbrock", *(f"--set={change}" for change in changes))
    made = entry(
        "rosenbrock", "adamw, betas: [0.5, 0.6]", "dtype: float64, dim: 3", "steps: 5\nwarmup: 2\nrecipe: {clip: 0.01}"
    )
    assert output.endswith(f"{run(made.trial({'lr': 0.1}, 0, 'final'))[0].outcome.score!r} after 5 steps\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trial", "s.yaml", "moun"], "Did you mean 'muon'"),
        (["trial", "s.yaml", "muon"], "--problem: Renamed, rosenbrock"),
        (["trial", "s.yaml", "muon", "--id", "abc"], "no trial 'abc' of muon"),
        (["trial", "s.yaml", "muon", "--problem=rosenbrock", "--set", "momentun=1"], "Did you mean 'momentum'"),
        (["trial", "s.yaml", "muon", "--problem=rosenbrock", "--set", "lr=fast"], "--set: lr: expected"),
        (["trial", "s.yaml", 'a "b"', "--problem=rosenbrock", "--out", "none"], "no tuned lr.*--set lr="),
        (["settings", "runs/s", "muon"], "--problem: Renamed, rosenbrock"),
    ],
)
def test_mistakes(bench, arguments, message):
    with pytest.raises((SuiteError, StoreError), match=message):
        bench(*arguments)


def test_a_problems_key_that_the_optimizer_overrides_is_refused(bench):
    with pytest.raises(SuiteError, match="has its own steps, which wins"):
        bench("trial", "s.yaml", "muon", "--problem=rosenbrock", "--set", "steps=3", "--set", "problem.steps=4")


def test_an_error_has_its_traceback_and_opens_the_debugger(results):
    command = [COMMAND, "trial", "s.yaml", "muon", "--problem", "Renamed", "--set", "breaks=true", "--pdb"]
    done = subprocess.run(command, cwd=results.folder.parents[1], input="p hint\nq\n", capture_output=True, text=True)
    assert done.returncode == 3 and 'my-task.py", line' in done.stderr and "KeyError: 'y'" in done.stderr
    assert "(Pdb) 'a local'" in done.stdout


@pytest.mark.parametrize("label", ['a "b"', "muon", "soap", "Own", "kron_newton"])
def test_settings_builds_the_optimizer_that_won(results, bench, label, monkeypatch, tmp_path):
    code, names = bench("settings", "runs/s", label, "--problem", "Renamed"), {}
    problem = make_problem("my-task.py:Renamed", {}, "float32", "cpu", results.folder.parents[1])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    exec(code.replace("{'lr': 0.1,", f"{{'seed': {stream_seed(0, Stream.NOISE)}, 'lr': 0.1,"), names)
    model, generator = make_model(problem, 0), torch.Generator().manual_seed(stream_seed(0, Stream.BATCHES))
    optimizer = names["make_optimizer"](model)
    for step in range(8):
        batch = problem.batch(step, generator)
        optimizer.zero_grad()
        if label == "kron_newton":
            optimizer.step(lambda batch=batch: problem.loss(model, batch))
        else:
            problem.loss(model, batch).backward()
            optimizer.step()
    assert problem.evaluate(model)["loss"].item() == stored(results, label).score.iloc[0]
