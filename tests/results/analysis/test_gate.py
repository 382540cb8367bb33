import numpy as np
import pytest

from psgd_bench.results.analysis.gate import judge, second_looks
from psgd_bench.results.analysis.gate.finding import Finding
from psgd_bench.results.storage.baseline import BaselineEntry, Seed
from psgd_bench.results.text import check_output
from psgd_bench.suites.format.schema import Tolerances

SCORES = [1.0, 1.2, 0.9, 1.1, 1.05]


def seeds(scores, **changes):
    usual = {"initial_score": 5.0, "evaluations": 100, "state_bytes": 800}
    usual |= {"relative_time": 3.0, "relative_mean_time": 3.5}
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
        (seeds([None, None, None, *SCORES[3:]]), "new divergence"),
        (seeds(SCORES, status="failed"), "5 of 5 seeds failed"),
        ([], "missing"),
        (seeds(SCORES, evaluations=200), "evaluations worse"),
        (seeds(SCORES, evaluations=200)[:1] + seeds(SCORES)[1:], "evaluations worse: 100 → 120"),
        (seeds(SCORES, state_bytes=1600), "memory worse"),
        (seeds(SCORES, state_bytes=1600)[:1] + seeds(SCORES)[1:], "memory worse"),
        (
            seeds(SCORES, relative_mean_time=7.0),
            "speed worse, as multiples of a gradient's time: mean step 3.50 → 7.00",
        ),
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


@pytest.mark.parametrize(("before", "now", "result"), [(800, 0, "in doubt"), (800, 400, "improved"), (0, 0, "ok")])
def test_state_that_vanishes_is_no_improvement(before, now, result):
    (finding,) = judged([(seeds(SCORES, state_bytes=before), seeds(SCORES, state_bytes=now))])
    assert check_output.row(finding)[2] == result
    assert ("renew" in check_output.headline([finding])) == (result == "improved")


def checked(before, now, results=1, count=8, reserve=24):
    """A whole check, with its second look. `before` and `now` give the score of a seed and twin."""

    def runs(score, numbers, twins=(0,)):
        return [run for seed in numbers for twin in twins for run in seeds([score(seed, twin)], seed=seed)]

    def entry():
        further = {"twins": [before(seed, 1) for seed in range(count)]} if reserve else {}
        further["reserve"] = [before(seed, 0) for seed in range(count, count + reserve)]
        return BaselineEntry(
            problem="p", optimizer="o", suite={}, options={}, seeds=runs(before, range(count)), **further
        )

    findings, tolerances = (
        [Finding(entry(), runs(now, range(count))) for _ in range(results)],
        Tolerances().model_dump(),
    )
    for finding, look in zip(findings, second_looks(findings, tolerances)):
        finding.reserve = runs(now, range(count, count + look.reserve * reserve))
        finding.twins = runs(now, look.twins, range(3, 9))
    judge(findings, tolerances)
    return findings


def steady(seed, twin):
    return 1 + seed % 5


def noisy(deviation, stream):
    generator = np.random.default_rng(stream)
    return lambda seed, twin: steady(seed, twin) * generator.lognormal(0, deviation)


def test_unchanged_code_gets_no_second_look():
    (finding,) = checked(steady, steady)
    assert (len(finding.runs), finding.regressions, finding.notes) == (8, [], [])


@pytest.mark.parametrize("harmed", [1.2, None])
def test_one_harmed_seed_fails_though_others_score_worse_than_it(harmed):
    (finding,) = checked(steady, lambda seed, twin: harmed if seed == 5 else steady(seed, twin))
    assert finding.regressions and finding.culprits == [5]


def test_a_seed_that_gained_hides_no_harmed_one_while_the_others_stay():
    (finding,) = checked(steady, lambda seed, twin: {1: 0.2, 5: 1.2}.get(seed, steady(seed, twin)))
    assert finding.culprits == [5]


def test_noise_that_twins_share_is_told_by_the_seeds_that_gain():
    def private(stream):
        return lambda seed, twin: np.random.default_rng([stream, seed]).lognormal(0, 0.3)

    assert not any(checked(private(0), private(stream))[0].regressions for stream in range(1, 30))


def test_an_earlier_baseline_without_twins_sees_a_seed_that_is_worse_than_all_of_its_own():
    for harmed, culprits in ((4.0, []), (8.0, [5]), (None, [5])):
        (finding,) = checked(steady, lambda seed, twin: harmed if seed == 5 else steady(seed, twin), reserve=0)  # noqa: B023
        assert finding.culprits == culprits


@pytest.mark.parametrize("unlucky", [3.0, None])
def test_bad_luck_that_no_twin_repeats_passes(unlucky):
    (finding,) = checked(steady, lambda seed, twin: unlucky if (seed, twin) == (5, 0) else steady(seed, twin))
    assert not finding.regressions and len(finding.twins) == 6
    assert ("1 passed with a doubt" in check_output.headline([finding])) == (unlucky is None)


@pytest.mark.parametrize(("unlucky", "fails"), [({5}, False), ({2, 5, 20}, True)])
def test_runs_that_end_behind_their_start_are_named_though_no_twin_repeats_them(unlucky, fails):
    (finding,) = checked(steady, lambda seed, twin: 20.0 if seed in unlucky and not twin else steady(seed, twin))
    (line,) = check_output.details([finding])
    assert bool(finding.regressions) == fails and ("seeds 2, 5, 20" if fails else "seed 5 scored far worse") in line


def test_a_baseline_that_was_lucky_once_does_not_fail_every_check():
    (finding,) = checked(lambda seed, twin: 0.01 if (seed, twin) == (5, 0) else steady(seed, twin), steady)
    assert not finding.regressions


def test_the_reserve_shows_what_the_suites_seeds_cannot():
    def caught(reserve):
        def worse(stream):
            score = noisy(0.1, stream)
            return lambda seed, twin: 1.15 * score(seed, twin)

        return sum(bool(checked(noisy(0.1, i), worse(100 + i), reserve=reserve)[0].regressions) for i in range(40))

    assert caught(0) <= 20 and caught(56) >= 38


@pytest.mark.parametrize(
    ("changes", "threads", "fails"),
    [
        ({"relative_mean_time": 7.0, "unsteadiness": 1.05}, 1, True),
        ({"relative_mean_time": 7.0, "unsteadiness": 2.0}, 1, False),
        ({"relative_time": 6.0, "unsteadiness": 2.0}, 1, True),
        ({"relative_time": 6.0, "unsteadiness": 2.0}, 4, False),
    ],
)
def test_speed_that_an_unsteady_machine_can_explain_is_a_note(changes, threads, fails):
    before = BaselineEntry(problem="p", optimizer="o", suite={}, options={}, seeds=seeds(SCORES))
    finding = Finding(before, seeds(SCORES, **changes))
    assert second_looks([finding], Tolerances().model_dump())[0].timing
    judge([finding], Tolerances().model_dump(), threads)
    assert bool(finding.regressions) == fails
    assert ("speed couldn't be judged" in check_output.details([finding])[0]) != fails


def test_a_slow_spell_that_passes_is_no_regression():
    before = BaselineEntry(problem="p", optimizer="o", suite={}, options={}, seeds=seeds(SCORES[:3]))
    finding = Finding(before, seeds(SCORES[:3], relative_time=9.0), retimed=2 * seeds(SCORES[:3]))
    judge([finding], Tolerances().model_dump())
    assert not finding.regressions and check_output.row(finding)[8] == "1.00×"


CHANCES = {
    "chaotic": lambda generator: 1e-4 * generator.lognormal(0, 2),
    "heavy tails": lambda generator: float(np.exp(0.1 * generator.standard_t(3))),
    "seldom solved": lambda generator: generator.lognormal(-5 * (generator.random() < 0.05), 0.01),
    "seldom stuck": lambda generator: generator.lognormal(-5 * (generator.random() > 0.05), 0.01),
    "often diverges": lambda generator: None if generator.random() < 0.2 else generator.lognormal(0, 0.1),
}


@pytest.mark.parametrize(("results", "checks"), [(1, 1000), (50, 300)])
@pytest.mark.parametrize("chance", CHANCES)
@pytest.mark.slow
def test_noise_alone_rarely_fails_however_many_results(chance, results, checks):
    generator = np.random.default_rng(0)

    def score(seed, twin):
        return CHANCES[chance](generator)

    alarms = sum(any(finding.regressions for finding in checked(score, score, results)) for _ in range(checks))
    assert alarms / checks <= 2 / 200


@pytest.mark.parametrize("shift", [0, -3])  # Negative scores have no geometric mean.
def test_the_figures_of_a_line_agree(shift):
    now = [x * gain + shift for x, gain in zip(SCORES, (1.0, 1.3, 1.2, 1.0, 1.5))]
    (finding,) = judged([(seeds([x + shift for x in SCORES]), seeds(now))])
    before, after, change, _ = check_output.row(finding)[3:7]
    assert (float(after) - float(before)) / abs(float(before)) == pytest.approx(float(change[:-1]) / 100, abs=0.002)


def test_a_failure_has_one_p_value_and_names_its_seeds():
    (finding,) = judged([(seeds(SCORES), seeds([x * (1.1 + i / 1000) for i, x in enumerate(SCORES)]))])
    assert f"p = {check_output.row(finding)[6]}," in finding.regressions[0] and finding.culprits[0] == 4
    (finding,) = judged([(seeds(SCORES), seeds([1.0, None, None, None, 1.05]))])
    assert check_output.details([finding])[0].endswith("on seeds 1, 2, 3")
