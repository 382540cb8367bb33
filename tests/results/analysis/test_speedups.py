import math

import numpy as np
import pytest

from psgd_bench.results.analysis.speedups import Speedup, _joined, ratio_error, speedup
from psgd_bench.results.text.verdicts import speedup_by, speedup_text

LENGTHS = (50, 100, 200, 400)
LAWS = {
    "power": lambda steps: 3 * steps**-0.4,
    "power above a floor": lambda steps: 2 + 3 * steps**-0.4,
    "exponential": lambda steps: math.exp(-steps / 70),
    "negative": lambda steps: -math.log(steps),
}


def measured(law, factor, seeds=1, noise=lambda: 0.0, maximize=False):
    curve = {steps: {seed: law(steps) + noise() for seed in range(seeds)} for steps in LENGTHS}
    return speedup(curve, {seed: law(100 * factor) + noise() for seed in range(seeds)}, 100, maximize, 1e-14)


@pytest.mark.parametrize("law", LAWS.values(), ids=LAWS)
@pytest.mark.parametrize("factor", [0.5, 0.7, 1, 1.4, 3, 4])
def test_the_true_factor_is_found(law, factor):
    assert measured(law, factor).value == pytest.approx(factor, rel=0.02)
    assert measured(lambda steps: 5 - law(steps), factor, maximize=True).value == pytest.approx(factor, rel=0.05)


def test_nothing_is_extrapolated():
    assert speedup_text(measured(LAWS["power"], 4.1, seeds=3)) == "over 4× by steps"
    assert speedup_text(measured(LAWS["power"], 0.4, seeds=3)) == "under 0.5× by steps"
    found = Speedup(3.7, 3.21, math.inf, least=0.5, most=4, step_ratio=0.5)
    assert speedup_text(found) == "3.7× (3.2 to over 4) by steps, 1.9× by seconds"
    assert speedup_text(Speedup(math.inf, 0, math.inf, least=0.5, most=2)) == "unknown (under 0.5× to over 2×) by steps"


def test_the_interval_covers_the_truth_with_four_seeds(monkeypatch):
    monkeypatch.setattr("psgd_bench.results.analysis.speedups._RESAMPLES", 80)
    generator = np.random.default_rng(0)
    found = [measured(LAWS["power"], 1.4, seeds=4, noise=lambda: generator.normal(0, 0.02)) for _ in range(60)]
    assert np.mean([each.low < 1.4 < each.high for each in found]) >= 0.9
    assert np.median([each.high / each.low for each in found]) < 1.7


@pytest.mark.parametrize(
    ("by_steps", "error", "text"),
    [
        ((2, 2 / math.e**0.3, 2 * math.e**0.3), 0.4, "1.0× (0.61 to 1.6)"),
        ((3.7, 3.2, math.inf), 0.0, "1.9× (1.6 to over 2)"),
        ((math.inf, math.inf, math.inf), 0.1, "over 2× (1.8 to over 2)"),
        ((0, 0, 0), 0.1, "under 0.25× (under 0.25 to 0.28)"),
        ((2, math.nan, math.nan), 0.1, "1.0×"),
        ((2, 1.9, math.inf), math.nan, "1.0×"),
    ],
)
def test_by_seconds_the_two_errors_add_as_squares(by_steps, error, text):
    assert speedup_by(Speedup(*by_steps, 0.5, 4, step_ratio=0.5, step_ratio_error=error), "seconds") == text
    assert speedup_by(Speedup(*by_steps, 0.5, 4), "seconds") == "–"


def test_the_interval_by_seconds_covers_the_truth_where_the_timings_are_the_noise():
    generator, found = np.random.default_rng(0), []
    for _ in range(400):
        theirs, ours = (pace * generator.lognormal(0, spread, 5) for pace, spread in [(1, 0.03), (2, 0.1)])
        ratio = np.median(theirs) / np.median(ours)
        found.append(Speedup(1.4, 1.39, 1.41, 0.5, 4, ratio, ratio_error(theirs, ours)).by_seconds())
    assert np.mean([each.low < 0.7 < each.high for each in found]) >= 0.94
    assert np.median([each.high / each.low for each in found]) < 1.4
    assert math.isnan(ratio_error([1.0], [1.0, 2.0]))


def test_divergences_count_and_a_curve_may_turn():
    curve = {50: {0: 3.0, 1: 3.0, 2: 3.0}, 100: {0: 2.0, 1: 2.0, 2: math.inf}, 200: {0: 2.5, 1: 2.5, 2: 2.5}}
    assert 0.5 < speedup(curve, {0: 2.4, 1: 2.4, 2: 2.4}, 100, False, 0).value < 1
    assert speedup(curve, {0: 0.1, 1: math.inf, 2: math.inf}, 100, False, 0) is None


def test_a_match_lies_on_the_line_that_joins_a_bent_curve():
    scores = {100: 2.53, 200: 2.38, 300: 2.21}
    found = speedup({steps: {0: score} for steps, score in scores.items()}, {0: 2.48}, 100, False, 0)
    line = _joined(np.log(list(scores)), np.log(list(scores.values())))
    assert np.exp(np.interp(np.log(100 * found.value), *line)) == pytest.approx(2.48, abs=2e-4)
