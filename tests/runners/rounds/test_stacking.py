from psgd_bench.runners.planning.plan import StackBudget
from psgd_bench.runners.rounds.stacking import partition


def test_stacks_are_cut_by_kind_and_memory(entry):
    made = entry("rosenbrock", "kron_whiten")
    trials = [(made, made.trial({"lr": 0.1 * (i + 1), "dQ": dQ}, 0, "tune")) for dQ in ("EQ", "QEQ") for i in range(8)]

    def sizes(budget, needed=lambda _: True):
        return [len(stack) for _, stack in partition(trials, needed, lambda _: StackBudget(*budget))]

    assert sizes((10**9, 100, 2)) == [8, 8]
    assert sizes((20_000, 1000, 2)) == [4] * 4
    assert sizes((0, 0, 0)) == [1] * 16
    assert sizes((10**9, 100, 2), lambda trial: trial.options["lr"] < 0.25) == [1] * 4


def test_psgd_stacks_with_and_without_momentum_but_sgd_does_not(entry):
    def sizes(made, settings):
        trials = [(made, made.trial({"lr": lr} | setting, 0, "tune")) for setting in settings for lr in (0.1, 0.2, 0.3)]
        return [len(stack) for _, stack in partition(trials, lambda _: True, lambda _: StackBudget(10**9, 100, 2))]

    settings = [{"momentum": 0.0}, {"momentum": 0.9}]
    assert sizes(entry("rosenbrock", "kron_whiten"), [*settings, {"momentum": 0.5, "whiten_grad": False}]) == [9]
    assert sizes(entry("rosenbrock", "sgd"), settings) == [3, 3]  # torch's ignores its dampening at 0.
