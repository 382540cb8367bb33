from itertools import count

import pytest
import torch
from harness_tools import assert_stack_matches_solo, header, write

from psgd_bench.runners.provenance import machine
from psgd_bench.runners.regression.trials import Frozen

OPTIMIZERS = header("""
    class Noisy(torch.optim.SGD):
        def step(self):
            for p in self.param_groups[0]["params"]:
                p.grad += torch.randn_like(p)
            super().step()

    class Threads(torch.optim.SGD):
        def step(self):
            assert torch.get_num_threads() == 2
""")


@pytest.mark.parametrize(("optimizer", "is_noisy"), [("sgd", False), ("kron_newton", True), ("'o.py:Noisy'", True)])
def test_a_twin_has_its_seeds_data_and_other_noise(entry, run, tmp_path, optimizer, is_noisy):
    write(tmp_path / "o.py", OPTIMIZERS)
    frozen = Frozen(entry("logistic_regression", optimizer), {"lr": 0.1})
    first, twin = (run(frozen.trial(2, number))[0].outcome for number in (0, 1))
    assert (first.initial_score, first.first_loss) == (twin.initial_score, twin.first_loss)
    assert first.score != twin.score and (abs(twin.score / first.score - 1) > 1e-4) == is_noisy


def test_twins_stack(entry, run):
    frozen = Frozen(entry("quadratic", "kron_newton", "dtype: float64"), {"lr": 0.1})
    assert_stack_matches_solo(run, [frozen.trial(2, number) for number in range(3)])


def test_timed_trials_have_the_baselines_threads(entry, run, tmp_path):
    write(tmp_path / "o.py", OPTIMIZERS)
    (result,) = run(Frozen(entry("quadratic", "'o.py:Threads'"), {"lr": 0.1}).trial(0), yardstick_threads=2)
    assert result.outcome.status == "ok" and torch.get_num_threads() == 1


def test_one_slow_step_shows_in_the_mean_and_not_in_the_median(entry, run, monkeypatch):
    # A step reads the clock twice, and a yardstick after the first step thrice. So reading 6 ends the second step.
    readings = count()
    monkeypatch.setattr(machine, "seconds_not_waiting", lambda: (tick := next(readings)) + 16 * (tick >= 6))
    (result,) = run(Frozen(entry("quadratic", "sgd", top="steps: 9"), {"lr": 0.001}).trial(0), yardstick_threads=1)
    assert (result.outcome.relative_time, result.outcome.relative_mean_time, result.outcome.unsteadiness) == (1, 3, 1)


def test_the_clock_leaves_out_a_wait_that_falls_between_its_readings(monkeypatch):
    waits, times = iter([1.0, 5.0, 5.0, 5.0]), iter([14.0, 14.5])
    with monkeypatch.context() as patched:
        patched.setattr(machine, "seconds_waiting", lambda: next(waits))
        patched.setattr(machine.time, "perf_counter", lambda: next(times))
        assert machine.seconds_not_waiting() == 9.5
