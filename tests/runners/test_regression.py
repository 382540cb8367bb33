from xml.etree import ElementTree

from harness_tools import cli, write

from psgd_bench.results.storage.baseline import read_baseline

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
    assert "<mine> on logistic_regression: score worse" in check(1).stdout
    cases = ElementTree.parse(tmp_path / "reports/junit.xml").findall(".//testcase")
    assert [(case.get("name"), case.find("failure") is not None) for case in cases] == [
        ("<mine>", True),
        ("apollo", False),
    ]
    assert "Regression in 1 of 2" in (tmp_path / "reports/check.md").read_text("utf-8")
    history = cli("history", "runs/suite", cwd=tmp_path).stdout
    assert history.count("<mine>") == 2 and history.count("REGRESSED") == 1
    assert (tmp_path / "runs/suite/figures/history-logistic_regression.png").is_file()

    write(tmp_path / "suite.yaml", SUITE.replace("      - {name: apollo, lr: 0.1}\n", ""))
    assert "apollo on logistic_regression: missing" in check(1).stdout
    write(tmp_path / "suite.yaml", SUITE.replace("40", "50"))
    assert "steps: 40 in the baseline, 50 in the suite" in check(2).stderr
