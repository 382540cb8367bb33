"""What release a6c8fba stored still opens. fixtures/make_v2.py made the files."""

import json
import math
import pickle
import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fixtures.quartic import train
from harness_tools import ROOT, cli, table, write
from release_tools import (
    assert_compares_as_then,
    assert_names_unpickle,
    assert_opens_whole_and_is_left_alone,
    assert_pickle_trains_on,
    stored_rows,
)
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import psgd
from psgd_bench.runners.planning.planner import make_plan
from psgd_bench.runners.training import checkpoints
from psgd_bench.runners.training.execution import execute
from psgd_bench.runners.training.jobs import Job
from psgd_bench.suites import load_suite

V2 = ROOT / "tests/fixtures/v2"
CHECKPOINTS = json.loads((V2 / "checkpoints.json").read_text())
PICKLED = pickle.loads((V2 / "pickled.pkl").read_bytes())
OPTIMIZERS = sorted(PICKLED.keys() - {"names"})


@pytest.fixture
def suite(tmp_path, monkeypatch):
    """With the upgrade step: the release guessed these scores' directions."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(V2 / "mine.py", tmp_path)
    text = (V2 / "suite.yaml").read_text("utf-8").replace("score: val_ndcg", "score: val_ndcg, maximize: true")
    return write(tmp_path / "suite.yaml", text.replace("score: regret", "score: regret, maximize: false"))


def test_its_store_opens_whole_with_the_same_verdicts(tmp_path):
    assert_opens_whole_and_is_left_alone(tmp_path, V2, "Descent")
    # The one change: the speed-up by seconds has gained its interval.
    released = (
        (V2 / "compare.json").read_text("utf-8").replace(" by seconds.", " (under 0.14 to over 0.54) by seconds.")
    )
    assert_compares_as_then(tmp_path, V2, "kron", "adamw", released)


def test_a_rerun_loses_nothing_and_a_fixed_setting_scores_the_same(tmp_path, suite):
    def scores():
        return [row["score"] or math.inf for row in table(tmp_path, "trials") if row["optimizer"] == "Descent"]

    shutil.copy(V2 / "results.sqlite", tmp_path)
    before, rows = scores(), stored_rows(tmp_path)
    cli("run", suite, "--out", ".", "--no-report", "--workers", "1", cwd=tmp_path)
    assert rows <= stored_rows(tmp_path)
    assert len(before) == 9 and scores() == pytest.approx(before, rel=1e-5)


def test_its_baseline_still_checks(tmp_path, suite):
    arguments = ("--baseline", V2 / "baseline.json", "--workers", "1")
    output = cli("check", suite, *arguments, cwd=tmp_path, code=1).stdout
    # `Kron`'s defaults now keep more state, which the gate must notice. Nothing else is worse.
    assert re.findall(r"(?m)^(\w+) on \w+: (\w+) worse", output) == [("kron", "memory")] * 3
    assert "Regression in 3 of 9" in output


def earlier_defaults():
    """As the changelog gives them."""
    (call,) = re.findall(
        r"(?s)psgd\.Kron\(\n *model\.parameters\(\),(.*?)\n\)", (ROOT / "CHANGELOG.md").read_text("utf-8")
    )
    return eval(f"dict({call})") | {"parameter_roles": {}}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_opens_whole_and_its_job_ends_as_then(tmp_path, suite, name):
    path, then = V2 / "checkpoints" / name, CHECKPOINTS[name]
    state = checkpoints.load(path).state
    assert state["step"] == 39 and repr(state) == repr(torch.load(path, weights_only=True)["state"])
    entry = next(e for e in make_plan(load_suite(suite), "cpu", False).entries if e.label == then["label"])
    setting = then["setting"] | (earlier_defaults() if then["label"] == "kron" else {})
    trials = [entry.trial(setting, seed, "final") for seed in range(len(then["scores"]))]
    job = Job(trials, tmp_path, tmp_path, checkpoints=tmp_path)
    shutil.copy(path, job.checkpoint)
    # It may resume, or start over.
    assert [result.outcome.score for result in execute(job, lambda _: None)] == pytest.approx(then["scores"], rel=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_pickled_optimizer_trains_on(name):
    assert_pickle_trains_on(name.split()[0], PICKLED[name])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_state_dict_trains_on(name):
    kept = torch.load(V2 / "optimizers.pt", weights_only=True)[name]
    optimizer = getattr(psgd, name.split()[0])([p.requires_grad_() for p in kept["params"]])
    optimizer.load_state_dict(kept["state"])
    torch.testing.assert_close(train(optimizer, 2), PICKLED[name]["two_steps_later"])


def test_every_public_name_unpickles_and_every_optimizer_is_above():
    assert_names_unpickle(PICKLED["names"])
    classes = {name: x for name, x in pickle.loads(PICKLED["names"]).items() if isinstance(x, type)}
    assert {name for name, cls in classes.items() if issubclass(cls, torch.optim.Optimizer)} <= set(OPTIMIZERS)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["Kron", "KronWhiten"])
def test_a_distributed_checkpoint_trains_on_with_its_own_options(tmp_path, name):
    """The loading `Kron` has today's defaults for all that doesn't shape the state."""
    kept = torch.load(V2 / "optimizers.pt", weights_only=True)[name]
    model, old = torch.nn.ParameterList(kept["params"]), kept["state"]
    old["param_groups"][0]["params"] = list(map(str, old["param_groups"][0]["params"]))
    dcp.save({"optimizer": old}, checkpoint_id=tmp_path)
    shaping = {"preconditioner_max_skew": 1} if name == "Kron" else {"momentum": 0.9}
    optimizer = getattr(psgd, name)(model.parameters(), **shaping)
    saved = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(saved, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_optimizer_state_dict(model, optimizer, saved["optimizer"])
    torch.testing.assert_close(train(optimizer, 2), PICKLED[name]["two_steps_later"])
