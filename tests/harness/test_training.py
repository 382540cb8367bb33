"""The training loop and stacks, run in this process."""

import math
from dataclasses import replace

import pytest
import torch
from harness_tools import without_seconds, write

from psgd_bench.results.records import Outcome
from psgd_bench.results.store import StoreError
from psgd_bench.runners import checkpoints
from psgd_bench.runners.execution import execute
from psgd_bench.runners.jobs import Job
from psgd_bench.runners.optimizers import OPTIMIZERS
from psgd_bench.runners.planning import make_plan
from psgd_bench.runners.search import MAX_EXTENSIONS, Axis, Search
from psgd_bench.runners.stacking import partition
from psgd_bench.runners.training import lr_factor
from psgd_bench.suites import load_suite

PROBLEMS = {
    "rosenbrock": "",
    "logistic_regression": "",
    "quadratic": "drift: 0.01, hessian_noise: 0.1",
    "tensor_decomposition": "shape: [4, 5, 6], rank: 2",
    "delayed_xor": "length: 4, hidden: 4",
    "cifar_resnet": "dataset: digits, depth: 8, width: 2, batch_size: 16",
    "vit": "dataset: digits, layers: 1, width: 4, heads: 2, batch_size: 16",
    "gpt": "dataset: python_docs, layers: 1, width: 4, heads: 2, context: 8, batch_size: 4, eval_windows: 8",
}


@pytest.fixture
def pair(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def pair(problem, optimizer, more="", top="steps: 8"):
        options = ", ".join(filter(None, [PROBLEMS.get(problem), more]))
        text = f"{top}\nproblems: [{{name: '{problem}', {options}}}]\noptimizers: [{{name: {optimizer}}}]"
        return make_plan(None, load_suite(write(tmp_path / "s.yaml", text)), "cpu", False).pairs[0]

    return pair


@pytest.fixture
def run(tmp_path):
    return lambda *trials, emit=lambda *_: None, **job: execute(emit, Job(list(trials), tmp_path, tmp_path, **job))


def slowest(pair, seed=0):
    return pair.trial({"lr": pair.axes["lr"].values[0]}, seed, "final")


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_every_optimizer_runs_on_every_problem(pair, run, problem, optimizer):
    made = pair(problem, optimizer, "eval_every: 4", top="steps: 4")
    (result,) = run(made.trial({"lr": 1e-4 if problem == "rosenbrock" else 1e-2}, 0, "final"))
    assert result.outcome.status == "ok", result.outcome.error
    assert result.outcome.score != result.outcome.initial_score
    assert result.outcome.hvps == (4 if "newton" in optimizer else 0)
    assert result.outcome.state_bytes > 0 and result.outcome.seconds > 0
    assert result.outcome.gradients >= (8 if optimizer == "lbfgs" else 4)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_presets_train(pair, run, optimizer):
    made = pair("logistic_regression", optimizer, "eval_every: 100", top="steps: 100\nschedule: cosine")
    assert min(run(made.trial({"lr": lr}, 0, "tune"))[0].outcome.rank_score for lr in made.axes["lr"].values[1:4]) < 0.3


def assert_stack_matches_solo(run, trials):
    for trial, stacked in zip(trials, run(*trials), strict=True):
        (solo,) = run(trial)
        assert stacked is not None and stacked.outcome.seconds is None
        assert replace(stacked.outcome, score=0, initial_score=0) == replace(
            solo.outcome, score=0, initial_score=0, seconds=None
        )
        for ours, theirs in zip(without_seconds(stacked.curve), without_seconds(solo.curve), strict=True):
            assert ours == pytest.approx(theirs, rel=1e-6)


STACKED = [
    f"{name}, dQ: {dQ}"
    for name in ("kron_whiten", "kron_newton")
    for dQ in ("EQ", "QEQ", "QEP", "QUAD", "QUAD4P", "PRO4P")
]
STACKED += [name for name, recipe in OPTIMIZERS.items() if recipe.stacked]
STACKED += [
    "dense_newton, dQ: EQ",
    "dense_newton, dQ: PRO4P",
    "lra_whiten, rank_of_approximation: 0",
    "sgd, nesterov: true",
]
STACKED += ["kron_newton, exact_hessian_vector_product: false", "lra_newton, preconditioner_update_probability: 0.5"]
STACKED += ["kron_whiten, preconditioner_init_scale: null, whiten_grad: false"]


@pytest.mark.parametrize("optimizer", STACKED)
def test_members_with_their_own_settings_match_their_solo_runs(pair, run, optimizer):
    made = pair("tensor_decomposition", optimizer, "dtype: float64", top="steps: 12\nschedule: cosine\nwarmup: 2")

    def setting(scale):
        numbers = {key: made.options[key] for key in made.per_trial if isinstance(made.options.get(key), float)}
        betas = {"betas": [0.9 * scale, 0.99 * scale]} if "betas" in made.options else {}
        return {key: value * scale for key, value in (numbers | {"lr": 0.02, "weight_decay": 0.1}).items()} | betas

    assert_stack_matches_solo(
        run, [made.trial(setting(scale), seed, "final") for scale, seed in [(1, 0), (0.9, 1), (0.8, 0)]]
    )


@pytest.mark.parametrize("optimizer", ["kron_whiten", "kron_newton", "adamw"])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_every_problem_stacks(pair, run, problem, optimizer):
    made = pair(problem, optimizer, "dtype: float64, eval_every: 3", top="steps: 6")
    assert_stack_matches_solo(
        run, [made.trial({"lr": lr}, seed, "final") for lr, seed in [(1e-3, 0), (2e-3, 1), (3e-3, 0)]]
    )


@pytest.mark.parametrize(
    "optimizer",
    [name for name, recipe in OPTIMIZERS.items() if recipe.stacked] + ["kron_whiten, dQ: EQ", "kron_newton, dQ: PRO4P"],
)
def test_a_diverging_neighbour_changes_nothing(pair, run, optimizer):
    made = pair("tensor_decomposition", optimizer)
    calm, wild = (run(*(made.trial({"lr": x}, 0, "final") for x in (0.01, lr, 0.02))) for lr in (0.03, 1e30))
    assert (calm[1].outcome.status, wild[1].outcome.status, wild[1].outcome.score) == ("ok", "diverged", None)
    assert wild[1].curve[0]["objective"] == wild[1].outcome.initial_score
    assert [wild[i].curve for i in (0, 2)] == [calm[i].curve for i in (0, 2)]


@pytest.mark.parametrize("optimizer", ["kron_whiten", "kron_newton, dQ: EQ", "lra_newton", "apollo"])
def test_bfloat16_stacks_follow_their_solo_runs(pair, run, optimizer):
    made = pair("logistic_regression", optimizer, "dtype: bfloat16", top="steps: 20")
    trials = [made.trial({"lr": lr}, 0, "tune") for lr in made.axes["lr"].values[:3]]
    for trial, stacked in zip(trials, run(*trials)):
        assert stacked.outcome.score == pytest.approx(run(trial)[0].outcome.score, rel=0.05)


def test_a_member_that_would_skip_a_step_is_handed_back(pair, run, tmp_path):
    write(tmp_path / "kink.py", """
        import torch
        from psgd_bench.suites import Problem
        class Kink(Problem):
            stackable = True
            def model(self):
                return torch.nn.ParameterList([torch.ones(2)])
            def loss(self, model, batch):
                return (model[0] * (model[0] > 0)).sqrt().sum()
    """)  # fmt: skip
    made = pair("kink.py:Kink", "kron_whiten")
    trials = [made.trial({"lr": lr}, 0, "final") for lr in (0.01, 10.0, 0.02)]
    assert [result is None for result in run(*trials)] == [False, True, False]
    assert run(trials[1])[0].outcome.skipped_steps == 7


def test_stacks_are_cut_by_kind_and_memory(pair):
    made = pair("rosenbrock", "kron_whiten")
    trials = [(made, made.trial({"lr": 0.1 * (i + 1), "dQ": dQ}, 0, "tune")) for dQ in ("EQ", "QEQ") for i in range(8)]

    def sizes(budget, needed=lambda _: True):
        return [len(stack) for _, stack in partition(trials, needed, lambda _: budget)]

    assert sizes((10**9, 100, 2)) == [8, 8]
    assert sizes((20_000, 1000, 2)) == [4] * 4
    assert sizes((0, 0, 0)) == [1] * 16
    assert sizes((10**9, 100, 2), lambda trial: trial.options["lr"] < 0.25) == [1] * 4


SPY = """
    import torch
    from psgd_bench.suites import Problem
    seen = [0]
    class Spy(Problem):
        def model(self):
            return torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Dropout(0.5))
        def batch(self, step, generator):
            return (torch.randn(8, 3, generator=generator),)
        def loss(self, model, batch):
            output = model(batch[0])
            seen.append(float((batch[0] * (output == 0)).sum()))
            return (output - 1).square().mean()
        def evaluate(self, model):
            return {"loss": model(torch.ones(1, 3)).sum(), "batches": model[1].num_batches_tracked, "seen": seen[-1]}
    class Noisy(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.grad += torch.randn_like(p)
            super().step()
"""


def test_a_seed_fixes_weights_batches_and_dropout_for_all_optimizers(pair, run, tmp_path):
    write(tmp_path / "spy.py", SPY)

    def seen(optimizer, seed):
        curve = run(slowest(pair("spy.py:Spy", optimizer), seed))[0].curve
        assert [point["batches"] for point in curve] == list(range(9))
        return curve[0]["loss"], [point["seen"] for point in curve[1:]]

    for optimizer in ("kron_whiten", "kron_newton, exact_hessian_vector_product: false", "lbfgs", "'spy.py:Noisy'"):
        assert seen(optimizer, 0) == seen("sgd", 0) != seen("sgd", 1)


class Stop(BaseException):
    pass


def interrupt_at(step):
    def emit(kind, payload):
        if kind == "point" and payload[1]["step"] == step:
            raise Stop

    return emit


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, "'spy.py:Noisy'"])
def test_a_trial_resumes_from_its_checkpoint_bit_for_bit(pair, run, tmp_path, optimizer):
    write(tmp_path / "spy.py", SPY)
    trial, events = slowest(pair("spy.py:Spy", optimizer, "eval_every: 5", top="steps: 25\nschedule: cosine")), []
    with pytest.raises(Stop):
        run(trial, emit=interrupt_at(15), checkpoints=tmp_path, checkpoint_every=0)
    (resumed,) = run(trial, emit=lambda *event: events.append(event), checkpoints=tmp_path)
    # Shampoo's state holds objects, which a checkpoint may not load, so it starts over.
    assert (("resumed", 14) in events) == (optimizer != "shampoo")
    unbroken = run(trial)[0]
    assert without_seconds(resumed.curve[1:]) == without_seconds(unbroken.curve[1:])


@pytest.mark.parametrize("optimizer", ["kron_newton", "lra_whiten", "adamw"])
def test_a_stack_resumes_too(pair, run, tmp_path, optimizer):
    made, events = pair("cifar_resnet", optimizer, "eval_every: 3", top="steps: 6\nschedule: linear"), []
    trials = [made.trial({"lr": 0.01 * (seed + 1)}, seed, "final") for seed in range(3)]
    unbroken = run(*trials, checkpoints=tmp_path, checkpoint_every=0)
    assert run(*trials, emit=lambda *event: events.append(event), checkpoints=tmp_path) == unbroken
    assert ("resumed", 5) in events and all(unbroken)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_checkpoints_run_no_code_and_newer_ones_are_left_alone(tmp_path):
    path = tmp_path / "c.pt"
    torch.save({"version": 1, "state": Payload(tmp_path / "ran")}, path)
    assert checkpoints.load(path) is None and not (tmp_path / "ran").exists()
    path.write_bytes(path.read_bytes()[:50])
    assert checkpoints.load(path) is None
    torch.save({"version": 2}, path)
    with pytest.raises(StoreError, match="newer"):
        checkpoints.load(path)


@pytest.mark.parametrize(
    ("optimizer", "options", "bound"),
    [
        ("dense_newton", "structure: full, size: 3", 0.01),
        ("kron_newton", "size: 3", 0.01),
        ("kron_whiten, momentum: 0, lr_preconditioner: 0.03", "size: 3, noise: 1", 0.5),
    ],
)
def test_the_recorded_preconditioner_error_falls(pair, run, monkeypatch, optimizer, options, bound):
    monkeypatch.setitem(PROBLEMS, "quadratic", f"{options}, start: 0, score: precond_error")
    outcome = run(pair("quadratic", optimizer, top="steps: 2000").trial({"lr": 0.0}, 0, "tune"))[0].outcome
    assert outcome.initial_score > 2 and outcome.score < bound


def test_schedules(pair):
    trial = slowest(pair("rosenbrock", "sgd", top="steps: 6\nwarmup: 2"))
    factors = {
        name: [lr_factor(replace(trial, schedule=name), i) for i in range(6)]
        for name in ("constant", "linear", "cosine")
    }
    assert factors["constant"] == [0.5, 1, 1, 1, 1, 1] and factors["linear"] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert factors["cosine"][2:] == pytest.approx([1, 0.85355, 0.5, 0.14645], abs=1e-5)


def searched(score, axes, samples=None, extend=True):
    search = Search(axes, samples, extend)
    settings = search.first()
    while settings:
        for setting in settings:
            value = score(**setting)
            search.record(setting, [Outcome("ok", value) if value < math.inf else Outcome("diverged")])
        settings = search.further()
    return search


def test_grids_extend_a_bounded_number_of_times():
    grid = {"lr": Axis([0.1, 1.0, 10.0])}
    found = searched(lambda lr: abs(math.log(lr / 1e-3)), grid)
    assert found.best() == {"lr": 1e-3} and found.edge_warning() is None and len(found.tried) == 6
    found = searched(lambda lr: -lr, grid)
    assert len(found.tried) == 3 + MAX_EXTENSIONS and "upper edge" in found.edge_warning()
    assert "lower edge" in searched(lambda lr: lr, grid, extend=False).edge_warning()
    assert searched(lambda lr: 1 / lr if lr < 0.005 else math.inf, grid).best() == {"lr": 1e-3}
    assert searched(lambda lr: 0.0, grid).edge_warning() is None


def test_quasi_random_points_cover_every_axis_evenly():
    axes = {"lr": Axis.spanning(1e-4, 1.0, 5, "log"), "momentum": Axis([0.0, 0.9])}
    settings = Search(axes, 16, True).first()
    assert settings == Search(axes, 16, True).first()
    assert sorted(math.floor(math.log10(s["lr"])) for s in settings) == sorted([-4, -3, -2, -1] * 4)
    assert sum(s["momentum"] > 0 for s in settings) == 8
