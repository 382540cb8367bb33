import re

import matplotlib
import numpy as np
import pypdf
import pytest
from harness_tools import cli, invent_store
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.text import Text
from PIL import Image

from psgd_bench.results import load_results
from psgd_bench.results.analysis.curves import thinned
from psgd_bench.results.report import page
from psgd_bench.results.report.plot import KINDS, parsed_size, write_figure
from psgd_bench.results.storage.errors import StoreError

WITH_TESTS_OF_THEIR_OWN = ("power_law", "ladder", "ablation", "diagnostics")


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind not in WITH_TESTS_OF_THEIR_OWN])
def test_each_kind_fits_a_column(invented, kind):
    figure = load_results(invented).plot(
        kind, problem=None if kind in ("profiles", "wins") else "problem_0", size=(3.25, 2.4)
    )
    box = figure.get_tightbbox()
    assert tuple(figure.get_size_inches()) == (3.25, 2.4)
    assert box.x0 >= 0 and box.y0 >= 0 and box.x1 <= 3.25 and box.y1 <= 2.4
    assert min(text.get_fontsize() for text in figure.findobj(Text) if text.get_text()) >= 6.5
    assert not any(legend.get_window_extent().overlaps(figure.axes[0].get_tightbbox()) for legend in figure.legends)


def test_files_have_the_size_asked_for_whatever_the_users_settings(invented, tmp_path):
    done = cli("plot", invented, "finals", "--problem=problem_0", "--size=3.25x2", "--to=new/a.pdf", cwd=tmp_path)
    assert "1 of 8 seeds failed" in done.stderr
    with matplotlib.rc_context({"savefig.bbox": "tight", "savefig.dpi": 50}):
        figure = load_results(invented).plot("finals", problem="problem_0", size=(3.25, 2))
        for suffix in ("png", "svg"):
            write_figure(figure, tmp_path / f"a.{suffix}")
    (sheet,) = pypdf.PdfReader(tmp_path / "new/a.pdf").pages
    fonts = [font["/DescendantFonts"][0] for font in (x.get_object() for x in sheet["/Resources"]["/Font"].values())]
    assert (sheet.mediabox.width, sheet.mediabox.height) == (234, 144)
    assert fonts and all("/FontFile2" in font.get_object()["/FontDescriptor"] for font in fonts)
    assert Image.open(tmp_path / "a.png").size == (975, 600)
    assert 'width="234pt" height="144pt"' in (tmp_path / "a.svg").read_text("utf-8")


def test_showing_fewer_changes_no_statistic_and_no_style(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "write_gallery", lambda *_: None)
    scores = {
        label: [base * (1 + 0.1 * seed**i) for seed in range(5)]
        for i, (label, base) in enumerate(zip("abc", (1, 2, 4)))
    }
    results = load_results(invent_store(tmp_path, {"p": scores, "q": scores}))

    def facts(only):
        text = results.report(only).read_text("utf-8").partition("</main>")[0]
        rows = re.findall(r"<tr data-who=\S+>(<td.*?)</tr>", text)
        return {re.sub(r"<svg.*?</svg>", "", row) for row in rows} | set(re.findall(r'class="\w+" title="(.*?)"', text))

    narrow = facts(["b", "c"])
    assert len(narrow) > 3 and narrow < facts(None)
    for kind, problem in (("profiles", None), ("curves", "p")):
        whole, part = (
            {(line.get_color(), *line.get_xdata(), *np.round(line.get_ydata(), 1)) for line in figure.axes[0].lines}
            for figure in (results.plot(kind, problem=problem, only=only) for only in (None, "b"))
        )
        assert part and part < whole


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("curve", {}, "Did you mean 'curves'"),
        ("curves", {"problem": "problem0"}, "Did you mean 'problem_0'"),
        ("curves", {"problem": None}, "choose one with --problem"),
        ("curves", {"only": "optimiser_1"}, "Did you mean 'optimizer_1'"),
        ("curves", {"metric": "val_acc"}, "Did you mean 'val_accuracy'"),
        ("curves", {"x": "second"}, "Did you mean 'seconds'"),
        ("curves", {"size": (0, 2)}, "1 to 30 inches"),
        ("curves", {"size": (1.5, 1)}, "try --size"),
        ("curves", {"scale": "logs"}, "Did you mean 'log'"),
        ("finals", {"seeds": True}, "takes no --seeds"),
        ("sensitivity", {"x": "momentm"}, "Did you mean 'momentum'"),
        ("tuning", {"x": "seconds"}, "takes no --x"),
        ("scaling", {"problem": "problem_1"}, "needs a suite with `reference` and `speedup`"),
    ],
)
def test_what_cannot_be_drawn_is_refused(invented, kind, options, message):
    with pytest.raises(StoreError, match=message):
        load_results(invented).plot(kind, **({"problem": "problem_0"} | options))


def test_the_commands_refuse_with_exit_code_2(invented, tmp_path):
    assert "has no results.sqlite" in cli("plot", ".", "curves", "--to=a.pdf", cwd=tmp_path, code=2).stderr
    assert "Did you mean" in cli("report", invented, "--only=optimiser_1", cwd=tmp_path, code=2).stderr
    assert parsed_size("3.25 × 2in") == parsed_size("3.25X2") == (3.25, 2)
    with pytest.raises(StoreError, match=r"such as 3\.25x2\.4"):
        parsed_size("3,25x2")


@given(st.integers(1, 3000), st.integers(0, 2**32 - 1))
def test_thinning_keeps_the_ends_and_the_spikes(length, seed):
    series = list(np.random.default_rng(seed).standard_cauchy((2, length)))
    kept = thinned(series, 48)
    assert len(kept) <= 50 and {0, length - 1, *(f(x) for x in series for f in (np.argmin, np.argmax))} <= set(kept)


def test_the_mark_of_a_speed_up_lies_on_the_curve_that_is_drawn(invented):
    results = load_results(invented)
    *rest, curve, _ = results.plot("scaling", problem="problem_0", only="optimizer_1").axes[0].lines
    row = results.summary().set_index(["problem", "optimizer"]).loc["problem_0", "optimizer_1"]
    ((x, y),) = rest[-1].get_xydata()
    assert rest[-1].get_marker() == "|" and x == pytest.approx(1000 * row.speedup)
    assert np.log(y) == pytest.approx(np.interp(np.log(x), *np.log(curve.get_xydata().T)), abs=1e-6)


def test_a_long_label_is_wrapped_to_fit(invented):
    figure = load_results(invented).plot("curves", problem="problem_0", metric="val_accuracy", size=(3.25, 2))
    assert "\n" in figure.axes[0].get_ylabel() and figure.get_tightbbox().y1 <= 2
