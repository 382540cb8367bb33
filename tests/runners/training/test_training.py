"""The training loop and stacks, run in this process."""

import pytest
from harness_tools import PROBLEMS, SPY, slowest, write

from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.training.schedules import load_schedule, lr_factor


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("problem", PROBLEMS)
def test_every_optimizer_runs_on_every_problem(entry, run, problem, optimizer):
    made = entry(problem, optimizer, "eval_every: 4", top="steps: 4")
    rate = 10.0 if optimizer == "prodigy" else 1e-4 if problem == "rosenbrock" else 1e-2
    (result,) = run(made.trial({"lr": rate}, 0, "final"))
    assert result.outcome.status == "ok", result.outcome.error
    assert result.outcome.score != result.outcome.initial_score
    assert result.outcome.hvps == (4 if "newton" in optimizer else 0)
    assert result.outcome.state_bytes > 0 and result.outcome.seconds > 0
    assert result.outcome.gradients >= (8 if optimizer == "lbfgs" else 4)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_presets_train(entry, run, optimizer):
    made = entry("logistic_regression", optimizer, "eval_every: 100", top="steps: 100\nschedule: cosine")
    assert (
        min(run(made.trial({"lr": lr}, 0, "tune"))[0].outcome.rank_score(False) for lr in made.axes["lr"].values[1:4])
        < 0.3
    )


def test_a_seed_fixes_weights_batches_and_dropout_for_all_optimizers(entry, run, tmp_path):
    write(tmp_path / "spy.py", SPY)

    def seen(optimizer, seed):
        curve = run(slowest(entry("spy.py:Spy", optimizer), seed))[0].curve
        assert [point["batches"] for point in curve] == list(range(9))
        return curve[0]["loss"], [point["seen"] for point in curve[1:]]

    for optimizer in ("kron_whiten", "kron_newton, exact_hessian_vector_product: false", "lbfgs", "'spy.py:Noisy'"):
        assert seen(optimizer, 0) == seen("sgd", 0) != seen("sgd", 1)


@pytest.mark.parametrize(
    ("optimizer", "options", "bound"),
    [
        ("dense_newton", "structure: full, size: 3", 0.01),
        ("kron_newton", "size: 3", 0.01),
        ("kron_whiten, momentum: 0, lr_preconditioner: 0.03", "size: 3, noise: 1", 0.5),
    ],
)
def test_the_recorded_preconditioner_error_falls(entry, run, monkeypatch, optimizer, options, bound):
    monkeypatch.setitem(PROBLEMS, "quadratic", f"{options}, start: 0, score: precond_error")
    outcome = run(entry("quadratic", optimizer, top="steps: 2000").trial({"lr": 0.0}, 0, "tune"))[0].outcome
    assert outcome.initial_score > 2 and outcome.score < bound


def test_schedules(entry):
    trial = slowest(entry("rosenbrock", "sgd", top="steps: 6\nwarmup: 2"))
    factors = {
        name: [lr_factor(trial, load_schedule(name, None), i) for i in range(6)]
        for name in ("constant", "linear", "cosine")
    }
    assert factors["constant"] == [0.5, 1, 1, 1, 1, 1] and factors["linear"] == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert factors["cosine"][2:] == pytest.approx([1, 0.85355, 0.5, 0.14645], abs=1e-5)
