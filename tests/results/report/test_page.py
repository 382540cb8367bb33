import io

import numpy as np
import pytest
from harness_tools import cli, invent_store

from psgd_bench.results import load_results
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.report import page as page_module
from psgd_bench.results.report.matrices import _shades
from psgd_bench.results.report.styles import styles_for
from psgd_bench.results.storage.store import Store
from psgd_bench.results.text.export import export


def test_a_note_goes_wherever_its_problem_is_scored(tmp_path, monkeypatch):
    from matplotlib.figure import Figure
    from matplotlib.text import Text

    noted = {}

    def spying(figure, path, **_):
        noted[path.stem] = any("JPEG" in text.get_text() for text in figure.findobj(Text))
        path.write_bytes(b"")

    monkeypatch.setattr(Figure, "savefig", spying)
    scores = {"p": {"a": [1.0, 2.0], "b": [3.0, None]}}
    results = load_results(invent_store(tmp_path, scores, tuning={"a": 1}, notes={"p": "JPEG"}))
    assert "JPEG" in results.report().read_text("utf-8").partition("</section>")[0]
    assert noted["scores"] and noted["p-finals"] and noted["p-curves"]
    assert set(results.summary().note) == {"JPEG"}
    assert "JPEG" in cli("compare", ".", "a", "b", cwd=tmp_path).stdout


def test_one_problem_has_its_answer_and_its_warnings_once(tmp_path, monkeypatch):
    monkeypatch.setattr(page_module, "write_gallery", lambda *_: None)
    scores = {"p": {"a": [1.0, 1.1, 1.2], "b": [3.0, 3.1, None]}}
    page = load_results(invent_store(tmp_path, scores)).report().read_text("utf-8").partition("</main>")[0]
    assert page.count("a ranks first") == page.count("b: 1 of 3 seeds diverged") == page.count("figure-finals") == 1
    assert page.index("a ranks first") < page.index("figure-finals") < page.index("<table")


def test_only_the_best_of_a_column_has_the_best_shade():
    assert list(_shades(np.array([0.0, 4.0, 8.0]))) == pytest.approx([0, 0.5, 1])


HOSTILE = ["../../up", "<script>alert(1)</script>", "$\\x$", "_hidden", "=1+1", "a|b", "優化器"]


def test_labels_stay_text_everywhere(tmp_path, monkeypatch):
    from matplotlib.figure import Figure
    from matplotlib.legend import Legend

    legends, savefig = set(), Figure.savefig

    def spying(figure, *arguments, **options):
        legends.update(entry.get_text() for legend in figure.findobj(Legend) for entry in legend.get_texts())
        savefig(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", spying)
    scores = {label: [10.0 ** (5 - 4 * i), 0.0] for i, label in enumerate(HOSTILE)}
    folder = invent_store(tmp_path / "a/out", {HOSTILE[0]: scores, HOSTILE[1]: {"lost": [None]}})
    page = load_results(folder).report().read_text("utf-8")
    assert "<script>alert" not in page and "&lt;script&gt;" in page and "優化器" in page
    assert {"_hidden", "\\$\\x\\$"} <= legends
    assert {path.parent for path in tmp_path.rglob("*.p[nd][gf]")} == {folder / "figures"}
    texts = {}
    with Store(folder) as store:
        for format in ("csv", "markdown", "latex"):
            export(Study(store), "summary", format, out := io.StringIO())
            texts[format] = out.getvalue()
    assert ",'=1+1," in texts["csv"]
    assert "a\\|b" in texts["markdown"] and "<script" not in texts["markdown"] and "\\_hidden" in texts["markdown"]
    assert "\\$\\textbackslash{}x\\$" in texts["latex"]


def test_twenty_five_contestants_get_distinct_styles_and_small_panels():
    labels = [f"{family}[dQ={i}]" for family in "abc" for i in range(7)] + list("wxyz")
    styles = styles_for(labels)
    assert len({(s["color"], str(s["linestyle"])) for s in styles.line.values()}) == 25
    assert [len(panel) for panel in styles.panels] == [7, 7, 7, 4]
