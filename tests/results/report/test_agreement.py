"""Each figure of the page against the one that its `plot` command draws."""

import numpy as np
import pytest
from harness_tools import write
from page_tools import HOSTILE, every_chart
from scipy.spatial import KDTree

from psgd_bench.results import load_results
from psgd_bench.results.report import page as page_module
from psgd_bench.results.report.plot import KINDS
from psgd_bench.runners import run_suite


def assert_agree(chart, figure):
    """The ranges, the caption, and every point of the page, whose lines may be thinned."""
    (axes,), command = figure.axes, chart.command()
    ranges = np.array(chart.read("[plot.layout.xaxis.range, plot.layout.yaxis.range]"))
    to_positions = axes.transScale.transform
    limits = to_positions(np.transpose([axes.get_xlim(), axes.get_ylim()])).T
    assert (ranges - limits) / np.diff(ranges) == pytest.approx(0, abs=1e-3), command
    caption = figure.texts[0].get_text().replace("\\$", "$")
    assert "".join(caption.split()) == "".join(chart.node.locator("figcaption").text_content().split()), command
    own = [line.get_xydata() for line in axes.lines if line.get_transform() == axes.transData]
    on_paper = to_positions(np.concatenate([*own, *(patch.get_xy() for patch in axes.patches)])) / np.diff(ranges).T
    traces = chart.read("plot.data.filter(trace => trace.uid.startsWith('w'))")
    on_page = np.concatenate([np.array([trace["x"], trace["y"]], float).T for trace in traces]) / np.diff(ranges).T
    on_page, on_paper = (points[np.isfinite(points).all(1)] for points in (on_page, on_paper))
    assert len(on_page) and KDTree(on_paper).query(on_page)[0].max() < 2e-3, command


def kinds_compared(page, results, choices):
    kinds = set()
    for chart in every_chart(page):
        names = chart.node.locator("option").all_text_contents()
        for name in dict.fromkeys(names[index] for index in choices):
            if name != names[0]:
                chart.choose(name)
            assert_agree(chart, chart.on_paper(results))
            kinds.add(chart.command().split()[3])
    return kinds


@pytest.mark.parametrize("view", ["", "#hide=optimizer_0&scale=log-log&across=seconds&seeds=true"])
def test_scores_and_tuning(open_page, invented, view):
    kinds = kinds_compared(open_page(view=view), load_results(invented), (0,) if view else (0, -1))
    assert kinds >= KINDS.keys() - {"power_law", "ladder", "ablation", "diagnostics", "tuning"}


@pytest.mark.slow
def test_a_ladder_an_ablation_and_diagnostics(open_page, tmp_path, monkeypatch):
    suite = f"""
        steps: 6
        seeds: 2
        reference: adamw
        diagnostics: true
        tuning: {{budget: 3}}
        problems:
          - {{name: llama, dataset: python_docs, layers: 1, context: 8, eval_windows: 4, eval_every: 3,
             sweep: {{width: [4, 8]}}, transfer: {{width: 4}}}}
        optimizers: [adamw, {{name: sgd, label: "{HOSTILE}", ablate: {{momentum: 0}}}}]
    """
    monkeypatch.setattr(page_module, "write_gallery", lambda *_: None)
    results = run_suite(write(tmp_path / "s.yaml", suite), tmp_path / "out", workers=1, report=False)
    page = open_page(results.report())
    assert kinds_compared(page, results, (0, -1)) >= {"ladder", "ablation", "diagnostics", "tuning"}
    ablation = page.locator("#figure-ablation")
    assert ablation.locator(".ytick").first.text_content() == "momentum=0, width=4"
    assert ablation.locator("figcaption").text_content().startswith(f"Ablations of {HOSTILE},")
