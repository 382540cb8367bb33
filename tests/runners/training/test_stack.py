import math

import pytest
import torch
from harness_tools import PROBLEMS, assert_stack_matches_solo, write

from psgd._linalg.numerics import norm_
from psgd_bench.runners.optimizers.registry import OPTIMIZERS

STACKED = [
    f"{name}, dQ: {dQ}"
    for name in ("kron_whiten", "kron_newton")
    for dQ in ("EQ", "QEQ", "QEP", "QUAD", "QUAD4P", "PRO4P")
]
STACKED += [name for name, record in OPTIMIZERS.items() if record.stacked]
STACKED += [
    "dense_newton, dQ: EQ",
    "dense_newton, dQ: PRO4P",
    "lra_whiten, rank_of_approximation: 0",
    "sgd, nesterov: true",
]
STACKED += ["kron_newton, exact_hessian_vector_product: false", "lra_newton, preconditioner_update_probability: 0.5"]
STACKED += ["kron_whiten, preconditioner_init_scale: null, whiten_grad: false", "kron, dQ: EQ, block_size: 3"]


@pytest.mark.parametrize("optimizer", STACKED)
def test_members_with_their_own_settings_match_their_solo_runs(entry, run, optimizer):
    made = entry("tensor_decomposition", optimizer, "dtype: float64", top="steps: 12\nschedule: cosine\nwarmup: 2")

    def setting(scale):
        numbers = {key: made.options[key] for key in made.per_trial if isinstance(made.options.get(key), float)}
        betas = {"betas": [0.9 * scale, 0.99 * scale]} if "betas" in made.options else {}
        return {key: value * scale for key, value in (numbers | {"lr": 0.02, "weight_decay": 0.1}).items()} | betas

    assert_stack_matches_solo(
        run, [made.trial(setting(scale), seed, "final") for scale, seed in [(1, 0), (0.9, 1), (0.8, 0)]]
    )


@pytest.mark.parametrize(
    "optimizer", ["kron, block_size: 3", "kron_whiten", "lra_whiten", "kron_newton", "dense_newton"]
)
def test_members_choose_their_own_momentum_and_what_to_whiten(entry, run, optimizer):
    made = entry("tensor_decomposition", optimizer, "dtype: float64", top="steps: 12")
    choices = [{"momentum": beta, "whiten_grad": flag} for beta, flag in [(0.9, False), (0.0, True), (0.8, True)]]
    settings = [{name: x for name, x in choice.items() if name in made.options} for choice in choices]
    trials = [made.trial({"lr": 0.02} | setting, 0, "final") for setting in settings]
    assert_stack_matches_solo(run, trials)
    first, without, _ = (result.outcome.state_bytes for result in run(*trials))
    assert without < first


@pytest.mark.parametrize("optimizer", ["kron_whiten", "kron_newton", "adamw"])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_every_problem_stacks(entry, run, problem, optimizer):
    made = entry(problem, optimizer, "dtype: float64, eval_every: 3", top="steps: 6")
    assert_stack_matches_solo(
        run, [made.trial({"lr": lr}, seed, "final") for lr, seed in [(1e-3, 0), (2e-3, 1), (3e-3, 0)]]
    )


@pytest.mark.parametrize(
    "optimizer",
    [name for name, record in OPTIMIZERS.items() if record.stacked] + ["kron_whiten, dQ: EQ", "kron_newton, dQ: PRO4P"],
)
def test_a_diverging_neighbour_changes_nothing(entry, run, optimizer):
    made = entry("tensor_decomposition", optimizer)
    calm, wild = (run(*(made.trial({"lr": x}, 0, "final") for x in (0.01, lr, 0.02))) for lr in (0.03, 1e30))
    assert (calm[1].outcome.status, wild[1].outcome.status, wild[1].outcome.score) == ("ok", "diverged", None)
    assert wild[1].curve[0]["objective"] == wild[1].outcome.initial_score
    assert [wild[i].curve for i in (0, 2)] == [calm[i].curve for i in (0, 2)]


@pytest.mark.parametrize("optimizer", ["kron_whiten", "kron_newton, dQ: EQ", "lra_newton", "apollo"])
def test_bfloat16_stacks_follow_their_solo_runs(entry, run, optimizer):
    made = entry("logistic_regression", optimizer, "dtype: bfloat16", top="steps: 20")
    trials = [made.trial({"lr": lr}, 0, "tune") for lr in made.axes["lr"].values[:3]]
    for trial, stacked in zip(trials, run(*trials)):
        assert stacked.outcome.score == pytest.approx(run(trial)[0].outcome.score, rel=0.05)


def test_a_member_that_would_skip_a_step_is_handed_back(entry, run, tmp_path):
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
    made = entry("kink.py:Kink", "kron_whiten")
    trials = [made.trial({"lr": lr}, 0, "final") for lr in (0.01, 10.0, 0.02)]
    assert [result is None for result in run(*trials)] == [False, True, False]
    assert run(trials[1])[0].outcome.skipped_steps == 7


@pytest.mark.parametrize("wild", [1e30, math.nan])
def test_a_members_norm_rounds_alike_beside_one_that_overflows(wild):
    x = torch.randn(50, 7, generator=torch.Generator().manual_seed(0))
    calm = norm_(x)
    x[0] = wild
    beside = norm_(x)
    assert beside.isfinite().all() and torch.equal(beside[1:], calm[1:])
