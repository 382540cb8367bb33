import math
from pathlib import Path

import pytest

from psgd_bench.results.storage.records import Outcome
from psgd_bench.runners.optimizers.axes import Axis
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.planning.preflight import find_invalid
from psgd_bench.runners.planning.sampler import propose
from psgd_bench.runners.rounds.budgeted import BudgetSearch
from psgd_bench.runners.rounds.searches import MAX_EXTENSIONS, GridSearch, SobolSearch

RATES = Axis([1e-4, 1.0], "log")


def searched(search, score, invalid=lambda **_: False, sampler=propose):
    while candidates := search.ask(sampler(question) if (question := search.question()) else []):
        for setting, seeds in candidates:
            if invalid(**setting):
                search.leave_out(setting, "refused")
                continue
            value = score(**setting)
            search.tell(setting, [Outcome("ok", value) if value < math.inf else Outcome("diverged") for _ in seeds])
    return search


def on_grid(score, axes, extend=True):
    return searched(GridSearch(axes, 1, None, extend), score)


def spent(search):
    return sum(len(tried.outcomes) for tried in search.tried.values())


def test_grids_extend_a_bounded_number_of_times():
    grid = {"lr": Axis([0.1, 1.0, 10.0])}
    found = on_grid(lambda lr: abs(math.log(lr / 1e-3)), grid)
    assert found.best() == {"lr": 1e-3} and not found.edge_warnings() and len(found.tried) == 6
    found = on_grid(lambda lr: -lr, grid)
    assert len(found.tried) == 3 + MAX_EXTENSIONS and "upper edge" in found.edge_warnings()[0]
    assert "lower edge" in on_grid(lambda lr: lr, grid, extend=False).edge_warnings()[0]
    assert on_grid(lambda lr: 1 / lr if lr < 0.005 else math.inf, grid).best() == {"lr": 1e-3}
    assert not on_grid(lambda lr: 0.0, grid).edge_warnings()


def test_every_number_has_edges_but_natural_limits_are_none():
    axes = {"a": Axis([0.5, 0.7, 0.9]), "b": Axis([0.0, 0.1]), "c": Axis([1, 5]), "d": Axis([True, False])}
    axes |= {"idle": Axis([1.0, 2.0, 3.0]), "e": Axis([0.1, 1.0], limits=(1.0,))}
    found = on_grid(lambda a, b, c, d, idle, e: -a + b + c + d - e, axes)
    assert found.edge_warnings() == ["the best a is on the upper edge of its grid"]


def test_quasi_random_points_cover_every_axis_evenly():
    axes = {"lr": Axis.spanning(1e-4, 1.0, 5, "log"), "momentum": Axis([0.0, 0.9])}
    first, second = ([setting for setting, _ in SobolSearch(axes, 1, None, True, 16).ask([])] for _ in range(2))
    assert first == second
    assert sorted(math.floor(math.log10(s["lr"])) for s in first) == sorted([-4, -3, -2, -1] * 4)
    assert sum(s["momentum"] > 0 for s in first) == 8


def test_a_budgeted_search_starts_from_the_preset_and_finds_the_valley_beside_a_cliff():
    def score(lr, momentum):
        return math.inf if lr > 0.1 else 1 + math.log10(lr / 0.02) ** 2 + (momentum - 0.6) ** 2

    axes = {"lr": RATES, "momentum": Axis([0.0, 0.98], "log", origin=1.0)}
    found = searched(BudgetSearch(axes, 1, None, 22, {"momentum": 0.9}, seed=0), score)
    assert next(iter(found.tried.values())).setting == {"lr": 0.01, "momentum": 0.9}
    assert (spent(found), len(found.tried)) == (22, 18) and score(**found.best()) < 1.02 and not found.edge_warnings()


def to_the_corner(question):
    return [[1.0 if not choices else 0.99 for choices, _ in question.axes]] * question.count


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize(
    "axis", [RATES, Axis([0.1, 0.3]), Axis([0.3, 0.1, 0.2, 0.1, 0.4]), Axis([1, 9], "linear", whole=True)]
)
@pytest.mark.parametrize("budget", [9, 24, 42])
def test_a_budget_is_spent_exactly_and_inside_the_axes(axis, budget, seeds):
    search = BudgetSearch({"lr": axis}, seeds, None, budget, {}, seed=0)
    searched(search, lambda lr: -lr, sampler=to_the_corner)
    rates = [tried.setting["lr"] for tried in search.tried.values()]
    assert spent(search) == budget and min(axis.values) <= min(rates) <= max(rates) <= max(axis.values)
    assert search.best()["lr"] == max(rates)
    assert ("upper edge" in " ".join(search.edge_warnings())) == (max(rates) == max(axis.values))


def test_invalid_points_cost_nothing_of_the_budget():
    search = BudgetSearch({"lr": RATES}, 1, None, 12, {}, seed=0)
    searched(search, lambda lr: -lr, invalid=lambda lr: lr > 0.05, sampler=to_the_corner)
    assert spent(search) == 12 and search.best()["lr"] <= 0.05 and "invalid points were left out" in search.notes()[0]


def test_a_search_never_whitens_a_momentum_of_zero():
    def to_no_momentum(question):
        return [[(len(question.told) + i) / 20, 0.0, 0.9] for i in range(4)]

    axes = {"lr": RATES} | {name: OPTIMIZERS["kron"].space[name] for name in ("momentum", "whiten_grad")}
    search = BudgetSearch(axes, 1, None, 12, {"momentum": 0.0, "whiten_grad": False}, seed=0)
    searched(search, lambda momentum, **_: momentum, sampler=to_no_momentum)
    without = [tried.setting for tried in search.tried.values() if tried.setting["momentum"] == 0]
    assert len(without) >= 3 and all(setting["whiten_grad"] for setting in without)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_space_holds_its_preset_and_its_ends_are_valid(entry, name):
    planned = entry("logistic_regression", name, top="tuning: {budget: 8}")
    assert len(planned.axes) > 1 and planned.start.keys() == planned.axes.keys()
    for setting, value in planned.start.items():
        axis = planned.axes[setting]
        assert value in axis.values if axis.scale is None else axis.values[0] <= value <= axis.values[-1]
    ends = [{name: axis.near(u) for name, axis in planned.axes.items()} for u in (0, 1)]
    asked = [(planned, planned.trial(setting, 0, "tune")) for setting in ends]
    asked += [(planned, planned.trial(planned.start | start, 0, "tune")) for start in planned.starts]
    assert len(planned.starts) == 6 and not any(find_invalid(asked, Path.cwd(), []))


def test_a_larger_budget_continues_a_smaller_one():
    searches = [BudgetSearch({"lr": RATES}, 1, None, budget, {}, seed=0) for budget in (5, 10, 12)]
    small, middle, large = (list(searched(each, lambda lr: math.log(lr / 0.02) ** 2).tried) for each in searches)
    assert small == large[:3] and middle == large[:8] and len(large) == 10


def test_the_preset_comes_first_and_then_the_list():
    axes, starts = {"lr": RATES, "momentum": Axis([0.0, 0.9], "linear")}, [{"lr": 0.1}, {"lr": 0.2, "momentum": 0.0}]
    search = BudgetSearch(axes, 1, None, 16, {"lr": 0.001, "momentum": 0.5}, 0, starts)
    opening = [tuple(setting.values()) for setting, _ in search.ask([])]
    assert opening == [(0.001, 0.5), (0.1, 0.5), (0.2, 0.0)]


@pytest.mark.parametrize("budget", [5, 10, 16, 20, 32])
def test_a_setting_that_is_lucky_on_one_seed_does_not_win(budget):
    search = BudgetSearch({"lr": RATES}, 1, None, budget, {"lr": 0.5}, 0, [{"lr": 0.01}])
    while candidates := search.ask(propose(question) if (question := search.question()) else []):
        for setting, (seed,) in candidates:
            is_fickle = setting["lr"] == 0.5
            search.tell(setting, [Outcome("ok", 9.0 * seed if is_fickle else 1 + abs(setting["lr"] - 0.01))])
    assert spent(search) == budget and search.best() == {"lr": 0.01}
    assert len(search.tried[repr(search.best())].outcomes) > 1


def test_a_range_that_the_suite_did_not_set_grows_past_a_winning_edge():
    def score(lr):
        return 1 + math.log10(lr / 0.3) ** 2

    def search(may_widen, budget=24):
        axes = {"lr": Axis([1e-4, 1e-2], "log", may_widen=may_widen)}
        return searched(BudgetSearch(axes, 1, None, budget, {"lr": 1e-2}, seed=0), score)

    assert 0.2 < search(True).best()["lr"] < 0.45 and not search(True).edge_warnings()
    assert search(False).best() == {"lr": 1e-2} and "upper edge" in search(False).edge_warnings()[0]
    # Its only trial in the new part wins, so nothing is known beyond that.
    assert search(True, 10).best()["lr"] > 1e-2 and "upper edge" in search(True, 10).edge_warnings()[0]


@pytest.mark.parametrize(
    ("axis", "side", "end"),
    [
        (Axis([0.5, 0.999], "log", origin=1.0), -1, 0.0),
        (Axis([0.0, 0.99], "log", origin=1.0), 1, 0.999),
        (Axis([0.05, 0.9], "log", limits=(1.0,)), 1, 1.0),
        (Axis([0.1, 0.5], "linear"), -1, 0.0),
        (Axis([2, 100], "log", whole=True), -1, 1),
        (Axis([1e-3, 1e-1], "log"), -1, 1e-4),
    ],
)
def test_widening_stops_at_natural_limits(axis, side, end):
    assert axis.widened(side, 0.5).values[side > 0] == end


def test_at_another_length_every_setting_is_tuned_again():
    axes = {"lr": RATES} | OPTIMIZERS["adamw"].space
    winner = {"lr": 0.03, "betas.0": 0.8, "betas.1": 0.9, "weight_decay": 0.4}
    search = BudgetSearch(axes, 1, None, 16, {}, seed=0).for_length(winner, 4.0)
    opening = [setting for setting, _ in search.ask([])]
    assert opening[:2] == [winner, {"lr": 0.03, "betas.0": 0.95, "betas.1": 0.975, "weight_decay": 0.1}]
    assert [setting["lr"] for setting in opening[2:]] == [0.02, 0.045] and search.trials() == (8, 8)
