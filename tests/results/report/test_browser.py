"""Using the page in headless Chromium."""

import io
import math
import shlex
import subprocess
from urllib.parse import quote
from xml.etree import ElementTree

import pypdf
import pytest
from harness_tools import cli
from page_tools import HOSTILE, PHONE, Chart, every_chart
from PIL import Image
from playwright.sync_api import expect

from benchmarks.report import QUIET_BROWSER
from psgd_bench.results import load_results

OVERLAPS = """plot => ["x", "y"].flatMap(axis => {
    const boxes = [...plot.querySelectorAll(`.${axis}tick text`)].map(text => text.getBoundingClientRect());
    const whole = plot.getBoundingClientRect();
    const meet = (a, b) => a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
    const isCut = a => a.left < whole.left - 1 || a.right > whole.right + 1;
    const isBad = (a, i) => isCut(a) || boxes.slice(0, i).some(b => meet(a, b));
    return boxes.length < 2 || boxes.some(isBad) ? [axis] : [];
})"""


def test_the_controls_act_on_every_figure_and_change_no_statistic(open_page):
    page = open_page()
    answer, curves = page.locator("#answer > :is(p, ul)").all_inner_texts(), Chart(page, "curves:problem_0")
    colours = {who: trace["line"]["color"] for who, trace in curves.by_contestant("line").items()}
    assert len(set(colours.values())) == 3
    curves.after(page.get_by_label("optimizer_1").uncheck)
    marks = {
        "curves:problem_1": "line",
        "finals:problem_0": "trials",
        "tuning:problem_0": "trials",
        "profiles": "steps",
    }
    for name, mark in marks.items():
        found = {who: trace["marker"]["color"] for who, trace in Chart(page, name).by_contestant(mark).items()}
        assert found == {who: colours[who] for who in (0, 2)}, name
    assert set(Chart(page, "wins").node.locator(".ytick").all_text_contents()) == {"optimizer_0", HOSTILE}
    expect(page.locator("table.ranking").first.locator("tbody tr:visible")).to_have_count(2)
    assert page.locator("#answer > :is(p, ul)").all_inner_texts() == answer
    expect(page.locator("#hiding")).to_contain_text("hides 1 of the 3")
    scaling = Chart(page, "scaling:problem_0")
    scaling.after(page.get_by_role("button", name="None").click)
    assert scaling.by_contestant("points")[0]["x"] == pytest.approx([math.log10(250), 3])
    expect(Chart(page, "curves:problem_0").node).to_contain_text("No contestant that is shown has this.")


def test_axes_metrics_seeds_and_zoom(open_page, invented):
    page, summary = (
        open_page(view="#scale=linear"),
        load_results(invented).summary().set_index(["problem", "optimizer"]),
    )
    curves, row = Chart(page, "curves:problem_0"), summary.loc["problem_0", "optimizer_1"]
    line = curves.by_contestant("line")[1]
    assert len(line["y"]) < 100 and max(line["y"]) == 7.75  # Thinned, with its spike.
    assert (line["x"][-1], line["y"][-1]) == (1000, pytest.approx(row.score, rel=1e-4))
    curves.after(lambda: page.locator("[name=across]").select_option("seconds"))
    assert curves.by_contestant("line")[1]["x"][-1] == pytest.approx(row.seconds, rel=1e-4)
    curves.choose("val_accuracy")
    assert curves.by_contestant("line")[1]["y"][-1] == pytest.approx(row.metrics["val_accuracy"], rel=1e-4)
    curves.after(page.get_by_label("Single seeds").check)
    assert len(curves.marks("seed")) == 24 and not curves.marks("band")
    curves.drag((8, 0.3), (10, 0.3))
    curves.after(page.get_by_label("optimizer_0").uncheck)
    assert curves.read("plot._fullLayout.xaxis.range") == pytest.approx([8, 10], abs=0.1)
    assert curves.read("plot._fullLayout.yaxis.range[0]") > 0.3
    curves.after(curves.node.get_by_text("Reset the view").click)
    assert curves.read("plot._fullLayout.xaxis.range[0]") <= 0
    curves.drag((8, 0.3), (10, 0.3))
    expect(page.locator("#card.pinned")).to_have_count(0)
    curves.after(lambda: page.mouse.dblclick(*curves.place(9, curves.read("plot.layout.yaxis.range[0]") + 0.002)))
    assert curves.read("plot._fullLayout.xaxis.range[0]") <= 0


def test_the_target_is_at_its_value_or_off_the_chart(open_page, invented):
    target, page = load_results(invented).summary().target[0], open_page(view="#scale=log")
    curves = Chart(page, "curves:problem_0")
    assert 10 ** curves.marks("target")[0]["y"][0] == pytest.approx(target)
    curves.after(page.get_by_label("optimizer_1").uncheck)
    assert 10 ** curves.marks("target")[0]["y"][0] == pytest.approx(target)
    curves.drag((10, 0.4), (80, 0.4))  # Early on, every curve is far above it.
    assert 10 ** curves.read("plot._fullLayout.yaxis.range[0]") > target
    assert not curves.marks("target") and "target" not in curves.node.locator("figcaption").inner_text()


def test_a_point_gives_its_settings_and_a_command_for_the_reports_folder(open_page, invented):
    page, trials = open_page(view="#scale=linear"), load_results(invented).trials().set_index("trial")
    tuning = Chart(page, "tuning:problem_0")
    tuning.choose("momentum")
    dots = tuning.by_contestant("trials")[2]
    x, y = min(zip(dots["x"], dots["y"]), key=lambda dot: dot[1])
    card, (left, top) = tuning.pin(x, y), tuning.place(x, y)
    expect(card).to_contain_text(f"momentum={x:.3g}")
    expect(card).to_contain_text("Run it in the folder of this report.")
    box = card.bounding_box()
    assert min(abs(box["x"] - left), abs(box["x"] + box["width"] - left)) < 30
    assert min(abs(box["y"] - top), abs(box["y"] + box["height"] - top)) < 30
    *words, trial = shlex.split(card.locator("code").first.inner_text())
    assert words == ["psgd-bench", "trial", "suite.yaml", HOSTILE, "--problem", "problem_0", "--out", ".", "--id"]
    assert trials.loc[trial].score == pytest.approx(y)
    page.keyboard.press("Escape")
    expect(card).to_be_hidden()

    finals = Chart(page, "finals:problem_0")
    failed = finals.by_contestant("trials")[2]
    expect(finals.pin(failed["x"][0], failed["y"][0])).to_contain_text("</script><img src=x>")
    assert HOSTILE in finals.node.locator(".ytick").all_text_contents() and not page.locator("img").count()


def test_each_diverged_trial_has_a_cross_that_opens_it(open_page, invented):
    page, trials = open_page(view="#scale=linear"), load_results(invented).trials()
    lost = trials[trials.status == "diverged"]
    curves = Chart(page, "curves:problem_1")
    crosses = sorted((trace["x"][0], trace["y"][0]) for trace in curves.marks("cross"))
    assert len(crosses) == 2
    for (x, y), trial in zip(crosses, lost[lost.phase == "final"].sort_values("steps").itertuples()):
        text = curves.pin(x, y).inner_text()
        assert f"Diverged at step {trial.steps} of 1,000: the training loss was not finite." in text
        assert f"Its last finite val_loss was {y:.3g}, at step {x}." in text
        assert "lr=" in text and f"--id {trial.trial}" in text
    for scale in ("linear", "log"):
        page.locator("[name=scale]").select_option(scale)
        tuning = Chart(page, "tuning:problem_1")
        dots = tuning.by_contestant("trials")[1]
        assert tuning.node.locator(".scatterlayer .point").count() == 3 * (32 + 1)  # With the rings.
        assert dots["marker"]["symbol"][:3] == ["x-thin", "x-thin", "square"] and dots["x"][0] == max(dots["x"])
        commands = tuning.pin(dots["x"][0], dots["y"][0]).locator("code").all_inner_texts()
        assert {command.split()[-1] for command in commands} == set(lost[lost.phase == "tune"].trial)
    tuning.choose("weight_decay")
    assert tuning.node.locator(".xtick").all_text_contents()[:2] == ["0", "0.001"]


def test_the_address_holds_the_view(open_page):
    def seen(page):
        curves = Chart(page, "curves:problem_1")
        ticks = page.locator("[name=who]").evaluate_all("boxes => boxes.map(box => box.checked)")
        rows = page.locator("table.ranking").first.locator("tbody tr:visible").all_inner_texts()
        return curves.read("plot._fullLayout.xaxis.range"), curves.command(), ticks, rows

    page = open_page()
    page.get_by_label(HOSTILE).uncheck()
    page.locator("[name=across]").select_option("seconds")
    page.locator("[name=scale]").select_option("linear")
    page.get_by_label("Single seeds").check()
    for _ in range(2):
        page.locator("table.ranking").first.get_by_role("button", name="score").click()
    page.locator("nav").get_by_text("problem_0").click()
    curves = Chart(page, "curves:problem_1")
    curves.choose("train_loss")
    curves.drag((2, 2), (6, 2))
    before, link = seen(page), "#" + page.url.partition("#")[2]
    assert "<" not in link and before[2] == [True, True, False] and before[0][1] < 7
    other = open_page(view=link)
    expect(other.locator('[id="figure-curves:problem_1"]')).to_be_in_viewport()
    page.reload()
    page.wait_for_selector("figure[data-drawn]")
    assert seen(other) == seen(page) == before
    expect(other.locator("#outdated")).to_be_hidden()


def test_a_damaged_or_outdated_address_opens_the_default_view(open_page):
    page, zoom = open_page(), "x.curves%3Aproblem_0"
    faults = ["hide=gone", "across=days", "seeds=2", "at=nowhere", "%E0%A4%A", "show.curves%3Aproblem_0=bleu"]
    faults += [
        "show.curves%3Agone=val_loss",
        f"{zoom}=1~20",
        f"{zoom}=5~1~",
        f"{zoom}=a~b~",
        "ascending.scores=nothing",
    ]
    faults += ["__proto__=1", "hidden=1", f"hide={quote('<img src=x onerror=alert(1)>')}"]
    for fault in faults:
        page.evaluate("hash => { location.hash = hash }", "scale=log&hide=optimizer_1")
        expect(page.get_by_label("optimizer_1")).not_to_be_checked()
        expect(page.locator("#outdated")).to_be_hidden()
        page.evaluate("hash => { location.hash = hash }", f"scale=log&hide=optimizer_1&{fault}")
        expect(page.locator("#outdated"), fault).to_be_visible()
        assert page.get_by_label("optimizer_1").is_checked()
        assert page.locator("[name=scale]").input_value() == "automatic"
    expect(open_page(view="#problem-problem_1").locator("#problem-problem_1 h2")).to_be_in_viewport()


def test_a_figure_saves_with_its_legend_and_its_command_runs(open_page, invented):
    page = open_page(view="#hide=optimizer_1&seeds=true&scale=log")
    curves, files = Chart(page, "curves:problem_0"), {}
    for format in ("SVG", "PNG"):
        with page.expect_download() as download:
            curves.node.get_by_role("button", name=f"Save {format}").click()
        files[download.value.suggested_filename] = download.value.path()
    drawing = ElementTree.parse(files["problem_0-curves.svg"])
    legend, (caption,) = (
        ["".join(node.itertext()) for node in drawing.iterfind(f".//*[@class='{kind}']")]
        for kind in ("legendtext", "annotation-text")
    )
    assert sorted(legend) == [HOSTILE, "optimizer_0"] and "thin lines" in caption
    assert not any(node.tag.endswith(("}script", "}b", "}a")) for node in drawing.iter())
    assert Image.open(files["problem_0-curves.png"]).width // 2 == int(float(drawing.getroot().get("width")))
    cli(*shlex.split(curves.command())[1:], cwd=invented)
    assert HOSTILE in pypdf.PdfReader(invented / "problem_0-curves.pdf").pages[0].extract_text()


@pytest.mark.parametrize("options", [{}, PHONE])
def test_the_first_screen_has_the_answer_and_everything_fits(open_page, options):
    page = open_page(view="#scale=log-log", **options)
    for part in (".overall", "#figure-wins .main-svg"):
        expect(page.locator(part).first).to_be_in_viewport(ratio=1)
    assert page.locator(".scroll:has(.ranking)").evaluate_all("all => all.every(x => x.scrollWidth <= x.clientWidth)")
    assert page.locator(".ranking :is(th, td)").evaluate_all("all => all.every(x => x.scrollWidth <= x.clientWidth)")
    for chart in every_chart(page):
        assert chart.node.locator(".js-plotly-plot").evaluate(OVERLAPS) == [], chart.command()
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_on_a_phone_tables_sort_names_stay_and_the_panel_closes(open_page):
    page = open_page(**PHONE)
    table = page.locator("table.ranking").first
    for is_descending in (False, True):
        table.get_by_role("button", name="score").click()
        scores = list(map(float, table.locator("tbody td:nth-child(3)").all_inner_texts()))
        assert scores == sorted(set(scores), reverse=is_descending)
    costs = page.locator(".scroll:has(.costs)").first
    costs.scroll_into_view_if_needed()
    assert costs.evaluate("node => (node.scrollLeft = 1000, node.scrollLeft)") > 100
    expect(costs.locator("tbody th").first).to_be_in_viewport(ratio=1)
    curves, panel = Chart(page, "curves:problem_0"), page.locator("#controls form")
    expect(curves.node.locator(".legend")).to_contain_text(HOSTILE)
    (cross,) = curves.marks("cross")
    page.touchscreen.tap(*curves.place(cross["x"][0], cross["y"][0]))
    page.wait_for_timeout(500)
    expect(page.locator("#card.pinned")).to_contain_text("Failed after step")
    page.get_by_text("Contestants and axes").tap()
    curves.after(page.get_by_label("optimizer_0").uncheck)
    page.touchscreen.tap(200, 20)
    expect(panel).to_be_hidden()
    page.get_by_text("Contestants and axes").tap()
    page.locator("nav").get_by_text("problem_1").tap()
    expect(panel).to_be_hidden()
    assert "hide=optimizer_0" in page.url


def test_printing_without_scrolling_has_every_figure(open_page, path, tmp_path):
    def text(file):
        return " ".join(sheet.extract_text() for sheet in pypdf.PdfReader(file).pages)

    options = ["--headless", "--no-sandbox", *QUIET_BROWSER, f"--user-data-dir={tmp_path}"]
    subprocess.run(["chromium", *options, f"--print-to-pdf={tmp_path}/a.pdf", path.as_uri()], capture_output=True)
    for printed in (text(io.BytesIO(open_page(**PHONE).pdf())), text(tmp_path / "a.pdf")):
        printed, words = "".join(printed.split()), ["tuningseeds", "ateachlength", "τ,bysteps", "dotted:target"]
        assert [printed.count(each) for each in words] == [3, 1, 1, 2]  # One is in the last paragraph.


def test_the_answer_warnings_and_tables_read_without_scripts(open_page):
    page = open_page(java_script_enabled=False)
    text = page.locator("body").inner_text()
    assert "ranks first" in page.locator("#answer").inner_text() and text.count(f"{HOSTILE}: 1 of 8 seeds failed") == 1
    assert page.locator("table.ranking tbody tr:visible").count() == 6 and not page.locator("figure:visible").count()
    assert page.locator("table.tally tbody tr").count() == 3 and "to target: " in text
