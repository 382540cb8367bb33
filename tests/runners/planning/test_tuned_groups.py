"""The rates of roles, a group's tuned options, and the method that a suite gets by default."""

import copy
import json

import pytest
import torch
from harness_tools import PROBLEMS, assert_stack_matches_solo, cli, header, table, write
from torch import nn

from psgd_bench.runners import build_optimizer
from psgd_bench.runners.planning.plan import with_elements
from psgd_bench.runners.rounds.stacking import _kinship
from psgd_bench.suites import SuiteError

EMBEDDING, HEAD = "lr_scale@embedding", "lr_scale@head"
BUDGET = "steps: 8\ntuning: {budget: 8}\n"
TIED = header("""
    class Tied(Problem):
        def model(self):
            model = torch.nn.ModuleDict({"head": torch.nn.Linear(4, 9), "mix": torch.nn.Linear(4, 4)})
            model["table"] = torch.nn.Embedding(9, 4)
            model["head"].weight = model["table"].weight
            return model
        def batch(self, step, generator):
            return (torch.arange(9),)
        def loss(self, model, batch):
            return model["head"](model["mix"](model["table"](batch[0]))).square().mean()
""")


def rates(planned):
    return [name for name in planned.axes if "@" in name]


@pytest.mark.parametrize(
    ("problem", "groups", "tuned"),
    [
        ("gpt", "", [EMBEDDING, HEAD]),
        ("cifar_resnet", "", [HEAD]),
        ("logistic_regression", "", []),
        ("t.py:Tied", "", [EMBEDDING]),
        ("gpt", "{params: [embedding, norm], weight_decay: 0}", [EMBEDDING, HEAD]),
        ("gpt", "{params: [embedding], lr_scale: 3}", [HEAD]),
        ("gpt", "{params: [head], optimizer: sgd, tune: {lr: [0.1, 1]}}", [EMBEDDING, "lr@head"]),
        ("cifar_resnet", "{params: [embedding], tune: {lr_scale: [1, 2]}}, {params: [bias]}", None),
    ],
)
def test_a_budget_tunes_the_rates_that_the_model_has_and_the_suite_leaves(entry, tmp_path, problem, groups, tuned):
    write(tmp_path / "t.py", TIED)
    top = f"{BUDGET}recipe: {{groups: [{groups}]}}"
    if tuned is None:
        with pytest.raises(SuiteError, match="no parameter of any problem has the role 'embedding'"):
            entry(problem, "adamw", top=top)
    else:
        assert rates(entry(problem, "adamw", top=top)) == rates(entry(problem, "muon", top=top)) == tuned


@pytest.mark.parametrize("name", ["adamw", "muon", "kron", "normuon", "soap", "prodigy"])
def test_a_tuned_rate_is_a_groups_factor(entry, run, name):
    tuned = entry("gpt", name, top=BUDGET + "recipe: {groups: [{params: [embedding, norm], weight_decay: 0}]}")
    setting = tuned.start | {"weight_decay": 0.5}
    fixed = "{params: [embedding], weight_decay: 0, lr_scale: 8}, {params: [head], lr_scale: 0.25}"
    by_hand = entry("gpt", name, top=f"{BUDGET}recipe: {{groups: [{{params: [norm], weight_decay: 0}}, {fixed}]}}")
    trial = tuned.trial(setting | {EMBEDDING: 8.0, HEAD: 0.25}, 0, "tune")
    scaled, expected, plain = (
        run(each)[0].outcome.score
        for each in (trial, by_hand.trial(setting, 0, "tune"), tuned.trial(setting, 0, "tune"))
    )
    assert scaled == expected != plain and trial.setting(EMBEDDING) == 8.0


@pytest.mark.parametrize("name", ["adamw", "kron"])
def test_trials_that_differ_in_their_groups_share_a_stack(entry, run, name):
    groups = "[{params: [norm, bias], tune: {weight_decay: [0.1, 0.5], lr_scale: {log: [0.1, 10]}}}]"
    planned = entry("gpt", name, "dtype: float64", top=f"{BUDGET}recipe: {{groups: {groups}}}")
    names = ["weight_decay@norm+bias", "lr_scale@norm+bias", EMBEDDING, HEAD]
    settings = [dict(zip(names, values)) for values in [(0.1, 0.3, 2.0, 0.5), (0.5, 3.0, 5.0, 2.0)]]
    trials = [planned.trial(planned.start | setting, 0, "tune") for setting in settings]
    assert [{name: trial.setting(name) for name in names} for trial in trials] == settings
    assert _kinship(planned, trials[0]) == _kinship(planned, trials[1])
    assert_stack_matches_solo(run, trials)


def test_an_element_of_a_groups_option_is_tuned_beside_the_contestants(entry):
    planned = entry("gpt", "adamw", top=BUDGET + "recipe: {groups: [{params: ['1.*'], tune: {betas.1: [0.6, 0.7]}}]}")
    trial = planned.trial(planned.start | {"betas.0": 0.5, "betas.1@1.*": 0.7}, 0, "tune")
    assert trial.options["betas"] == [0.5, 0.999] and trial.groups[0]["options"] == {"betas": [0.5, 0.7]}
    assert trial.setting("betas.1@1.*") == 0.7


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ("tune: {weight_dcay: [0, 1]}", "Did you mean 'weight_decay'"),
        ("lr_scale: 2, tune: {lr_scale: [1, 2]}", "fixed or tuned"),
        ("tune: {lr_scale: {log: [3, 1]}}", "the lower one first"),
        ("tune: {weight_decay: [-1, -2]}", "weight_decay"),
    ],
)
def test_a_bad_tune_in_a_group_is_refused(tmp_path, group, message):
    suite = f"recipe: {{groups: [{{params: [bias], {group}}}]}}\nproblems: [logistic_regression]\noptimizers: [adamw]"
    assert message in cli("run", write(tmp_path / "s.yaml", suite), cwd=tmp_path, code=2).stderr


@pytest.mark.parametrize(
    ("top", "optimizer", "tuned"),
    [
        ("", "sgd", ["lr", "momentum", "weight_decay"]),
        ("", "sgd, lr: 0.1", []),
        ("", "sgd, sweep: {lr: [0.1, 1]}", []),
        ("", "sgd, tune: false", []),
        ("", "sgd, tune: {momentum: [0, 0.9]}", ["momentum", "lr"]),
        ("recipe: {groups: [{params: [bias], tune: {lr_scale: [1, 2]}}]}", "sgd", ["lr", "lr_scale@bias"]),
        ("tuning: {seeds: 2}", "sgd", ["lr"]),
        ("tuning: {budget: 8}", "sgd, lr: 0.1", ["momentum", "weight_decay"]),
    ],
)
def test_a_suite_that_says_nothing_of_tuning_gets_a_budget(entry, top, optimizer, tuned):
    planned = entry("logistic_regression", optimizer, top=top, has_defaults=True)
    assert list(planned.axes) == tuned and planned.problem.design.looks[:: len(planned.problem.design.looks) - 1] == [
        5,
        20,
    ]


def loop(optimizer, model, set_rate):
    for step in range(5):
        set_rate(0.1 / (step + 1))
        model.zero_grad()
        model(torch.arange(5)).square().mean().backward()
        optimizer.step()
    return torch.cat([p.detach().flatten() for p in model.parameters()])


@pytest.mark.parametrize("way", ["assigned", "scheduled", "copied", "loaded"])
@pytest.mark.parametrize(
    "factors",
    [
        {"lr_scales": {"embedding": 4.0}},
        {"groups": [{"params": ["embedding"], "lr_scale": 4.0}]},
        {"groups": [{"params": ["embedding"], "lr_scale": 4.0, "optimizer": torch.optim.AdamW, "lr": 0.1}]},
    ],
)
def test_a_factor_survives_whatever_sets_the_rate(factors, way):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 3), nn.Linear(3, 2))
    twin = copy.deepcopy(model)
    plain = torch.optim.AdamW([{"params": twin[0].parameters()}, {"params": twin[1:].parameters()}])
    expected = loop(plain, twin, lambda lr: [g.update(lr=x) for g, x in zip(plain.param_groups, (4 * lr, lr))])
    optimizer = build_optimizer(model, torch.optim.AdamW, {"lr": 0.1}, **factors)
    if way == "copied":
        model, optimizer = copy.deepcopy((model, optimizer))
    if way == "loaded":
        optimizer.load_state_dict(build_optimizer(model, torch.optim.AdamW, {"lr": 0.1}, **factors).state_dict())
    scheduler = (
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1)) if way == "scheduled" else None
    )

    def set_rate(lr):
        for group in optimizer.param_groups if scheduler is None else []:
            group["lr"] = lr
        if scheduler and lr < 0.1:
            scheduler.step()

    torch.testing.assert_close(loop(optimizer, model, set_rate), expected)


@pytest.mark.slow
def test_the_shortest_suite_from_its_run_to_its_gate(tmp_path):
    problem = f"{{name: gpt, {PROBLEMS['gpt']}}}"
    write(
        tmp_path / "s.yaml",
        f"steps: 10\ntimed: false\nproblems: [{problem}]\noptimizers: [adamw, {{name: sgd, lr: 1e-4}}]",
    )
    done = cli("run", "s.yaml", "--out", "out", "--no-report", "--no-stack", "--workers", 1, cwd=tmp_path)
    assert done.stderr.startswith("from start to end, the suite costs at least 26 and at most 56 trials")
    assert "adamw ranks first" in done.stdout and "It is better than sgd" in " ".join(done.stdout.split())
    winner = next(row for row in table(tmp_path / "out", "summary") if row["optimizer"] == "adamw")
    setting = winner["setting"] if isinstance(winner["setting"], dict) else json.loads(winner["setting"])
    assert setting[EMBEDDING] != 1
    trial = ("trial", "s.yaml", "adamw", "--out", "out")
    assert "as stored" in cli(*trial, "--set", f"lr={setting['lr']}", cwd=tmp_path).stdout.splitlines()[-1]
    assert "as stored" not in cli(*trial, "--set", f"{EMBEDDING}=1", cwd=tmp_path).stdout.splitlines()[-1]
    assert f"'embedding': {setting[EMBEDDING]}" in cli("settings", "out", "adamw", cwd=tmp_path).stdout
    cli("baseline", "s.yaml", "--to", "b.json", "--out", "out", "--reserve", 0, "--workers", 1, cwd=tmp_path)
    options = json.loads((tmp_path / "b.json").read_text())["entries"][0]["options"]
    assert {name: with_elements(options)[name] for name in setting} == setting
    cli("check", "s.yaml", "--baseline", "b.json", "--workers", 1, cwd=tmp_path)


@pytest.mark.slow
def test_a_baseline_keeps_its_seeds_and_settings_where_the_suite_leaves_them_open(tmp_path):
    suite = "steps: 10\ntimed: false\nproblems: [logistic_regression]\noptimizers: [adamw]\n"
    write(tmp_path / "s.yaml", suite + "seeds: 3\ntuning: {seeds: 2}")  # The defaults of the earlier releases.
    cli("baseline", "s.yaml", "--to", "b.json", "--reserve", 0, "--workers", 1, cwd=tmp_path)
    for more, code in (("", 0), ("seeds: 4", 2)):
        write(tmp_path / "s.yaml", suite + more)
        cli("check", "s.yaml", "--baseline", "b.json", "--workers", 1, cwd=tmp_path, code=code)


def test_a_loops_rate_reaches_a_class_without_groups():
    class Bare:
        def __init__(self, params, lr=0.1):
            self.params, self.lr = list(params), lr

        def step(self):
            for p in self.params:
                p.data -= self.lr * p.grad

    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 2))
    twin = copy.deepcopy(model)
    ends = []
    for own, cls in ((model, Bare), (twin, torch.optim.SGD)):
        optimizer = build_optimizer(own, cls, {"lr": 0.1}, lr_scales={"embedding": 4.0})
        ends.append(loop(optimizer, own, lambda lr, groups=optimizer.param_groups: [g.update(lr=lr) for g in groups]))
    torch.testing.assert_close(*ends)
