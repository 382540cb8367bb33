import math

import numpy as np
import pytest
from harness_tools import invent_store

from psgd_bench.results.analysis.curves import Curve
from psgd_bench.results.analysis.selection import Selection
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.report.canvas import house_style
from psgd_bench.results.report.diagnostic_drawings import by_steps, of_layers, of_roles
from psgd_bench.results.report.drawings import grid_of
from psgd_bench.results.storage.store import Store


def seed(scale, points=4):
    values = scale * np.array([math.nan, 1, 2, 6])[:points]
    names = ["update_rms/head", "update_rms/.head", "update_rms/$a$", "weight_rms/hidden", "clipping_rate"]
    return Curve(None, {"steps": 10.0 * np.arange(points)}, {}, dict.fromkeys(names, values))


def test_a_curve_ends_where_its_first_seed_does():
    (trace,) = by_steps({"a": [seed(1), seed(2), seed(7, points=3)]}, "update_rms/head").traces
    assert trace.places == [10, 20]
    assert [(each.low, each.value, each.high) for each in trace.estimates] == [(1, 2, 7), (2, 4, 14)]


def test_a_layer_has_its_median_over_the_run_and_is_no_role():
    (drawing,) = of_layers({"a": [seed(1), seed(3)], "b": [seed(100)]})
    assert (drawing.title, drawing.rows, drawing.is_log) == ("update_rms", ["head", "$a$"], True)
    assert [trace.estimates[0].value for trace in drawing.traces] == pytest.approx([4, 200])


def test_the_sheet_has_a_row_for_each_quantity(tmp_path):
    rows = of_roles({"a": [seed(1)]})
    assert [[each.title for each in row] for row in rows] == [
        ["update_rms/head"],
        ["weight_rms/hidden"],
        ["clipping_rate"],
    ]
    with Store(invent_store(tmp_path, {"p": {"a": [1.0]}})) as store, house_style():
        figure = grid_of(Selection(Study(store)), "p", rows)
    assert [axes.get_title() for axes in figure.axes] == ["head", "hidden", "clipping_rate"]
    assert list(figure.axes[0].lines[0].get_ydata()) == [1, 2, 6]
