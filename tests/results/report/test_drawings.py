import itertools
import math

import numpy as np
import pytest
from harness_tools import invent_store
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from psgd_bench.results import load_results
from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.curves import Curve
from psgd_bench.results.analysis.selection import Selection
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.report import gallery
from psgd_bench.results.report.canvas import house_style
from psgd_bench.results.report.drawings.diagnostics import by_steps, of_layers, of_roles
from psgd_bench.results.report.drawings.model import Axis, Drawing, Trace, score_axis
from psgd_bench.results.report.scales import SCALES, fitted
from psgd_bench.results.report.sheets import Cell, sheet
from psgd_bench.results.report.styles import styles_for
from psgd_bench.results.report.ticks import log_ticks
from psgd_bench.results.storage.store import Store


def seed(scale, points=4):
    values = scale * np.array([math.nan, 1, 2, 6])[:points]
    names = ["update_rms/head", "update_rms/.head", "update_rms/$a$", "weight_rms/hidden", "clipping_rate"]
    return Curve(None, {"steps": 10.0 * np.arange(points)}, {}, dict.fromkeys(names, values))


def test_a_curve_ends_where_its_first_seed_does():
    band, line = by_steps("p", {"a": [seed(1), seed(2), seed(7, points=3)]}, "update_rms/head").traces
    assert (list(line.x), list(line.y), list(band.y)) == ([10, 20], [2, 4], [1, 2, 14, 7])


def test_a_layer_has_its_median_over_the_run_and_is_no_role():
    (drawing,) = of_layers("p", {"a": [seed(1), seed(3)], "b": [seed(100)]})
    assert (drawing.options["metric"], drawing.y.names, drawing.x.scale) == ("update_rms", ["head", "$a$"], "log")
    assert [trace.x[0] for trace in drawing.traces if trace.mark == "line"] == pytest.approx([4, 200])


def test_the_sheet_has_a_row_for_each_quantity():
    rows = of_roles("p", {"a": [seed(1)]})
    titles = [[each.title for each in row] for row in rows]
    assert titles == [["update_rms/head"], ["weight_rms/hidden"], ["clipping_rate"]]
    with house_style():
        figure = sheet("p", [list(map(Cell.of, row)) for row in rows], styles_for(["a"]))
    assert len(figure.axes) == 3 and list(figure.axes[0].lines[0].get_ydata()) == [1, 2, 6]


SCORES = st.floats(-1e30, 1e30, width=64).map(lambda x: float(f"{x:.6f}"))


@given(st.lists(SCORES | SCORES.map(abs), min_size=1), SCORES, st.booleans(), st.sampled_from(SCALES))
def test_a_dot_is_at_its_value_or_a_cross_within_the_bad_edge(scores, start, rises, choice):
    values = np.array([*scores, -math.inf if rises else math.inf])
    trace = Trace("a", "trials", np.zeros(len(values)), values)
    _, scale = fitted(Drawing("", {}, "", Axis(""), score_axis("", rises, values, [start]), [], {}), [trace], choice)
    placed, is_off = scale.placed(values, True), scale.is_off(values)
    assert all(scale.value(scale.low) <= placed) and all(placed <= scale.value(scale.high))
    is_exact = ~is_off & (values != 0)
    assert list(placed[is_exact]) == list(values[is_exact])
    assert is_off[-1] and not is_off[np.argmax(values) if rises else np.argmin(values)]


@given(st.floats(-250, 50), st.floats(-6, 2.3), st.integers(3, 8))
def test_log_ticks_are_few_and_within_their_range(start, log_length, most):
    low, high = 10**start, 10 ** (start + 10**log_length)
    ticks = log_ticks(low, high, most)
    assert 1 <= len(ticks) <= most and low <= min(ticks) and max(ticks) <= high


def test_no_text_of_a_sheet_is_cut_off_or_overprinted(invented, tmp_path, monkeypatch):
    checked = []

    def check(figure, path, **_):
        if path.suffix == ".png":
            figure.draw_without_rendering()
            box, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
            assert box.x0 >= 0 and box.y0 >= 0 and box.x1 <= width and box.y1 <= height, path.name
            for axis in (axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)):
                boxes = [tick.label1.get_window_extent() for tick in axis._update_ticks() if tick.label1.get_visible()]
                assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes)), path.name
                assert not axis.get_label_text() or not axis.label.get_window_extent().count_overlaps(boxes), path.name
            checked.append(path.stem)

    monkeypatch.setattr(Figure, "savefig", check)
    monkeypatch.setattr(gallery, "_MOST_PROCESSES", 1)
    scores = {"W" * 70: [1e-9, 3e-9], "b": [2.00001, 2.00002], "c": [0.0, None]}
    for folder in (invent_store(tmp_path, {"p": scores, "q": {"b": scores["b"]}}), invented):
        with Store(folder) as store:
            gallery.write_gallery(Contents(Selection(Study(store))), tmp_path / "figures")
    assert {"wins", "q-finals", "problem_1-settings", "problem_0-scaling"} <= set(checked)


def test_several_processes_write_the_same_files(tmp_path, monkeypatch):
    results, files = load_results(invent_store(tmp_path, {"p": {"a": [1.0, 2.0]}})), []
    monkeypatch.setattr(gallery.joblib, "cpu_count", lambda: 2)
    for figures in (1, 100):
        monkeypatch.setattr(gallery, "_FIGURES_FOR_A_PROCESS", figures)
        results.report()
        files.append({path.name: path.read_bytes() for path in (tmp_path / "figures").iterdir()})
    assert "p-curves.pdf" in files[0] and files[0] == files[1]
