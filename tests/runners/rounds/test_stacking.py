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
