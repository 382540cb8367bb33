"""The examples in the docs run. A block that starts with `# name.py` or `# name.yaml` is a file."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness_tools import cli, table, write
from PIL import Image
from ruamel.yaml import YAML

from psgd_bench.suites import load_suite
from study import tables

ROOT = Path(__file__).parents[1]
PAGES = [page for folder in (".", "docs", "study/**", "benchmarks/**") for page in sorted(ROOT.glob(f"{folder}/*.md"))]
# Laid over a page's suite, so that it ends in seconds.
BRIEF = {"seeds": 3, "tuning": {"budget": 4}}


def unpack(page, folder):
    """Write the page's files, and return its other Python as one script."""
    script = ""
    for language, code in re.findall(r"^```(python|yaml)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S):
        if name := re.match(r"# (\w+\.(?:py|yaml))\n", code):
            (folder / name[1]).write_text(code, "utf-8")
        elif language == "python":
            script += code
    return script


def commands_of(page):
    shell = "".join(re.findall(r"(?s)```sh\n(.*?)```", page.read_text("utf-8")))
    return [shlex.split(line, comments=True) for line in re.findall(r"(?m)^psgd-bench (.+)", shell)]


def follow(name, folder, **changes):
    """Do as the page says, with those changes to its suites. Returns what each command printed."""
    script = unpack(ROOT / name, folder)
    for path in folder.glob("*.yaml"):
        path.write_text(json.dumps(YAML(typ="safe").load(path) | changes))
    printed = [cli(*command, cwd=folder).stdout for command in commands_of(ROOT / name)]
    if script:
        subprocess.run([sys.executable, "-c", f"import torch; torch.manual_seed(0)\n{script}"], cwd=folder, check=True)
    return printed


@pytest.mark.slow
def test_optimizers_are_tried_in_a_script(tmp_path):
    optimizers = ["own", {"name": "kron", "lr": 0.003}]  # Each trial starts Python.
    answer, code = follow("docs/scripts.md", tmp_path, seeds=2, optimizers=optimizers)
    assert "ranks first" in answer and "psgd.Kron" in code


@pytest.mark.slow
def test_five_optimizers_on_a_users_model_in_forty_lines(tmp_path):
    unpack(ROOT / "docs/problems.md", tmp_path)
    assert sum(len((tmp_path / f"digits.{kind}").read_text().splitlines()) for kind in ("py", "yaml")) <= 40
    assert "psgd.Kron" in follow("docs/problems.md", tmp_path, seeds=5)[1]
    rows = table(tmp_path / "runs/digits", "summary")
    assert len(rows) == 5 and all(row["score"] < 0.5 for row in rows) and (tmp_path / "model.pt").stat().st_size
    assert not any("`" in warning or "not applied" in warning for row in rows for warning in row["warnings"])


@pytest.mark.slow
def test_a_paper_gets_its_table_and_figures(tmp_path):
    printed = follow("docs/paper.md", tmp_path, **BRIEF, train_for={"tokens": 3e3})
    assert "Mine[momentum=0]" in printed[0] and r"\toprule" in printed[1]
    assert all((tmp_path / f"{name}.pdf").stat().st_size for name in ("ladder", "ablation", "layers", "curves"))


@pytest.mark.slow
def test_kron_trains_as_shown(tmp_path):
    follow("docs/kron.md", tmp_path)
    assert (tmp_path / "optimizer.pt").stat().st_size


@pytest.mark.slow
def test_the_gate_passes_and_then_catches_a_fault(tmp_path):
    follow("docs/regressions.md", tmp_path, tolerances={"speed": 100})
    assert all((tmp_path / name).stat().st_size for name in ("baseline.json", "check.xml", "check.md"))
    source = tmp_path / "signsgd.py"
    source.write_text(source.read_text().replace("p -= ", "p -= 0.1 * "))
    found = cli(*commands_of(ROOT / "docs/regressions.md")[1], cwd=tmp_path, code=1).stdout
    assert "SignSGD" in found and "psgd-bench trial" in found


@pytest.mark.slow
def test_the_commands_for_a_finished_run(tmp_path):
    optimizers = [{"name": name, "lr": 0.01} for name in ("kron", "muon")]
    write(tmp_path / "suite.yaml", json.dumps({"steps": 5, "problems": ["rosenbrock"], "optimizers": optimizers}))
    assert "finished" in follow("docs/running.md", tmp_path, seeds=3)[-1]
    shutil.copytree(tmp_path / "runs/suite", tmp_path / "runs/quickstart")
    assert all(follow("docs/answer.md", tmp_path))


@pytest.mark.parametrize("page", ["README", "docs/data", "docs/paper", "docs/reference", "docs/running"])
def test_a_fragment_of_a_suite_is_valid(page, tmp_path):
    fragments = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / f"{page}.md").read_text("utf-8"))
    assert fragments
    for fragment in map(YAML(typ="safe").load, fragments):
        suite = {"problems": ["quadratic"], "optimizers": ["adamw"]} | fragment
        assert load_suite(write(tmp_path / "suite.yaml", json.dumps(suite))).places.keys() == suite.keys()


@pytest.mark.slow
def test_models_of_other_libraries_train_as_shown(tmp_path):
    unpack(ROOT / "docs/problems.md", tmp_path)
    for number, split in enumerate(["train", "validation", "test"]):
        write(tmp_path / f"{split}.txt", " ".join(map(str, range(100 * number, 100 * number + 90))))
        for index in range(4):
            (folder := tmp_path / "images" / split / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (16, 16), (60 * index, 90 * number, 0)).save(folder / f"{index}.png")
    problems = "problems: [libraries.py:Words, libraries.py:Pictures, line.py:Line]"
    write(tmp_path / "s.yaml", problems + "\nsteps: 2\nseeds: 1\noptimizers: [{name: adamw, lr: 1e-3}]")
    cli("run", "s.yaml", "--no-report", cwd=tmp_path)
    rows = table(tmp_path / "runs/s", "summary")
    assert [row["maximize"] for row in rows] == [False, True, False] and all(row["score"] is not None for row in rows)


@pytest.mark.slow
def test_an_eighth_geometry_is_swept_from_a_suite(tmp_path):
    unpack(ROOT / "docs/problems.md", tmp_path)
    unpack(ROOT / "docs/regressions.md", tmp_path)
    line = tmp_path / "line.py"  # With one output, several geometries would coincide.
    line.write_text(line.read_text().replace("features, 1)", "features, 4)"))
    follow("docs/psgd.md", tmp_path, problems=["line.py:Line"])
    suite = json.loads((tmp_path / "halves.yaml").read_text())
    suite["optimizers"].append({"name": "signsgd.py:SignSGD", "lr": 0.03})
    write(tmp_path / "halves.yaml", json.dumps(suite))
    cli("run", "halves.yaml", "--no-report", cwd=tmp_path)
    scores = {row["optimizer"]: row["score"] for row in table(tmp_path / "runs/halves", "summary")}
    assert len(scores) == len(set(scores.values())) == 9
    assert scores["kron_whiten[dQ=HALVES]"] < 0.1 and scores["SignSGD"] < 0.1
    (tmp_path / "halves.py").write_text((tmp_path / "halves.py").read_text().replace("0.5", "0.4"))
    preview = cli("run", "halves.yaml", "--dry-run", cwd=tmp_path).stdout
    assert "HALVES] on Line: 3 to run (3: imported source changed)" in preview
    assert "QEQ] on Line: 0 to run" in preview


def anchors_of(page):
    """As GitHub makes them of the headings."""
    headings = re.findall(r"(?m)^#+ (.+)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8")))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists() and (not anchor or anchor in anchors_of(path)), (target, anchor)


def test_the_study_quotes_the_tables_of_its_results():
    printed = list(tables.tables())
    assert printed and all(each in (ROOT / "study/README.md").read_text("utf-8") for each in printed)
