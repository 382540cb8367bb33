import pytest
import torch
from harness_tools import assert_resumes_exactly, assert_stack_matches_solo

from psgd_bench.runners.optimizers.fitters import BFGS, ClosedForm
from psgd_bench.runners.training.jobs import TrialFailed
from psgd_bench.suites.problems.known_hessian import KnownHessian

FITTERS = "psgd_bench.runners.optimizers.fitters"


def test_the_noisy_products_have_the_second_moment_that_the_error_is_against():
    problem, generator = KnownHessian(size=4, noise=0.7), torch.Generator().manual_seed(0)
    drawn = torch.stack([problem.batch(0, generator)[0] for _ in range(20_000)])
    values, vectors = torch.linalg.eigh(((drawn + drawn.mT) / 2).matrix_power(2).mean(0))
    assert problem.preconditioner_error(((vectors * values.rsqrt()) @ vectors.T)[None], None, 0, False) < 0.01


def test_a_growing_hessian_gains_one_direction_a_step_in_whatever_order_it_is_asked():
    problem = KnownHessian(size=4, growing=True)
    hessians = {step: problem.batch(step, None)[0] for step in (600, 255, 256, 254, 599)}
    for step in (255, 256, 600):
        gain = hessians[step] - hessians[step - 1]
        assert torch.linalg.matrix_rank(gain, atol=1e-9) == 1 and 0 <= gain.min() <= gain.max() <= 1


def test_the_rivals_follow_their_equations():
    v, h, root = *torch.randn(2, 3, dtype=torch.float64), torch.randn(3, 3, dtype=torch.float64)
    p, eye, x = root @ root.T, torch.eye(3, dtype=torch.float64), [torch.zeros(3, requires_grad=True)]
    h = h * torch.sign(v @ h)
    side = eye - torch.outer(v, h) / (v @ h)
    for sign in (1, -1):
        BFGS(x)._fit(state := {"matrix": p.clone()}, v, sign * h)
        torch.testing.assert_close(state["matrix"], side @ p @ side.T + torch.outer(v, v) / (v @ h))
    for window, weight in ((100, 0.1), (4, 0.25)):
        ClosedForm(x, window)._fit(state := {"matrix": p.clone(), "step": 9}, v, h)
        torch.testing.assert_close(state["matrix"], (1 - weight) * p + weight * torch.outer(h, h))


@pytest.mark.parametrize(
    ("optimizer", "bound"),
    [
        (f"'{FITTERS}:BFGS'", 1e-4),
        (f"'{FITTERS}:ClosedForm'", 0.15),
        ("dense_newton, lr: 0, lr_preconditioner: 1", 1e-4),
    ],
)
def test_each_fits_a_small_hessian_and_resumes(entry, run, tmp_path, optimizer, bound):
    outcome = run(entry("known_hessian", optimizer, "size: 3", top="steps: 500").trial({}, 0, "tune"))[0].outcome
    assert outcome.metric == "precond_error" and outcome.initial_score > 0.5 and outcome.score < bound
    assert_resumes_exactly(run, entry("known_hessian", optimizer, "size: 3").trial({}, 0, "final"), tmp_path, 3)


def test_it_stacks_and_refuses_whitening(entry, run):
    made = entry("known_hessian", "dense_newton, lr: 0", "size: 3, noise: 0.1, growing: true, dtype: float64")
    assert_stack_matches_solo(run, [made.trial({}, seed, "final") for seed in range(3)])
    with pytest.raises(TrialFailed, match="nothing to fit"):
        run(entry("known_hessian", "kron_whiten, lr: 0").trial({}, 0, "final"))
