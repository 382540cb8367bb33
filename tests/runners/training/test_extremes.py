"""Steps that compile, overflow or have no rate."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from harness_tools import header, write

from psgd._execution import compiled
from psgd_bench.runners.scripts.contestant import Contestant
from psgd_bench.runners.training.building import make_problem
from psgd_bench.runners.training.jobs import TrialFailed
from psgd_bench.runners.training.parts import load_classes, problem_reference
from psgd_bench.runners.training.solo import Solo


def solo_of(trial, folder):
    problem = make_problem(problem_reference(trial.problem), trial.problem_options, trial.dtype, "cpu", folder)
    return Solo(problem, trial, load_classes(trial, folder))


def test_no_compilation_is_on_the_clock(entry, monkeypatch, tmp_path):
    """Each step takes a second, and each compilation a hundred: Kron's two kernels, and a model's at a late step."""
    now = [0.0]

    def slowly(graph, _):
        now[0] += 100
        return graph

    monkeypatch.setattr(compiled, "_kernels", {})
    monkeypatch.setattr(compiled, "compiled", slowly)
    monkeypatch.setattr("psgd._step.accelerated.check_compiler", lambda: None)
    solo = solo_of(entry("rosenbrock", "kron, compile: true").trial({"lr": 0.1}, 0, "final"), tmp_path)
    late, loss = torch.compile(lambda x: x + 0, backend=slowly), solo.loss

    def timed_loss(*arguments):
        now[0] += 1
        return late(loss(*arguments)) if index == 5 else loss(*arguments)

    solo.clock, solo.loss = lambda: now[0], timed_loss
    for index in range(7):
        solo.adapter.optimizer.param_groups[0]["preconditioner_update_probability"] = float(index < 3)
        solo.step(index)
    assert (now[0], solo.seconds) == (307, 7)


@pytest.mark.parametrize(
    ("optimizer", "dtype", "setting"),
    [
        ("sgd", "float16", {"lr": 1e6}),
        ("sgd", "float16", {"lr": 0.1, "weight_decay": 1e6}),
        ("adamw", "float32", {"lr": 1e38}),
        ("lbfgs", "float32", {"lr": 1e200}),
    ],
)
def test_a_number_that_overflows_is_a_divergence(entry, run, optimizer, dtype, setting):
    (result,) = run(entry("logistic_regression", optimizer, f"dtype: {dtype}").trial(setting, 0, "final"))
    assert result.outcome.status == "diverged" and result.outcome.first_loss


def test_so_it_is_in_a_script(entry, monkeypatch):
    model, trial = torch.nn.Linear(2, 2).half(), entry("rosenbrock", "sgd").trial({"lr": 1e6}, 0, "final")
    monkeypatch.setattr("psgd_bench.runners.scripts.contestant.roles_in", lambda *_: {"weight": "head", "bias": "bias"})
    orders = SimpleNamespace(trial=trial, facts=SimpleNamespace(outline=None), imports=[], code=None)
    model.weight.sum().backward()
    Contestant(orders, model, list(model.parameters())).step(1.0)
    assert model.weight.isnan().all()


MISTAKES = header("""
    from psgd_bench.suites.problems.rosenbrock import Rosenbrock
    class Masked(Rosenbrock):
        def loss(self, model, batch):
            return super().loss(model, batch).masked_fill(torch.tensor(torch.is_grad_enabled()), -1e39 * model.training)
    class Clamped(torch.optim.SGD):
        def step(self):
            self.param_groups[0]["params"][0].data.clamp_(max=1e39)
""")


@pytest.mark.parametrize(
    ("problem", "optimizer", "lr"), [("m.py:Masked", "sgd", 1e38), ("rosenbrock", "'m.py:Clamped'", 0.1)]
)
def test_an_overflow_by_mistake_still_fails(entry, run, tmp_path, problem, optimizer, lr):
    write(tmp_path / "m.py", MISTAKES)
    with pytest.raises(TrialFailed, match="without overflow"):
        run(entry(problem, optimizer).trial({"lr": lr}, 0, "final"))


@pytest.mark.parametrize("groups", [[], [{"params": ["bias"], "optimizer": "accsgd", "options": {}}]])
def test_lbfgs_stands_still_at_a_rate_of_zero_and_then_goes_on(entry, tmp_path, groups):
    trial = entry("logistic_regression", "lbfgs").trial({"lr": 0.5}, 0, "final")
    solo = solo_of(replace(trial, recipe={"groups": groups}), tmp_path)
    for index, factor in enumerate([0.0, 1.0, 0.0, 1.0]):
        before = solo.params[0].detach().clone()
        solo.adapter.scale_lr(factor)
        solo.step(index)
        assert torch.equal(before, solo.params[0]) == (not factor)
    assert "strong_wolfe" in [group.get("line_search_fn") for group in solo.adapter.optimizer.param_groups]
