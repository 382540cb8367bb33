import json
import math

import numpy as np
import pytest
from harness_tools import cli, invent_store
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from benchmarks.verdicts import GAPS, KINDS, LOOKS, false_call_rate, power, power_and_seeds, sequential_false_call_rate
from psgd_bench.results import load_results
from psgd_bench.results.analysis.profiles import profiles
from psgd_bench.results.analysis.statistics import Paired, holm_levels, rounding_floor, verdicts
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.analysis.tables import median_interval
from psgd_bench.results.analysis.targets import races
from psgd_bench.results.storage.store import Store

INF = math.inf


def verdict(a, b):
    return verdicts([Paired.of(a, b, 1e-14)], 0.01)[0]


@pytest.mark.parametrize(("seeds", "level"), [(3, 0.05), (5, (0.05 - 2 / 252) * 0.95)])
def test_the_interval_is_scipys_paired_one_at_its_share_of_the_level(seeds, level):
    a, b = [1.0, 1.3, 1.1, 1.6, 1.2][:seeds], [1.2, 1.4, 1.5, 1.7, 1.5][:seeds]
    found, expected = verdict(a, b), stats.ttest_rel(a, b).confidence_interval(1 - level)
    assert (found.low, found.high) == pytest.approx((expected.low, expected.high))


B = [0.2, 0.21, 0.22, 0.2, 0.19, 0.2, 0.21, 0.2]


@pytest.mark.parametrize("rivals", [0, 20])
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([0, 0.01, 0.01, 0.02, 0, 0.01, 0.01, 0.02], B),
        ([0, 0.01, 0.011], B[:3]),
        ([0.1, 0.11, 0.1, 0.12, 0.1, 0.11, 0.1, 0.1], [*B[:7], 1e30]),
        ([0.1, 0.11, 0.1, 0.12, 0.1, 0.11, 0.1, 0.1], [*B[:2], *[INF] * 6]),
        ([-1e9, 0.11, 0.1, 0.12, 0.1, 0.11, 0.1, 0.1], B),
    ],
)
def test_a_clear_lead_is_better_whatever_its_zeros_and_outliers(a, b, rivals):
    assert verdicts([Paired.of(a, b, 1e-14)], 0.01, others=rivals)[0].verdict == "better"


@given(st.data(), st.integers(6, 12))
def test_a_lead_on_every_seed_survives_any_change_in_its_favour(data, seeds):
    def each(numbers):
        return np.array(data.draw(st.lists(numbers, min_size=seeds, max_size=seeds)))

    b = each(st.floats(1, 5))
    a = (b - each(st.floats(0.1, 0.9))) * each(st.sampled_from([1, 1, 0.5, 1e-9, 0]))
    b = b * each(st.sampled_from([1, 1, 3, 1e30, INF]))
    assert verdict(a, b).verdict == "better" and verdict(b, a).verdict == "worse"


def test_one_outlier_in_its_favour_leaves_a_lead_that_lacks_a_seed():
    b = 2 + np.random.default_rng(0).normal(size=12) / 100
    a = np.array([2.03, *[1.9] * 11])
    assert verdict(a, b).verdict == verdict([*a[:-1], 0.3], b).verdict == "better"


@pytest.mark.parametrize(("dtype", "initial"), [("bfloat16", 2e4), ("float16", 1e6), ("float32", 1e20)])
def test_the_floor_hides_no_visible_difference(dtype, initial):
    pair = Paired.of([0.01, 0.011, 0.012], [1, 1.1, 1.25], rounding_floor(dtype, initial), initial=initial)
    assert verdicts([pair], 0.01)[0].verdict == "better"


@pytest.mark.parametrize("kind", ["normal", "skewed", "partly diverged"])
def test_false_calls_over_all_looks(kind):
    assert sequential_false_call_rate(kind, repeats=400) <= 0.05


def test_looking_saves_half_the_seeds_of_a_fixed_design():
    found, seeds = power_and_seeds("normal", GAPS[0], LOOKS, repeats=150)
    assert power_and_seeds("normal", GAPS[0], [math.ceil(2 * seeds)], repeats=150)[0] < found


@pytest.mark.parametrize(
    ("a", "b", "word"),
    [
        ([1, 2, 3], [1, 2, 3], "equivalent"),
        ([1.001, 1.002, 1.001], [1, 1, 1], "equivalent"),
        ([1.0], [2.0], "inconclusive"),
        ([1e-20, 0, 1e-16], [0, 1e-15, 1e-30], "equivalent"),
        ([1e-3, 1e-7, 1e-5, 1e-1], [1e-6, 1e-10, 2e-8, 1e-4], "worse"),
        ([-5, -6, -5.5], [-1, -2.1, -1.4], "better"),
        ([INF] * 3, [1, 2, 3], "worse"),
        ([INF] * 3, [INF] * 3, "inconclusive"),
        ([1, 1, 1, INF], [1, 1, 1, 1], "inconclusive"),
        ([0.1, 0.1, INF, INF, INF], [1, 1, 1, 1, 1], "inconclusive"),
    ],
)
def test_verdicts(a, b, word):
    assert verdict(a, b).verdict == word


def test_the_seeds_needed_would_settle_it():
    differences = np.array([0.3, -0.1, 0.2, 0.0])
    needed = verdict(1 + differences, [1.0] * 4).seeds_needed
    t = differences.mean() / differences.std(ddof=1) * math.sqrt(needed)
    assert 4 < needed < 20 and t > stats.t.ppf(0.975, needed - 1)


def test_holm_stops_at_its_first_failure():
    p_values = [0.04, 0.001, 0.03, 0.015]
    assert [p < level for p, level in zip(p_values, holm_levels(p_values, 0.05))] == [False, True, False, True]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_error_rates_by_simulation(kind):
    assert false_call_rate(kind, seeds=8, repeats=1000) <= 0.05
    assert power(kind, seeds=8, repeats=1500) >= 0.8


def test_the_median_interval():
    assert median_interval([3.0]) == (3, 3) and median_interval([1, 5, INF, 2, 3]) == (1, INF)
    assert median_interval(list(range(1, 21))) == (6, 15)


@pytest.fixture
def folder(tmp_path):
    scores = {"p": {"quick": [1e-9] * 3, "cheap": [1e-4, 1e-4, None], "stuck": [5.0] * 3, "wild": [None, None, 1e-12]}}
    return invent_store(tmp_path, scores, seconds={"quick": 10.0}, target=0.0101, tuning={"quick": 9, "cheap": 2})


def test_misses_are_censored_and_scores_follow_algoperf(folder):
    with Store(folder) as store:
        study = Study(store)
        race = races(study)["p"]
    assert race.medians("steps") == {"quick": 3, "cheap": 6, "stuck": INF, "wild": INF}
    assert set(race.axis_winners(["quick", "cheap"]).values()) == {"quick", "cheap"}
    assert not race.axis_winners(["quick", "stuck"])
    found = {p.label: p for p in profiles({"p": race}, study.contestants, "steps")}
    assert [found[label].score for label in study.contestants] == pytest.approx([1, 2 / 3, 0, 0])
    assert found["cheap"].low == 0 and found["cheap"].high == pytest.approx(2 / 3)


def test_the_summary_keeps_divergences_and_carries_its_warnings(folder):
    summary = load_results(folder).summary()
    assert list(summary.optimizer) == ["quick", "cheap", "stuck", "wild"] and list(summary.diverged) == [0, 1, 0, 2]
    warnings = " ".join(summary.warnings[1])
    for part in (
        "1 of 3 seeds diverged",
        "unequal tuning budgets",
        "too few seeds",
        "the first to reach a score of 0.0101 is quick by steps and evaluations, but cheap by seconds",
    ):
        assert part in warnings


def test_scores_of_different_meanings_race_for_no_winner(folder, monkeypatch):
    monkeypatch.setattr(Study, "leagues", lambda self, problem: [[cell] for cell in self.ranked[problem]])
    assert "the first to reach" not in " ".join(load_results(folder).summary().warnings[0])


def test_compare(folder):
    (row,) = json.loads(cli("compare", ".", "stuck", "quick", "--json", cwd=folder).stdout)
    assert (row["verdict"], row["seeds"], row["difference"]) == ("worse", 3, pytest.approx(math.log10(5e9)))
    assert "10× the time" in cli("compare", ".", "quick", "stuck", cwd=folder).stdout
    assert "Did you mean 'stuck'" in cli("compare", ".", "quick", "stuk", cwd=folder, code=2).stderr


def test_compare_races_to_the_target_on_each_axis(folder):
    row = load_results(folder).compare("quick", "cheap").iloc[0]
    assert (row.steps_to_target_ratio, row.seconds_to_target_ratio, row.missed_target) == (0.5, 5, [])
    said = " ".join(cli("compare", ".", "quick", "cheap", cwd=folder).stdout.split())
    assert "0.5× the evaluations and 5× the seconds" in said
    row = load_results(folder).compare("quick", "stuck").iloc[0]
    assert (row.steps_to_target_ratio, row.missed_target) == (None, ["stuck"])


def test_test_metrics_are_summarised_unless_a_seed_has_none(folder):
    metrics = load_results(folder).summary().set_index("optimizer").metrics
    assert metrics["quick"] == {"objective": 1e-9, "test_accuracy": 0.6} and metrics["cheap"] == {}
    lines = cli("export", ".", "--format", "markdown", cwd=folder).stdout.splitlines()
    header, _, quick, cheap = [line for line in lines if line.startswith("|")][:4]
    assert header.endswith("| test accuracy |") and quick.endswith("| 3 / 30 | 100 | 80 B | 0.6 |")
    assert cheap.endswith("| – |")
