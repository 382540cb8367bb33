import pytest
import torch
from harness_tools import PROBLEMS, TOKENS, header, write

from psgd_bench.runners.planning.planner import make_plan
from psgd_bench.runners.planning.preflight import find_skips
from psgd_bench.runners.training.schedules import load_schedule, lr_factor
from psgd_bench.suites import SuiteError, load_suite

OWN = header("""
    class Own(Problem):
        def __init__(self, warmup: int = 1, recipe: str = "soup", maximize: bool = False):
            self.maximize = maximize
        def model(self):
            return torch.nn.Linear(2, 2)
    class Huge(Own):
        def model(self):
            return torch.nn.ParameterList([torch.randn(10**7, 10**7)])
    def square(progress):
        return 1 - progress**2
    def negative(progress):
        return -1
""")


@pytest.fixture
def plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    write(tmp_path / "t.py", TOKENS), write(tmp_path / "o.py", OWN)

    def plan(text):
        entries = make_plan(load_suite(write(tmp_path / "s.yaml", text)), "cpu", False).entries
        return dict(zip(map(str, entries), entries)), find_skips(entries, tmp_path, [])

    return plan


def test_the_inner_key_wins_and_inner_groups_come_first(plan):
    entries, _ = plan("""
        steps: 100
        warmup: 5%
        tuning: {seeds: 3}
        recipe: {clip: 1, accumulate: 2, groups: [{params: [Bias, norm], lr_scale: 2}]}
        problems:
          - name: t.py:Tokens
            seeds: 7
            warmup: 20 %
            schedule: WSD
            tuning: {trials: 4}
            recipe: {clip: 2, groups: {params: "1.*", lr_scale: 3}}
            optimizers: {sgd: {steps: 10, recipe: {accumulate: 1}}}
          - rosenbrock
        optimizers:
          - {name: adamw, steps: 200, recipe: {clip: null, groups: [{params: 1.bias, lr: 0.5}]}}
          - {name: sgd, warmup: 3}
    """)
    assert [(e.steps, e.warmup, e.schedule, e.problem.seeds) for e in entries.values()] == [
        *[(200, 40, "wsd", 7), (10, 3, "wsd", 7), (200, 10, "constant", 20), (100, 3, "constant", 20)]
    ]
    adamw, sgd = entries["adamw on Tokens"], entries["sgd on Tokens"]
    assert (adamw.problem.tuning.seeds, adamw.problem.tuning.trials) == (3, 4)
    assert adamw.members == [["1.bias"], ["1.weight"], ["2.bias", "4.bias"]]
    assert [(e.recipe.get("clip"), e.recipe.get("accumulate")) for e in (adamw, sgd)] == [(None, 2), (2, None)]


def test_a_constructors_option_wins(plan):
    entries, _ = plan("""
        warmup: 4
        problems: [{name: "o.py:Own", warmup: 9, recipe: stew, maximize: true}]
        optimizers: [{name: apollo, warmup: 7}]
    """)
    (entry,) = entries.values()
    assert entry.problem.options == {"warmup": 9, "recipe": "stew", "maximize": True} and entry.problem.maximize
    assert (entry.options["warmup"], entry.warmup, entry.recipe) == (7, 4, {})


def test_easy_slips_are_remarked_on(plan):
    entries, _ = plan("""
        steps: 20
        problems: ["t.py:Tokens"]
        optimizers:
          - {name: adamw, label: up, maximize: true}
          - {name: adamw, label: idle, recipe: {groups: [{params: "*", lr: 0.02}]}}
          - {name: adamw, label: cold, warmup: 500}
    """)
    up, idle, cold = entries.values()
    assert "climb the loss" in up.remarks[0] and "tuning lr does nothing" in idle.remarks[0]
    assert "the schedule never begins" in cold.warmup_remark() and up.warmup_remark() is None


@pytest.mark.parametrize(("native", "timed"), [(False, True), (False, False), (True, True)])
def test_muon_is_not_timed_in_emulated_bfloat16_in_silence(plan, monkeypatch, native, timed):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True, "amx_bf16": native})
    entries, _ = plan(f"""
        timed: {timed}
        problems: ["t.py:Tokens"]
        optimizers: [adamw, muon, normuon, "pytorch_optimizer:AdaMuon", "torch.optim:Muon", "torch.optim:NAdam"]
    """)
    warned = [name for name, entry in entries.items() if "only emulates" in "".join(entry.remarks)]
    assert warned == ["AdaMuon on Tokens", "Muon on Tokens"] * (timed and not native)


def test_what_is_not_applied_is_said(plan):
    entries, skips = plan("""
        recipe: {groups: [{params: norm, weight_decay: 0}]}
        tuning: {seeds: 2}
        problems: ["t.py:Tokens", logistic_regression]
        optimizers:
          - lbfgs
          - muon
          - {name: sgd, recipe: {autocast: bfloat16, groups: [{params: "*", optimizer: soap}]}}
          - {name: kron_newton, recipe: {groups: [{params: head, optimizer: lra_newton}]}}
    """)
    assert {name: entry.remarks for name, entry in entries.items() if entry.remarks} == {
        "lbfgs on Tokens": ["the recipe's weight_decay for norm is not applied, as lbfgs has no such option"],
        "muon on logistic_regression": ["the model has no hidden matrix for Muon, so this is AdamW"],
        "sgd on Tokens": [
            "the recipe's group for norm is not applied, as earlier groups have all its parameters",
            "its groups leave no parameter to sgd itself",
        ],
        "sgd on logistic_regression": ["its groups leave no parameter to sgd itself"],
    }
    assert skips[:3] == [None] * 3 and "only one optimizer of a trial can use a closure" in skips[3]
    assert "autocast" in entries["sgd on Tokens"].unstackable


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("recipe: {groups: [{params: [norms], weight_decay: 0}]}", "matches no parameter.*Did you mean 'norm'"),
        ("recipe: {groups: [{params: [bias, 'blocks.*']}]}", r"matches no parameter.*'blocks\.\*'"),
        ("recipe: {groups: [{params: norm, weight_decya: 0}]}", "Did you mean 'weight_decay'"),
        ("recipe: {groups: [{params: norm, optimizer: sgd, betas: [0, 0]}]}", "unknown option 'betas'"),
        ("recipe: {groups: [{params: norm, optimizer: adamx}]}", "unknown optimizer"),
        ("recipe: {groups: [{weight_decay: 0}]}", "needs `params`"),
        ("recipe: {groups: [{params: norm, weight_decay: -1}]}", "weight_decay"),
        ("recipe: {clipping: 1}", "Did you mean 'clip'"),
        ("recipe: {clip: 0}", "greater than 0"),
        ("recipe: {autocast: float16}", "loss scaling"),
        ("warmup: 0.05", "such as 5%"),
        ("warmup: 150%", "such as 5%"),
        ("schedule: o.py:cube", "unknown name 'cube'"),
        ("schedule: o.py:negative", "gives -1 at 0"),
    ],
)
def test_mistakes_are_refused_with_their_line(plan, line, message):
    with pytest.raises(SuiteError, match=rf"s\.yaml:1: .*{message}"):
        plan(f"{line}\nproblems: ['t.py:Tokens', rosenbrock]\noptimizers: [adamw]")


def test_wsd_and_a_users_schedule(plan, tmp_path):
    entries, _ = plan("""
        steps: 12
        warmup: 2
        problems: [rosenbrock]
        optimizers: [{name: sgd, sweep: {schedule: [wsd, "o.py:square"]}}]
    """)
    wsd, square = (
        [lr_factor(e.trial({}, 0, "final"), load_schedule(e.schedule, tmp_path), i) for i in range(12)]
        for e in entries.values()
    )
    assert wsd == pytest.approx([0.5, *[1] * 10, 0.5]) and square == [0.5, 1, *(1 - (i / 10) ** 2 for i in range(10))]


@pytest.mark.parametrize(
    ("problem", "count"),
    [
        ("'o.py:Huge'", "100,000,000,000,000"),
        (f"gpt, {PROBLEMS['gpt'].replace('width: 4', 'width: 1000000')}", "12,000,"),
    ],
)
def test_a_model_too_large_for_memory_is_refused_with_its_size(plan, problem, count):
    with pytest.raises(SuiteError, match=f"too large: its {count}.* GB of memory"):
        plan(f"problems: [{{name: {problem}}}]\noptimizers: [sgd]")


@pytest.mark.parametrize(("top", "warmup"), [("steps: 200", 100), ("steps: 199", 0), ("steps: 1000\nwarmup: 10%", 0)])
def test_apollo_has_its_authors_warm_up_where_there_is_room(entry, top, warmup):
    assert entry("rosenbrock", "apollo", top=top).options["warmup"] == warmup
