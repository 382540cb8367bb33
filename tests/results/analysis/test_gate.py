import numpy as np
import pytest

from psgd_bench.results.analysis.gate import Finding, judge
from psgd_bench.results.storage.baseline import BaselineEntry, Seed
from psgd_bench.results.text import check_output
from psgd_bench.suites.format.schema import Tolerances

SCORES = [1.0, 1.2, 0.9, 1.1, 1.05]


def seeds(scores, **changes):
    usual = {"initial_score": 5.0, "evaluations": 100, "state_bytes": 800, "relative_time": 3.0}
    return [
        Seed(**{"seed": i, "status": "ok" if x else "diverged", "score": x, **usual, **changes})
        for i, x in enumerate(scores)
    ]


def judged(cases, **tolerances):
    findings = [
        Finding(BaselineEntry(problem="p", optimizer="o", suite={"dtype": "float32"}, options={}, seeds=old), new)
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
@pytest.mark.slow
def test_noise_alone_rarely_fails_however_many_pairs(pairs):
    generator = np.random.default_rng(0)

    def chaotic():
        return seeds(1e-4 * generator.lognormal(0, 2, 8))

    checks = [judged([(chaotic(), chaotic()) for _ in range(pairs)]) for _ in range(1000)]
    assert sum(any(finding.regressions for finding in findings) for findings in checks) / len(checks) <= 2 / 200


@pytest.mark.parametrize("shift", [0, -3])  # Negative scores have no geometric mean.
def test_the_figures_of_a_line_agree(shift):
    now = [x * gain + shift for x, gain in zip(SCORES, (1.0, 1.3, 1.2, 1.0, 1.5))]
    (finding,) = judged([(seeds([x + shift for x in SCORES]), seeds(now))])
    before, after, change, _ = check_output.row(finding)[3:7]
    assert (float(after) - float(before)) / abs(float(before)) == pytest.approx(float(change[:-1]) / 100, abs=0.002)


def test_a_failure_has_one_p_value_and_names_its_seeds():
    (finding,) = judged([(seeds(SCORES), seeds([x * (1.1 + i / 1000) for i, x in enumerate(SCORES)]))])
    assert f"p = {check_output.row(finding)[6]}," in finding.regressions[0] and finding.culprits[0] == 4
    (finding,) = judged([(seeds(SCORES), seeds([1.0, None, 0.9, None, 1.05]))])
    assert check_output.details([finding])[0].endswith("on seeds 1, 3")
