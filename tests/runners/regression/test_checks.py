import os
import re
import shlex
import subprocess
from xml.etree import ElementTree

import pytest
from harness_tools import COMMAND, cli, write

from psgd_bench.results.storage.baseline import read_baseline
from psgd_bench.runners import regression
from psgd_bench.runners.training.building import make_model
from psgd_bench.suites import load_suite
from psgd_bench.suites.problems.logistic_regression import LogisticRegression

MINE = """
    import psgd
    class Mine(psgd.KronWhiten):
        def __init__(self, params, lr=0.01, gain=GAIN):
            super().__init__(params, lr=gain * lr, seed=0)
"""
SUITE = """
    steps: 40
    seeds: 5
    problems: [logistic_regression]
    optimizers:
      - {name: mine.py:Mine, label: "<mine>", tune: {lr: [0.003, 0.01]}}
      - {name: apollo, lr: 0.1}
    tuning: {seeds: 1, extend: false}
    tolerances: {speed: inf}
"""


@pytest.mark.slow
def test_baseline_check_and_history(tmp_path):
    def check(code):
        outputs = ("--junit", "reports/junit.xml", "--markdown", "reports/check.md")
        return cli("check", "suite.yaml", "--baseline", "base.json", "--workers", 1, *outputs, cwd=tmp_path, code=code)

    write(tmp_path / "suite.yaml", SUITE)
    write(tmp_path / "mine.py", MINE.replace("GAIN", "1.0"))
    cli("baseline", "suite.yaml", "--to", "base.json", "--workers", 1, cwd=tmp_path)
    assert all(seed.relative_time > 1 for seed in read_baseline(tmp_path / "base.json").entries[0].seeds[:3])
    assert "No regression" in check(0).stdout
    write(tmp_path / "mine.py", MINE.replace("GAIN", "0.2"))  # A default is part of the code under test.
    said = check(1).stdout
    assert re.search(r"<mine> on logistic_regression: score worse.*on every seed", said.replace("\n  ", " "))
    command = shlex.split(re.search(r"psgd-bench (trial .*)", said)[1])
    assert "lr=0.01" in command
    replayed = cli(*command, "--out", "nowhere", cwd=tmp_path).stdout
    before = read_baseline(tmp_path / "base.json").entries[0].seeds[int(command[command.index("--seed") + 1])]
    assert float(re.search(r"ok: \w+ (\S+) after", replayed)[1]) > 1.1 * before.score
    cases = ElementTree.parse(tmp_path / "reports/junit.xml").findall(".//testcase")
    assert [(case.get("name"), case.find("failure") is not None) for case in cases] == [
        ("<mine>", True),
        ("apollo", False),
    ]
    assert "Regression in 1 of 2" in (tmp_path / "reports/check.md").read_text("utf-8")
    history = cli("history", "runs/suite", cwd=tmp_path, env={**os.environ, "COLUMNS": "120"}).stdout
    assert history.count("<mine>") == 3 and history.count("baseline") == 2 and history.count("REGRESSED") == 1
    assert (tmp_path / "runs/suite/figures/history-logistic_regression.png").is_file()

    write(tmp_path / "suite.yaml", SUITE.replace("      - {name: apollo, lr: 0.1}\n", ""))
    assert "apollo on logistic_regression: missing" in check(1).stdout
    write(tmp_path / "suite.yaml", SUITE.replace("40", "50"))
    assert "steps: 40 in the baseline, 50 in the suite" in check(2).stderr
    assert "50 in the suite" in ElementTree.parse(tmp_path / "reports/junit.xml").find(".//error").text
    summary = (tmp_path / "reports/check.md").read_text("utf-8")
    assert "50 in the suite" in summary and "Regression" not in summary
    assert "psgd-bench history" in cli("show", "runs/suite", cwd=tmp_path, code=2).stderr


@pytest.mark.slow
def test_history_after_git_bisect_is_in_commit_order(tmp_path):
    def git(*arguments):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *map(str, arguments)], cwd=tmp_path, text=True)

    write(tmp_path / "suite.yaml", SUITE + "    timed: false\n")
    git("init", "-q")
    for index in range(6):
        write(tmp_path / "mine.py", MINE.replace("GAIN", "1.0" if index < 2 else "0.25") + f"    # {index}\n")
        if index == 0:
            cli("baseline", "suite.yaml", "--to", "base.json", cwd=tmp_path)
        git("add", "mine.py")
        git("commit", "-qm", f"Change {index}")
    git("bisect", "start", "HEAD", "HEAD~5")
    git("bisect", "run", COMMAND, "check", "suite.yaml", "--baseline", "base.json")
    rows = re.findall(r"<mine>.*Change (\d).*?(ok|REGRESSED)", cli("history", "runs/suite", cwd=tmp_path).stdout)
    assert rows[:2] == [("1", "ok"), ("2", "REGRESSED")] and rows == sorted(rows)


@pytest.mark.slow
def test_a_fault_on_one_seed_is_confirmed_by_its_twins(tmp_path):
    source = """
        import torch
        class Mine(torch.optim.SGD):
            def __init__(self, params, lr=0.1):
                params = list(params)
                super().__init__(params, lr=lr * (GAIN if params[0].flatten()[0] == FIRST_WEIGHT else 1))
    """
    weight = next(make_model(LogisticRegression(), 3).parameters()).flatten()[0].item()
    text = "steps: 20\nseeds: 4\ntimed: false\nproblems: [logistic_regression]\n"
    text += "optimizers: [{name: 'o.py:Mine', lr: 0.1}]"
    suite, baseline = load_suite(write(tmp_path / "s.yaml", text)), tmp_path / "b.json"
    write(tmp_path / "o.py", source.replace("GAIN", "1").replace("FIRST_WEIGHT", repr(weight)))
    assert not regression.make_baseline(suite, baseline, tmp_path / "out", 1, "cpu", reserve=5)
    (frozen,) = read_baseline(baseline).entries
    assert frozen.twins == pytest.approx([seed.score for seed in frozen.seeds], rel=1e-4) and len(frozen.reserve) == 5
    write(tmp_path / "o.py", source.replace("GAIN", "0.8").replace("FIRST_WEIGHT", repr(weight)))
    (finding,) = regression.check(suite, baseline, tmp_path / "out", 1, "cpu", "disabled")
    assert finding.culprits == [3] and "--seed 3" in finding.command and len(finding.paired) == 9
