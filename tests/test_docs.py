"""The examples in the docs run. A block that starts with `# name.py` or `# name.yaml` is a file."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from harness_tools import cli, table

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def unpack(page, folder):
    """Write the page's files, and return its other Python as one script."""
    script = ""
    for language, code in re.findall(r"^```(python|yaml)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        if name := re.match(r"# (\w+\.(?:py|yaml))\n", code):
            (folder / name[1]).write_text(code, "utf-8")
        elif language == "python":
            script += code
    return script


@pytest.mark.parametrize(
    "name",
    [
        "README.md",
        "docs/kron.md",
        "docs/optimizers.md",
        "docs/recipes.md",
        "docs/reports.md",
        "docs/running.md",
        "docs/suites.md",
        "docs/tuning.md",
    ],
)
def test_examples_run(name, tmp_path):
    script, suites = unpack(ROOT / name, tmp_path), list(tmp_path.glob("*.yaml"))
    assert script or suites
    subprocess.run(
        [sys.executable, "-c", "import torch; torch.manual_seed(0)\n" * bool(script) + script], cwd=tmp_path, check=True
    )
    for suite in suites:
        assert "in all" in cli("run", suite, "--dry-run", cwd=tmp_path).stdout


@pytest.mark.slow
def test_the_readmes_commands_run_and_its_gate_catches_a_fault(tmp_path):
    unpack(ROOT / "README.md", tmp_path)
    shell = "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "README.md").read_text("utf-8")))
    commands = re.findall(r"(?m)^psgd-bench ((?!run quickstart)[^#\n]+)", shell)
    printed = [cli(*command.split(), cwd=tmp_path).stdout for command in commands]
    assert len(printed) == 4 and "psgd.Kron(" in printed[1]
    source = tmp_path / "signsgd.py"
    source.write_text(source.read_text().replace("p -= ", "p -= 0.1 * "))
    assert "SignSGD" in cli(*commands[-1].split(), cwd=tmp_path, code=1).stdout


@pytest.mark.slow
def test_five_optimizers_on_a_users_model_in_forty_lines(tmp_path):
    unpack(ROOT / "docs/problems.md", tmp_path)
    assert sum(len((tmp_path / f"digits.{kind}").read_text().splitlines()) for kind in ("py", "yaml")) <= 40
    cli("run", "digits.yaml", "--no-report", cwd=tmp_path)
    rows = table(tmp_path / "runs/digits", "summary")
    assert len(rows) == 5 and all(row["score"] < 0.5 for row in rows)
    assert not any("`" in warning or "not applied" in warning for row in rows for warning in row["warnings"])


@pytest.mark.slow
def test_an_eighth_geometry_is_swept_from_a_suite(tmp_path):
    unpack(ROOT / "docs/extending.md", tmp_path)
    cli("run", "mine.yaml", "--no-report", cwd=tmp_path)
    scores = {row["optimizer"]: row["score"] for row in table(tmp_path / "runs/mine", "summary")}
    assert len(scores) == len(set(scores.values())) == 9
    assert scores["kron_whiten[dQ=HALVES]"] < 0.1 and scores["Sign"] < 0.1
    (tmp_path / "halves.py").write_text((tmp_path / "halves.py").read_text().replace("0.5", "0.4"))
    preview = cli("run", "mine.yaml", "--dry-run", cwd=tmp_path).stdout
    assert "HALVES] on Line: 3 to run (3: imported source changed)" in preview
    assert "QEQ] on Line: 0 to run" in preview


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        path = page.parent / target
        assert path.exists()
        assert not anchor or re.search(
            rf"(?im)^#+ {anchor.replace('-', '[ -]')}$", re.sub("[',]", "", path.read_text("utf-8"))
        )


def test_the_study_quotes_its_exported_tables():
    exported = {line for file in ROOT.glob("study/tables/*.md") for line in file.read_text("utf-8").splitlines()}
    quoted = re.findall(r"(?m)^\| \d+ \|.*$", (ROOT / "docs/study.md").read_text("utf-8"))
    assert quoted and set(quoted) <= exported
