"""The search over a contestant's tuned settings: a grid or quasi-random points, extended past an edge."""

import itertools
import math
import statistics
import warnings
from dataclasses import dataclass, field

from psgd_bench.results.analysis.direction import is_maximised, sign
from psgd_bench.results.storage.records import Outcome, searched_rate
from psgd_bench.runners.planning.axes import Axis, Setting, rounded

# On a default grid, that reaches two decades past its edge.
MAX_EXTENSIONS = 4
_DEFAULT_RATIO = 10**0.5  # between the points of a default grid


def _sampled(axes: dict[str, Axis], count: int) -> list[Setting]:
    from scipy.stats import qmc

    with warnings.catch_warnings(action="ignore"):  # Sobol points balance best at powers of two.
        points = qmc.Sobol(len(axes), rng=0).random(count)
    return [{name: axis.at(float(u)) for (name, axis), u in zip(axes.items(), point)} for point in points]


def merit(outcomes: list[Outcome], declared: bool | None) -> tuple[int, float]:
    """Lower is better: the seeds without a score, and then the mean score of the rest, negated if it is maximised."""
    maximize = is_maximised(declared, outcomes)
    scores = [sign(maximize) * x for outcome in outcomes if math.isfinite(x := outcome.rank_score(maximize))]
    return len(outcomes) - len(scores), statistics.fmean(scores) if scores else math.inf


@dataclass
class Search:
    """Proposes settings, hears how they did on the tuning seeds, and chooses one."""

    axes: dict[str, Axis]
    samples: int | None
    extend: bool
    maximize: bool | None = None
    tried: list[tuple[Setting, tuple[int, float]]] = field(default_factory=list)
    extensions: int = 0
    _any_finished: bool = False

    def __post_init__(self) -> None:
        self._rate = searched_rate(self.axes) or ""

    def first(self) -> list[Setting]:
        if self.samples and self.axes:
            settings = _sampled(self.axes, self.samples)
        else:
            settings = [
                dict(zip(self.axes, values)) for values in itertools.product(*(a.values for a in self.axes.values()))
            ]
        distinct = list({repr(setting): setting for setting in settings}.values())
        if len(distinct) == 1:  # There is nothing to choose, so nothing to try.
            self.tried.append((distinct[0], (0, 0.0)))
            return []
        return distinct

    def record(self, setting: Setting, outcomes: list[Outcome]) -> None:
        self.tried.append((setting, merit(outcomes, self.maximize)))
        self._any_finished |= any(outcome.finished for outcome in outcomes)

    def _rates(self) -> list[float]:
        return sorted({setting[self._rate] for setting, _ in self.tried if setting.get(self._rate) is not None})

    def best(self) -> Setting:
        """Among ties, the most central learning rate; if everything diverged, the smallest."""
        lowest, rates = min(score for _, score in self.tried), self._rates()
        ties = [setting for setting, score in self.tried if score == lowest]
        wanted = 0 if lowest[1] == math.inf else (len(rates) - 1) / 2
        return min(ties, key=lambda setting: abs(rates.index(setting[self._rate]) - wanted)) if rates else ties[0]

    def _edge(self) -> int:
        """−1 or +1 if the best learning rate is the lowest or the highest tried, else 0."""
        rates, best = self._rates(), self.best().get(self._rate)
        if len(rates) < 2 or not self._any_finished or not best:
            return 0
        return (best == rates[-1]) - (best == rates[0])

    def further(self) -> list[Setting]:
        """One more learning rate past the edge, while the best is there and extensions are left."""
        side = self._edge()
        if not (side and self.extend and self.extensions < MAX_EXTENSIONS):
            return []
        self.extensions += 1
        outer, inner = self._rates()[::-side][:2]
        ratio = outer / inner if inner and not self.samples else _DEFAULT_RATIO**side
        others = (
            [self.best()] if self.samples else [setting for setting, _ in self.tried if setting[self._rate] == outer]
        )
        return [setting | {self._rate: rounded(outer * ratio)} for setting in others]

    def edge_warning(self) -> str | None:
        side = self._edge()
        return f"the best learning rate is on the {'upper' if side > 0 else 'lower'} edge of its grid" if side else None
