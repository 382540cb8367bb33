"""What a budget tunes of a user's optimizer."""

import pytest
from harness_tools import cli, write

from psgd_bench.runners.optimizers import spaces
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.optimizers.starts import starts_of
from psgd_bench.runners.rounds.tuners import tuners_of
from psgd_bench.suites import SuiteError

MINE = """
    import torch, psgd

    class Copy(torch.optim.AdamW):
        pass
    class Passing(torch.optim.AdamW):
        def __init__(self, params, gain=2.0, **options):
            options.setdefault("betas", (0.8, 0.9))
            super().__init__(params, **options)
    class Setting(torch.optim.AdamW):
        def __init__(self, params, **options):
            super().__init__(params, betas=(0.8, 0.9), **options)
    class Overruling(torch.optim.AdamW):
        def __init__(self, params, **options):
            super().__init__(params, **options | {"betas": (0.8, 0.9)})
    class Spelled(torch.optim.Optimizer):
        def __init__(self, params, learning_rate=1e-3):
            super().__init__(params, {"lr": learning_rate})
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    p.data -= group["lr"] * p.grad.sign()
    def nameless(params, pace=1e-3):
        return Spelled(params, pace)
    class Extended(Passing):
        search_space = {"gain": {"log": [0.1, 10.0]}}
    class Kron(psgd.Kron):
        pass

    class Scratch(torch.optim.Optimizer):
        def __init__(self, params, lr=1e-3, beta1=0.9, beta2=0.999, eps=1e-8, wd=0.01, rho=0.05, penalty=False):
            super().__init__(params, dict(lr=lr, beta1=beta1, beta2=beta2, eps=eps, wd=wd, penalty=penalty))
        def direction(self, m, v, g):
            return m / (v.sqrt() + self.defaults["eps"])
        @torch.no_grad()
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    state = self.state[p]
                    t = state["t"] = state.get("t", 0) + 1
                    g = p.grad + group["wd"] * group["penalty"] * p
                    state["m"] = torch.lerp(g, state.get("m", 0 * g), group["beta1"])
                    state["v"] = torch.lerp(g * g, state.get("v", 0 * g), group["beta2"])
                    m, v = state["m"] / (1 - group["beta1"] ** t), state["v"] / (1 - group["beta2"] ** t)
                    p -= group["lr"] * (self.direction(m, v, g) + group["wd"] * (not group["penalty"]) * p)
    class Heavy(Scratch):
        def direction(self, m, v, g):
            return m
    class Signs(Scratch):
        def direction(self, m, v, g):
            return m.sign()
    class Polar(Scratch):
        def direction(self, m, v, g):
            u, _, vh = torch.linalg.svd(m.reshape(len(m), -1), full_matrices=False)
            return (u @ vh).view_as(m)
    class Declaring(Scratch):
        search_space = {"lr": {"log": (1e-4, 1e-2)}, "rho": {"linear": [0.1, 0.2]}, "penalty": [True, False]}
    class Misspelt(Scratch):
        search_space = {"rh0": [1, 2]}
    class Paired(Scratch):
        search_space = {"rho": (0.1, 0.2)}
    class Shapeless(Scratch):
        search_space = ["rho"]
    class Bold(Scratch):
        def __init__(self, params, lr=1.0, wd=0.0):
            super().__init__(params, lr=lr, wd=wd)
    class Newton(psgd.KronNewton):
        pass
    class Free(Scratch):
        def __init__(self, params, lr=1.0, embed_lr=0.3, min_lr=0.1):
            super().__init__(params, lr=lr / 100)

    class Closed:
        def __init__(self, params, lr=0.1):
            self.params, self.lr = list(params), lr
        def step(self, closure):
            closure()
            for p in self.params:
                p.data -= self.lr * p.grad
"""
ROLES = ["lr_scale@embedding", "lr_scale@head"]


@pytest.fixture
def planned(entry, tmp_path):
    write(tmp_path / "m.py", MINE)
    return lambda optimizer, problem="gpt": entry(problem, optimizer, has_defaults=True)


def opening(planned):
    return [list(setting.values()) for setting, _ in tuners_of(planned)[0].search.ask([])]


@pytest.mark.parametrize("name", ["m.py:Copy", "m.py:Scratch", "torch.optim:AdamW"])
def test_an_adamw_of_any_make_gets_the_very_search_of_ours(planned, name):
    ours, theirs = planned("adamw"), planned(name)
    assert list(theirs.axes.values()) == list(ours.axes.values())
    assert opening(theirs)[1:] == opening(ours)[1:] and len(opening(ours)) == 7
    assert opening(theirs)[0] == [1e-3, 0.9, 0.999, 0.01, 1.0, 1.0]


def test_a_subclass_inherits_as_much_as_it_passes_on(planned):
    assert planned("m.py:Kron").axes == planned("kron").axes
    passing = planned("m.py:Passing")
    assert passing.axes == planned("adamw").axes and passing.untuned == ["gain", "eps"]
    assert passing.trial({"betas.0": 0.5, "lr": 0.1}, 0, "tune").options["betas"] == [0.5, 0.9]
    assert list(planned("m.py:Setting").axes) == list(planned("m.py:Overruling").axes) == ["lr", "weight_decay", *ROLES]
    assert list(planned("m.py:Extended").axes) == [*passing.axes, "gain"]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("m.py:Heavy", "sgd"),
        ("m.py:Signs", "lion"),
        ("m.py:Polar", "soap"),
        ("torch.optim:Muon", "muon"),
        ("pytorch_optimizer:AdaMuon", "muon"),
        ("torch.optim:RAdam", "adamw"),
    ],
)
def test_it_starts_from_the_list_of_its_nearest_kind(planned, name, kind):
    rates = [start["lr"] for start in starts_of(kind, {"lr": OPTIMIZERS[kind].lr_axis})]
    assert [start["lr"] for start in planned(name).starts] == rates


def test_a_decay_is_searched_as_what_it_is(planned):
    assert planned("m.py:Scratch").axes["wd"].values == spaces.DECOUPLED_DECAY.values
    assert planned("m.py:Scratch, penalty: true").axes["wd"].values == spaces.L2_PENALTY.values
    assert planned("shampoo").axes["weight_decay"].values == spaces.DECOUPLED_DECAY.values
    assert planned("pytorch_optimizer:AdEMAMix").axes["weight_decay"].values == spaces.L2_PENALTY.values


@pytest.mark.parametrize("name", [*sorted(OPTIMIZERS.keys() - {"lbfgs", "prodigy"}), "m.py:Bold", "m.py:Newton"])
def test_no_opening_setting_takes_a_hundredth_off_the_weights_in_a_step(planned, name):
    entry = planned(name)
    decay = spaces.counterpart("weight_decay", entry.axes)
    assert 0 < max(start["lr"] * start[decay] for start in entry.starts) < 0.01


def test_a_decay_that_goes_by_a_learned_rate_keeps_its_range(planned):
    assert planned("pytorch_optimizer:DAdaptAdam, weight_decouple: true").axes["weight_decay"].values == [0, 1]


@pytest.mark.parametrize("name", ["m.py:Free", "pytorch_optimizer:Prodigy", "pytorch_optimizer:DAdaptAdam", "prodigy"])
def test_a_rate_of_one_is_tried_first_and_searched_around(planned, entry, name):
    assert opening(planned(name))[0][0] == 1.0 and planned(name).axes["lr"].values == [0.03, 30.0]
    assert entry("gpt", name, top="tuning: {seeds: 2}").axes["lr"].values[::2] == [0.1, 1.0, 10.0]


def test_a_learning_rate_by_another_name_is_tuned_or_missed_aloud(planned, run):
    spelled = planned("m.py:Spelled")
    assert list(spelled.axes) == ["learning_rate", *ROLES] and not spelled.remarks
    assert [start["learning_rate"] for start in spelled.starts] == [start["lr"] for start in planned("lion").starts]
    plain, scaled = (run(spelled.trial(spelled.start | {ROLES[1]: x}, 0, "tune"))[0].outcome.score for x in (1, 9))
    assert scaled < plain and not planned("m.py:Spelled, learning_rate: 0.1").axes
    assert planned("m.py:nameless").remarks[0].startswith("no argument is named as a learning rate")


def test_muon_and_its_kin_get_the_same_list(planned):
    ours, theirs = planned("muon").starts, planned("normuon").starts
    assert [start["betas.0"] for start in ours] == [start["adamw_betas.0"] for start in theirs]


def test_its_own_rate_for_a_role_is_tuned_too(planned):
    assert str(planned("m.py:Free").axes["embed_lr"]) == "0.01 to 9" and planned("m.py:Free").untuned == ["min_lr"]


def test_a_declared_space_replaces_the_guess_and_yields_to_the_suite(planned, entry):
    declared = planned("m.py:Declaring")
    assert list(declared.axes) == ["lr", *ROLES, "rho", "penalty"] and str(declared.axes["lr"]) == "0.0001 to 0.01"
    assert str(declared.axes["rho"]) == "0.1 to 0.2" and len({setting[-2] for setting in opening(declared)}) == 6
    assert declared.untuned == ["beta1", "beta2", "eps", "wd"]
    mixed = entry("gpt", "m.py:Declaring, penalty: true, tune: {rho: [0.1, 0.2]}", top="tuning: {budget: 8}")
    assert list(mixed.axes) == ["rho", "lr", *ROLES] and not mixed.axes["rho"].may_widen
    with pytest.raises(SuiteError, match=r"search_space: rh0: unknown option 'rh0'\. Did you mean 'rho'"):
        planned("m.py:Misspelt")
    with pytest.raises(SuiteError, match="search_space: expected a dict in the form of `tune`"):
        planned("m.py:Shapeless")
    with pytest.raises(SuiteError, match=r"rho: \(0.1, 0.2\) could mean two things"):
        planned("m.py:Paired")


@pytest.mark.parametrize("name", ["m.py:Closed", "lbfgs", "lra_whiten"])
def test_one_that_cannot_be_divided_keeps_one_rate_and_says_so(planned, name):
    found = planned(name)
    assert not set(ROLES) & set(found.axes) and "one rate for all its parameters" in found.remarks[0]
    assert not planned(name, "logistic_regression").remarks


def test_the_space_is_shown_with_what_it_leaves_out(tmp_path):
    write(tmp_path / "m.py", MINE)
    write(tmp_path / "s.yaml", "problems: [{name: vit, dataset: digits}]\noptimizers: [m.py:Scratch]")
    listed = " ".join(cli("list", "optimizers", "m.py:Scratch", cwd=tmp_path).stdout.split())
    assert "beta2 0.5 to 0.999 wd 0 to 1 lr_scale@embedding" in listed
    assert "as they are: eps, rho It steps most like adamw," in listed
    shown = cli("run", "s.yaml", "--dry-run", cwd=tmp_path).stdout
    assert "    beta2: 0.5 to 0.999\n" in shown and "left as they are: eps, rho" in shown
    assert "the suite costs 21 to 36" in shown.replace("at least ", "").replace("and at most", "to")


@pytest.mark.slow
def test_an_adamw_written_from_scratch_ties_with_ours(tmp_path):
    write(tmp_path / "m.py", MINE)
    problem = "{name: gpt, dataset: python_docs, layers: 1, width: 16, context: 16, batch_size: 8, eval_windows: 32}"
    suite = f"steps: 60\nschedule: cosine\ntimed: false\nproblems: [{problem}]\noptimizers: [adamw, m.py:Scratch]"
    said = cli("run", write(tmp_path / "s.yaml", suite), "--no-report", cwd=tmp_path).stdout
    assert "is equivalent to" in " ".join(said.split())
