import math

from psgd_bench.results.storage.records import Outcome
from psgd_bench.runners.planning.axes import Axis
from psgd_bench.runners.rounds.searches import MAX_EXTENSIONS, Search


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
