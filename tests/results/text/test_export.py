import io
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from harness_tools import invent_store
from pypdf import PdfReader

from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.storage.records import Outcome
from psgd_bench.results.storage.store import Store
from psgd_bench.results.text.export import export
from psgd_bench.results.text.latex_text import latex

needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
LABELS = [
    r"\input{x}&%$#_~^",
    "[1cm] <a|b>",
    "*star \"q\" 'r' `s` !` a--b",
    "κ β₂ Ωµ x² ×–‖ ≤",
    "naïve Łoś ą ð 優化器 🙂 ß",
    "two\n\nlines\x00\x7f",
    "W" * 90,
]


def around(centre, seeds=6):
    return [centre * (1 + 0.001 * seed) for seed in range(seeds)]


def exported(folder, format, pivot=True, table="summary", change=lambda manifest: None):
    with Store(folder) as store:
        change(manifest := store.manifest())
        store.set_manifest(manifest)
        export(Study(store), table, format, out := io.StringIO(), pivot)
    return out.getvalue()


def rows(text):
    cells = (line.strip("| ").split(" | ") for line in text.splitlines() if line.startswith("|"))
    return {label: rest for label, *rest in cells if label not in ("optimizer", "---")}


def compiled(folder, code):
    """The text of its pages. Nothing may stick out of them."""
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}{\sloppy\listoftables}"
    (folder / "paper.tex").write_text(f"{preamble}\n{code}\\end{{document}}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, stdin=subprocess.DEVNULL, timeout=120)
    log = (folder / "paper.log").read_text("latin-1")
    assert done.returncode == 0, log[-2000:]
    assert not re.findall(r"Overfull.*|Float too large.*|Missing character.*", log)
    return "\n".join(page.extract_text() for page in PdfReader(folder / "paper.pdf").pages)


def test_bold_is_for_the_best_and_for_those_not_shown_to_be_worse(tmp_path):
    loss = {"a": around(1), "close": around(1.002), "noisy": [0.5, 3, 0.6, 4, 1.2, 1.4], "far": around(2)}
    gain = {"a": around(1), "far": around(2), "noisy": [*around(2, 5), None], "lost": [None] * 6}
    folder = invent_store(tmp_path, {"loss": loss, "gain": gain})
    text = exported(folder, "markdown", change=lambda manifest: manifest.maximize.update(loss=False, gain=True))
    assert rows(text) == {
        "a": ["**1.002**", "1.002"],
        "close": ["**1.005**", "–"],
        "noisy": ["**1.300**", "**2.003†**"],
        "far": ["2.005", "**2.005**"],
        "lost": ["–", "diverged"],
    }
    assert "Lower is better (loss); higher is better (gain)." in text and "not shown to be worse" in text
    assert "Warning: lost: 6 of 6 seeds diverged (gain)" in text
    code = exported(folder, "latex")
    assert code.count(r"\toprule") == 1 and r"far & 2.005 & \textbf{2.005} \\" in code
    assert re.search(r"\\caption\{.*Bold marks.*6 of 6 seeds diverged", code)


def test_one_seed_beats_nobody_and_a_divergence_is_never_bold(tmp_path):
    text = exported(invent_store(tmp_path, {"p": {"a": [1.0], "b": [2.0]}, "q": {"a": [None]}}), "markdown")
    assert rows(text) == {"a": ["**1.000**", "diverged"], "b": ["**2.000**", "–"]} and "One seed can't" in text


def test_each_league_has_its_own_best(tmp_path, monkeypatch):
    def whiten(manifest):
        for entry in manifest.entries[2:]:
            entry.criterion = "whitening"

    monkeypatch.setattr("harness_tools.Outcome", _preconditioner_error)
    folder = invent_store(tmp_path, {"p": {label: around(1 + i) for i, label in enumerate("abcd")}})
    text = exported(folder, "markdown", change=whiten)
    assert [label for label, (cell,) in rows(text).items() if "**" in cell] == ["a", "c"]
    assert "its own best: c and d." in text


def _preconditioner_error(*fields):
    return replace(Outcome(*fields), metric="precond_error")


@pytest.mark.parametrize(("table", "format"), [("summary", "csv"), ("summary", "json"), ("trials", "latex")])
def test_a_pivot_of_anything_else_is_refused(tmp_path, table, format):
    with pytest.raises(StoreError, match="--table summary and --format latex or markdown"):
        exported(invent_store(tmp_path, {"p": {"a": [1.0]}}), format, table=table)


def test_what_the_fonts_lack_stays_distinct():
    assert latex("é κ² a--b 優") == r"\'{e} $\kappa$\textsuperscript{2} a-{}-b {[}U+512A{]}"


@needs_latex
def test_any_label_compiles_and_stays_text(tmp_path):
    scores = {problem: {label: around(1 + i, 2) for i, label in enumerate(LABELS)} for problem in LABELS}
    folder = invent_store(tmp_path, scores, notes=dict.fromkeys(LABELS[:2], " ".join(LABELS)))
    pivot = compiled(tmp_path, exported(folder, "latex"))
    compiled(tmp_path, exported(folder, "latex", pivot=False))
    for printed in (r"\input{x}&%$#", "[1cm]<a|b>", '*star"q"', "a--b", "[U+512A]", "κβ"):
        assert printed in re.sub(r"\s", "", pivot)


@needs_latex
def test_many_contestants_problems_and_warnings_go_on_over_pages(tmp_path):
    crowd = {f"kron_whiten[dQ=QUAD4P, lr={i}]": [*around(1 + i, 4), None if i else 1] for i in range(70)}
    others = {f"tensor_decomposition[rank={i}]": {"sgd": around(1e-9 / (1 + i), 2)} for i in range(12)}
    folder = invent_store(tmp_path, {"crowded": crowd} | others)
    assert next(iter(rows(exported(folder, "markdown")).values()))[0] == "**1.001**"
    pages = compiled(tmp_path, exported(folder, "latex") + exported(folder, "latex", pivot=False))
    assert all(label.replace("_", "").replace(" ", "") in re.sub(r"[\s_]", "", pages) for label in crowd)
