"""What the tuning trials tell: a search's progress, and which settings mattered."""

import math
import statistics
from dataclasses import dataclass
from typing import Any

import numpy as np

from psgd_bench.results.analysis.direction import sign
from psgd_bench.results.analysis.study import ScoredEntry
from psgd_bench.results.storage.store import StoredTrial

# With fewer settings than this for each that is tuned, a forest only learns noise.
_POINTS_FOR_A_DIMENSION = 3


@dataclass
class TriedSetting:
    """`score` is the mean over its tuning seeds, and `spent` counts the trials up to its last."""

    values: dict[str, Any]
    score: float
    spent: int
    runs: list[StoredTrial]


def tried_settings(entry: ScoredEntry, runs: list[StoredTrial]) -> list[TriedSetting]:
    """In the order that they were asked for."""
    found: dict[str, TriedSetting] = {}
    for spent, run in enumerate(runs, 1):
        values = {name: run.trial.setting(name) for name in entry.tuned}
        tried = found.setdefault(repr(values), TriedSetting(values, math.nan, spent - 1, []))
        tried.runs.append(run)
        tried.spent += spent == tried.spent + 1
    for tried in found.values():
        tried.score = statistics.fmean(run.outcome.rank_score(entry.maximize) for run in tried.runs)
    return list(found.values())


def best_so_far(entry: ScoredEntry, runs: list[StoredTrial]) -> tuple[list[int], np.ndarray]:
    """The trials spent by one search, and its best score by then. The leaders' extra seeds count as trials only."""
    seeds = next((i for i, run in enumerate(runs) if i and run.trial.seed == runs[0].trial.seed), 1)
    tried = tried_settings(entry, [run for run in runs if run.trial.seed < runs[0].trial.seed + seeds])
    way = sign(entry.maximize)
    best = way * np.minimum.accumulate([way * setting.score for setting in [*tried, tried[-1]]])
    return [*(setting.spent for setting in tried), len(runs)], best


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def importances(entry: ScoredEntry) -> dict[str, float]:
    """Each setting's share of the variance that a forest explains, largest first. Empty if there are too few trials.

    Scores and settings are both ranks, so neither a blow-up nor a log scale sways it.
    """
    tried = [setting for runs in entry.by_search() for setting in tried_settings(entry, runs)]
    if len(entry.tuned) < 2 or len(tried) < _POINTS_FOR_A_DIMENSION * len(entry.tuned):
        return {}
    from scipy.stats import rankdata
    from sklearn import config_context
    from sklearn.tree import ExtraTreeRegressor

    columns = [[setting.values[name] for setting in tried] for name in entry.tuned]
    ranks = [rankdata(column if all(map(is_number, column)) else list(map(repr, column))) for column in columns]
    x, y = np.transpose(ranks).astype(np.float32), rankdata([setting.score for setting in tried])
    # Tree by tree, since on so few points the checks of sklearn's forest take ten times as long as the fits.
    tree = ExtraTreeRegressor(min_samples_leaf=2, random_state=np.random.RandomState(0))
    with config_context(skip_parameter_validation=True):
        shares = np.sum([tree.fit(x, y, check_input=False).tree_.compute_feature_importances() for _ in range(200)], 0)
    shares /= shares.sum() or 1
    return dict(sorted(zip(entry.tuned, shares.tolist()), key=lambda item: -item[1])) if shares.any() else {}
