import io
import math

import pandas
import pytest
from harness_tools import write

from psgd_bench.runners import run_suite
from study import record


@pytest.mark.parametrize(
    ("verdict", "differences", "confirmed"),
    [
        ("better", [-0.1, -0.001], True),
        ("better", [-0.1, 0.001], False),
        ("worse", [0.1, math.inf], True),
        ("worse", [0.1, -0.1], False),
        ("equivalent", [0.019, -0.019], True),
        ("equivalent", [0.021, -0.019], False),
        ("inconclusive", [-0.1, -0.1], False),
    ],
)
def test_a_verdict_is_confirmed_by_both_searches_or_not_at_all(verdict, differences, confirmed):
    assert record.is_confirmed(verdict, differences, margin=0.02) == confirmed


@pytest.mark.parametrize("folder", sorted(record.RESULTS.iterdir()), ids=lambda folder: folder.name)
def test_the_recorded_verdicts_agree_with_the_recorded_seeds(folder):
    seeds = pandas.read_csv(folder / "seeds.csv")
    for row in pandas.read_csv(folder / "verdicts.csv").itertuples():
        ours, theirs = record.paired_scores(seeds, row)
        differences = (ours - theirs).sort_index()
        finite = differences[differences.abs() < math.inf]
        overall = differences.clip(finite.min(), finite.max())  # A verdict takes a divergence as the worst difference.
        expected = [overall.mean(), differences[0::2].mean(), differences[1::2].mean()]
        assert len(differences) == row.seeds
        assert [row.difference, row.first_search, row.second_search] == pytest.approx(expected, abs=2e-5)


@pytest.mark.slow
def test_each_searchs_winner_is_recorded_with_the_seeds_that_ran_it(tmp_path):
    suite = "{steps: 9, seeds: 4, tuning: {budget: 8, repeats: 2}, reference: sgd, optimizers: [sgd, adamw],"
    problems = " problems: [{name: vit, dataset: digits, layers: 1, width: 4, heads: 2}]}"
    results = run_suite(write(tmp_path / "s.yaml", suite + problems), tmp_path, report=False)
    winners = pandas.read_json(io.StringIO(record.contestant_table(results).set_index("optimizer").winners["adamw"]))
    trials = results.trials().query("optimizer == 'adamw'")
    tuning = trials[trials.phase == "tune"]
    settings = tuning.groupby([tuning.seed // 1000, tuning.params.map(lambda params: params["lr"])]).score
    confirmed = settings.mean()[settings.size() == 2]
    assert winners.lr.tolist() == pytest.approx([rate for _, rate in confirmed.groupby(level=0).idxmin()])
    assert winners["lr_scale@head"][0] == results.summary().set_index("optimizer").setting["adamw"]["lr_scale@head"]
