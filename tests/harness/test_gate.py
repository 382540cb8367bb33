import json
import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from harness_tools import cli, write

from psgd_bench.results.baseline import Frozen, Seed, check_replaceable, read_baseline
from psgd_bench.results.gate import Finding, judge
from psgd_bench.results.store import StoreError
from psgd_bench.suites.schema import Tolerances

FIXTURES = Path(__file__).parents[1] / "fixtures/v1"
SCORES = [1.0, 1.2, 0.9, 1.1, 1.05]


def seeds(scores, **changes):
    usual = {"initial_score": 5.0, "evaluations": 100, "state_bytes": 800, "relative_time": 3.0}
    return [
        Seed(**{"seed": i, "status": "ok" if x else "diverged", "score": x, **usual, **changes})
        for i, x in enumerate(scores)
    ]


def judged(cases, **tolerances):
    findings = [
        Finding(Frozen(problem="p", optimizer="o", suite={"dtype": "float32"}, options={}, seeds=old), new)
        for old, new in cases
    ]
    judge(findings, Tolerances(**tolerances).model_dump())
    return findings


@pytest.mark.parametrize(
    ("now", "cause"),
    [
        (seeds([1.1 * x for x in SCORES]), "score worse: +10.0%"),
        (seeds([None, *SCORES[1:]]), "new divergence"),
        (seeds(SCORES, status="failed"), "5 of 5 seeds failed"),
        ([], "missing"),
        (seeds(SCORES, evaluations=200), "evaluations worse"),
        (seeds(SCORES, state_bytes=1600), "memory worse"),
        (seeds(SCORES, relative_time=6.0)[:3] + seeds(SCORES, relative_time=None)[3:], "speed worse"),
    ],
)
def test_each_kind_of_regression(now, cause):
    assert judged([(seeds(SCORES), now)])[0].regressions[0].startswith(cause)


def test_tolerances_improvements_and_few_seeds():
    for scale, tolerances, improved in ((1.01, {}, False), (1.1, {"score": 0.2}, False), (0.5, {}, True)):
        (finding,) = judged([(seeds(SCORES), seeds([scale * x for x in SCORES]))], **tolerances)
        assert (finding.regressions, bool(finding.improvements)) == ([], improved)
    assert judged([(seeds([1.0, 0.1]), seeds([4.0, 4.9]))])[0].regressions


@pytest.mark.parametrize("pairs", [1, 50])
def test_noise_alone_rarely_fails_however_many_pairs(pairs):
    generator = np.random.default_rng(0)

    def chaotic():
        return seeds(1e-4 * generator.lognormal(0, 2, 8))

    checks = [judged([(chaotic(), chaotic()) for _ in range(pairs)]) for _ in range(1000)]
    assert sum(any(finding.regressions for finding in findings) for findings in checks) / len(checks) <= 2 / 200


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


def test_a_baseline_of_format_1_still_checks(tmp_path):
    assert (
        "No regression in 3"
        in cli("check", FIXTURES / "suite.yaml", "--baseline", FIXTURES / "baseline.json", cwd=tmp_path).stdout
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:200], "not valid JSON"),
        (lambda text: "[]", "not a psgd-bench baseline"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "newer"),
        (lambda text: text.replace('"status": "ok"', '"status": 3', 1), "entries.0.seeds.0.status"),
        (lambda text: json.dumps({**json.loads(text), "entries": []}), "entries"),
    ],
)
def test_a_damaged_baseline_is_refused(tmp_path, damage, cause):
    path = Path(shutil.copy(FIXTURES / "baseline.json", tmp_path))
    path.write_text(damage(path.read_text()))
    assert cause in cli("check", "smoke", "--baseline", path, cwd=tmp_path, code=2).stderr
    if "entries" not in cause:
        with pytest.raises(StoreError, match="left as it is"):
            check_replaceable(path)
