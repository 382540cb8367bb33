"""Searches over a contestant's tuned settings, by ask and tell: what they share, and grids and Sobol points."""

import math
import statistics
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field

from psgd_bench.results.analysis.direction import sign
from psgd_bench.results.formatting import listed, settings_text
from psgd_bench.results.storage.records import Outcome, searched_rate
from psgd_bench.runners.optimizers.axes import Axis, Setting, grid, magnitude, rounded
from psgd_bench.runners.planning.plan import Question

# On a default grid, that reaches two decades past its edge.
MAX_EXTENSIONS = 4
_DEFAULT_RATIO = 10**0.5  # between the points of a default grid
FINE_RATIO = 1.5  # about as near as a search without a grid gets to the best rate
# A setting, and which of the search's seeds to try it on, counted from 0.
Candidate = tuple[Setting, range]


def sobol_points(dimensions: int, count: int, seed: int) -> list[list[float]]:
    from scipy.stats import qmc

    with warnings.catch_warnings(action="ignore"):  # Sobol points balance best at powers of two.
        return qmc.Sobol(dimensions, rng=seed).random(count).tolist()


def distinct(settings: Iterable[Setting]) -> list[Setting]:
    return list({repr(setting): setting for setting in settings}.values())


def merit(outcomes: list[Outcome], maximize: bool) -> tuple[int, float]:
    """Lower is better: the seeds without a score, and then the mean score of the rest, negated if it is maximised."""
    ranked = (outcome.judged(maximize).rank_score(maximize) for outcome in outcomes)
    scores = [sign(maximize) * score for score in ranked if math.isfinite(score)]
    return len(outcomes) - len(scores), statistics.fmean(scores) if scores else math.inf


@dataclass
class Tried:
    setting: Setting
    outcomes: list[Outcome] = field(default_factory=list)
    lost: int = 0
    score: float = 0.0

    @property
    def standing(self) -> tuple[int, int, float]:
        """A setting gets more seeds only for leading on fewer, and means over different seeds don't compare."""
        return self.lost, -len(self.outcomes), self.score


class Search:
    """Proposes settings, hears how they did on the tuning seeds, and chooses one."""

    # What its edges are those of.
    extent = "grid"

    def __init__(self, axes: dict[str, Axis], seeds: int, maximize: bool) -> None:
        self.axes, self.seeds, self._maximize = axes, seeds, maximize
        self.tried: dict[str, Tried] = {}
        self.left_out: dict[str, tuple[Setting, str]] = {}
        self._rate = searched_rate(axes) or ""

    def question(self) -> Question | None:
        """What the next `ask` needs from the sampler, if anything."""
        return None

    def ask(self, answer: list[list[float]]) -> list[Candidate]:
        """The next round, or nothing once the search has settled."""
        raise NotImplementedError

    def trials(self) -> tuple[int, int]:
        """The least and the most that it can cost."""
        raise NotImplementedError

    def tell(self, setting: Setting, outcomes: list[Outcome]) -> None:
        tried = self.tried.setdefault(repr(setting), Tried(setting))
        tried.outcomes += outcomes
        tried.lost, tried.score = merit(tried.outcomes, self._maximize)

    def leave_out(self, setting: Setting, cause: str) -> None:
        self.left_out[repr(setting)] = setting, cause

    def for_length(self, winner: Setting, ratio: float) -> "Search":
        """A short search from its winner, for trials that are `ratio` times as long."""
        raise NotImplementedError

    def _is_new(self, setting: Setting) -> bool:
        return repr(setting) not in self.tried and repr(setting) not in self.left_out

    def _settle_on(self, setting: Setting) -> list[Candidate]:
        """There is nothing to choose, so nothing to try."""
        self.tried[repr(setting)] = Tried(setting)
        return []

    @property
    def has_failed(self) -> bool:
        """Whether none of its trials finished, so that it has no setting to give."""
        return all(tried.outcomes and not any(o.finished for o in tried.outcomes) for tried in self.tried.values())

    @property
    def has_score(self) -> bool:
        return any(tried.score < math.inf for tried in self.tried.values())

    def _values(self, name: str) -> list[float]:
        values = (tried.setting.get(name) for tried in self.tried.values())
        return sorted({value for value in values if value is not None})

    def has_varied(self, name: str) -> bool:
        return len({repr(tried.setting.get(name)) for tried in self.tried.values()}) > 1

    def _ties(self) -> list[Setting]:
        finished = [tried for tried in self.tried.values() if any(o.finished for o in tried.outcomes)]
        lowest = min(tried.standing for tried in finished or self.tried.values())
        return [tried.setting for tried in finished or self.tried.values() if tried.standing == lowest]

    def best(self) -> Setting:
        """Among ties, the most central learning rate; if everything diverged, the smallest."""
        rates, ties = self._values(self._rate), self._ties()
        wanted = (len(rates) - 1) / 2 if self.has_score else 0
        return min(ties, key=lambda setting: abs(rates.index(setting[self._rate]) - wanted)) if rates else ties[0]

    def _side(self, name: str, value: object) -> int:
        """−1 or +1 if the value is the lowest or the highest tried, else 0."""
        sizes = [magnitude(tried.setting[name]) or 0 for tried in self.tried.values()]
        return (magnitude(value) == max(sizes)) - (magnitude(value) == min(sizes))

    def edge(self, name: str) -> int:
        """−1 or +1 if the best value is on the lower or upper edge, and that is no natural limit; else 0."""
        axis, value = self.axes[name], self.best()[name]
        if not axis.is_ordered or axis.is_limit(value) or self.has_failed or value == math.inf:
            return 0
        # A setting that makes no difference has no best value.
        sides = {self._side(name, tie[name]) for tie in ([self.best()] if name == self._rate else self._ties())}
        return sides.pop() if len(sides) == 1 else 0

    def _extent_of(self, name: str) -> str:
        return self.extent

    def edge_warnings(self) -> list[str]:
        return [
            f"the best {'learning rate' if name == 'lr' else name} is on the {'upper' if side > 0 else 'lower'} edge "
            f"of its {self._extent_of(name)}"
            for name in self.axes
            if self.tried and (side := self.edge(name))
        ]

    def cautions(self) -> list[str]:
        """The notes that need no outcomes."""
        notes = []
        if self.left_out:
            points = [f"({settings_text(setting)})" for setting, _ in self.left_out.values()]
            count, cause = len(points), next(iter(self.left_out.values()))[1]
            notes.append(
                f"{count} invalid point{'s were' if count > 1 else ' was'} left out, {listed(points)}: {cause}"
            )
        return notes

    def notes(self) -> list[str]:
        notes = self.cautions()
        if self.has_failed:
            notes.append("every tuning trial failed, so there is no tuned setting")
        elif not self.has_score:
            notes.append("every tuning trial diverged, so there is no tuned setting; it ran with the most cautious one")
        return notes


class GridSearch(Search):
    """Every combination of the axes' values, and then one more learning rate while the best is on an edge."""

    def __init__(self, axes: dict[str, Axis], seeds: int, maximize: bool, extend: bool) -> None:
        super().__init__(axes, seeds, maximize)
        self._first, self._has_begun, self._extend = distinct(self._points()), False, extend
        can_extend = extend and self._rate and len({setting[self._rate] for setting in self._first}) > 1
        self._extensions_left = MAX_EXTENSIONS if can_extend else 0

    def _points(self) -> Iterable[Setting]:
        return grid(self.axes)

    def _beyond(self, outer: float, inner: float, side: int) -> list[Setting]:
        """The settings that extend it past the learning rate `outer`, whose neighbour is `inner`."""
        rate = rounded(outer * (outer / inner if inner else _DEFAULT_RATIO**side))
        return [t.setting | {self._rate: rate} for t in self.tried.values() if t.setting[self._rate] == outer]

    def _extension_size(self) -> int:
        return len(self._first) // len({setting[self._rate] for setting in self._first})

    def trials(self) -> tuple[int, int]:
        first = sum(repr(setting) not in self.left_out for setting in self._first) * (len(self._first) > 1)
        extended = self._extensions_left and self._extensions_left * self._extension_size()
        return self.seeds * first, self.seeds * (first + extended)

    def _three_rates(self, rate: float, ratio: float, extend: bool) -> "GridSearch":
        rates = Axis([rounded(rate / ratio), rate, rounded(rate * ratio)])
        return GridSearch({"lr": rates}, self.seeds, self._maximize, extend)

    def for_length(self, winner: Setting, ratio: float) -> "GridSearch":
        return self._around(winner["lr"]) if "lr" in winner else GridSearch({}, 1, False, extend=False)

    def _around(self, rate: float) -> "GridSearch":
        """On the same grid, so that no length is tuned more finely than another."""
        rates = sorted({value for value in self.axes["lr"].values if value > 0})
        if not self._extend or len(rates) < 2:
            return GridSearch({"lr": self.axes["lr"]}, self.seeds, self._maximize, extend=False)
        return self._three_rates(rate, (rates[-1] / rates[0]) ** (1 / (len(rates) - 1)), extend=True)

    def _extension(self) -> list[Setting]:
        if not (self._extensions_left and self.tried and (side := self.edge(self._rate))):
            return []
        self._extensions_left -= 1
        outer, inner = self._values(self._rate)[::-side][:2]
        return [setting for setting in self._beyond(outer, inner, side) if repr(setting) not in self.left_out]

    def ask(self, answer: list[list[float]]) -> list[Candidate]:
        if len(self._first) == 1:
            return self._settle_on(self._first[0])
        settings, self._has_begun = self._extension() if self._has_begun else self._first, True
        return [(setting, range(self.seeds)) for setting in settings]


class SobolSearch(GridSearch):
    """Quasi-random points in place of the grid. An extension moves only the best one's learning rate."""

    def __init__(self, axes: dict[str, Axis], seeds: int, maximize: bool, extend: bool, count: int) -> None:
        self._count = count
        super().__init__(axes, seeds, maximize, extend)

    def _points(self) -> Iterable[Setting]:
        points = sobol_points(len(self.axes), self._count, seed=0)
        return [{name: axis.at(u) for (name, axis), u in zip(self.axes.items(), point)} for point in points]

    def _beyond(self, outer: float, inner: float, side: int) -> list[Setting]:
        return [self.best() | {self._rate: rounded(outer * _DEFAULT_RATIO**side)}]

    def _extension_size(self) -> int:
        return 1

    def _around(self, rate: float) -> GridSearch:
        return self._three_rates(rate, FINE_RATIO, self._extend)
