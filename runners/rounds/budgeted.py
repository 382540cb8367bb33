"""A search that spends an exact number of trials: on a short list, on Optuna's proposals, and on its leaders' seeds.

A poor trial isn't pruned, as a score in mid-schedule says little.
"""

import itertools
import math
import random
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from psgd_bench.runners.optimizers.axes import Axis, Setting, consistent, grid, magnitude
from psgd_bench.runners.optimizers.spaces import meaning
from psgd_bench.runners.planning.plan import Question
from psgd_bench.runners.rounds.searches import FINE_RATIO, Candidate, Search, distinct, sobol_points

# The sizes of rounds don't depend on the budget, so a larger one continues a smaller one's search.
_FIRST_ROUND = 7
# Enough for a stack to pay. Once many settings are known, a round is an eighth of them.
_ROUND, _ROUND_SHARE = 3, 8
# How far a proposal may be from the best setting, if each range is 1 long. With few points, it would be in a corner.
_REACH = 0.2
# The share of its range over which the first round varies a setting that isn't in the list.
_SPREAD = 0.6
# One trial in this many is kept for the leaders' further seeds, of which no more than these lead.
_CONFIRMING_SHARE, _LEADERS = 5, 3
# A best value this near an end of its range is on the edge. The range then grows by this share, this often at most.
_EDGE, _WIDENING, _MAX_WIDENINGS = 0.02, 0.3, 3
# At another length, it has half the trials but no fewer than these.
_FEWEST_FOR_A_LENGTH = 8
# With fewer settings than this for each dimension, a verdict may be on the search more than on the optimizer.
_THIN = 1.1
# It gives up looking for a new point after this many draws, or this many invalid ones for each valid one it may try.
_DRAWS, _INVALID_SHARE = 10_000, 4


def _badness(scores: list[float]) -> list[float]:
    """d/(d + s) for a score that is d behind the best, so that no blow-up flattens the rest.

    s is the d of the 80th percentile: a smaller one bends ordinary scores into a spike at the best. A divergence
    counts as the worst finite score, because a sampler that has to fit a cliff trusts nothing near it.
    """
    finite = sorted(score for score in scores if score < math.inf)
    best, worst = finite[0], finite[-1]
    if best == worst:
        return [float(score > best) for score in scores]
    scores = [min(score, worst) for score in scores]
    usual = finite[int(0.8 * (len(finite) - 1))]
    if best >= 0 and statistics.median(finite) > 10 * best:  # Decades are what counts.
        smallest = min(score for score in finite if score > 0) / 2
        best, usual, worst, *scores = (math.log(max(score, smallest)) for score in (best, usual, worst, *scores))
    scale = usual - best or worst - best
    return [round((score - best) / (score - best + scale), 6) for score in scores]


def _in_order(axis: Axis) -> Axis:
    if axis.scale:
        return axis
    values = list({repr(value): value for value in axis.values}.values())
    return replace(axis, values=sorted(values, key=lambda value: magnitude(value) or 0) if axis.is_ordered else values)


def _at_length(name: str, value: object, ratio: float) -> object:
    """A decay acts over the same share of a longer run if it is weaker, and an average can remember for longer."""
    if not isinstance(value, float):
        return value
    if meaning(name) == "weight decay":
        return value / ratio
    return 1 - (1 - value) / ratio if meaning(name) in ("momentum", "second moment") and value < 1 else value


class BudgetSearch(Search):
    """`start` has the preset's values. `starts` are tried next, and are filled up with values around those."""

    extent = "range"
    _begins_at_a_winner = False

    def __init__(
        self,
        axes: dict[str, Axis],
        seeds: int,
        maximize: bool,
        budget: int,
        start: Setting,
        seed: int,
        starts: Sequence[Setting] = (),
    ) -> None:
        super().__init__({name: _in_order(axis) for name, axis in axes.items()}, seeds, maximize)
        self._budget, self._start, self._seed, self._starts = budget, start, seed, starts
        self._size = math.prod(axis.size for axis in self.axes.values())
        self._generator = random.Random(seed)
        self._first_round = min(_FIRST_ROUND, 1 + len(starts)) if starts else _FIRST_ROUND
        # How often each axis has been widened to each side, and the settings that will try the new parts.
        self._widenings: Counter[tuple[str, int]] = Counter()
        self._beyond: list[Setting] = []

    def trials(self) -> tuple[int, int]:
        return (self._budget, self._budget) if self._size > 1 else (0, 0)

    def for_length(self, winner: Setting, ratio: float) -> "BudgetSearch":
        def inside(setting: Setting) -> Setting:
            ranges = {name: axis for name, axis in self.axes.items() if axis.scale and setting[name] != winner[name]}
            return winner | {name: axis.near(axis.position(setting[name])) for name, axis in ranges.items()}

        starts = [inside({name: _at_length(name, value, ratio) for name, value in winner.items()})]
        if self._rate:
            starts += [
                inside(winner | {self._rate: winner[self._rate] * factor}) for factor in (1 / FINE_RATIO, FINE_RATIO)
            ]
        settings = max(min(_FEWEST_FOR_A_LENGTH, self._budget // self.seeds), self._budget // self.seeds // 2)
        search = BudgetSearch(self.axes, self.seeds, self._maximize, settings * self.seeds, winner, self._seed, starts)
        search._begins_at_a_winner = True
        return search

    @property
    def _left(self) -> int:
        return self._budget - sum(len(tried.outcomes) for tried in self.tried.values())

    @property
    def _kept_for_leaders(self) -> int:
        """It takes two to choose between. Settings that have several seeds from the start need none."""
        share = self._budget // _CONFIRMING_SHARE
        return max(2, share) if share and self.seeds == 1 else 0

    @property
    def _tries_everything(self) -> bool:
        return self._size * self.seeds <= self._budget

    def _round_size(self) -> int:
        if len(self.left_out) >= _INVALID_SHARE * self._budget and self.tried:
            return 0
        count = len(self.tried)
        size = self._first_round - count if count < self._first_round else max(_ROUND, count // _ROUND_SHARE)
        return max(0, min(size, (self._left - self._kept_for_leaders) // self.seeds))

    def _point(self, setting: Setting) -> list[float]:
        return [round(axis.position(setting[name]), 6) for name, axis in self.axes.items()]

    def _consistent(self, setting: Setting) -> Setting:
        return consistent(setting, self.axes, {})

    def _setting(self, point: Iterable[float]) -> Setting:
        return self._consistent({name: axis.near(u) for (name, axis), u in zip(self.axes.items(), point)})

    def _preset(self) -> Setting:
        """The preset's values as far as the axes allow, and the middle of the others."""

        def value(name: str, axis: Axis) -> object:
            preset = self._start.get(name)
            if axis.scale is None:
                return next((value for value in axis.values if name in self._start and value == preset), axis.at(0.5))
            if magnitude(preset) is None:
                return axis.near(0.5)
            return preset if 0 < axis.position(preset) < 1 else axis.near(axis.position(preset))

        return {name: value(name, axis) for name, axis in self.axes.items()}

    def _varied(self, name: str, preset: object, u: float) -> object:
        """Around the preset, for a setting that the list knows nothing of."""
        axis, half = self.axes[name], _SPREAD / 2
        return (
            axis.near(min(max(axis.position(preset), half), 1 - half) + _SPREAD * (u - 0.5))
            if axis.scale
            else axis.at(u)
        )

    def _opening(self) -> Iterator[Setting]:
        yield self._consistent(preset := self._preset())
        unlisted = [name for name in self.axes if not any(name in start for start in self._starts)]
        spread = sobol_points(len(unlisted), len(self._starts), self._seed) if unlisted and self._starts else []
        for index, start in enumerate(self._starts):
            varied = {
                name: self._varied(name, preset[name], spread[index][i]) for i, name in enumerate(unlisted) if index
            }
            yield self._consistent({name: (varied | start).get(name, value) for name, value in preset.items()})
        yield from map(self._setting, sobol_points(len(self.axes), _FIRST_ROUND, self._seed))

    def _anywhere(self) -> Iterator[Setting]:
        for _ in range(_DRAWS):
            yield self._setting(self._generator.random() for _ in self.axes)

    def _widen(self) -> None:
        """Wherever the best setting is on an edge. The next round tries it farther out."""
        best, moved = self.best(), {}
        for name, axis in self.axes.items():
            side = self._side_of_range(name, best[name]) if axis.may_widen and axis.scale else 0
            if side and self._widenings[name, side] < _MAX_WIDENINGS:
                self._widenings[name, side] += 1
                self.axes[name] = wider = axis.widened(side, _WIDENING)
                moved[name] = wider.near((wider.position(best[name]) + (side > 0)) / 2)
        self._beyond += [self._consistent(best | moved)] if moved else []

    def question(self) -> Question | None:
        if len(self.tried) < self._first_round or self._tries_everything or not (self.has_score and self._round_size()):
            return None
        self._widen()
        settings = [tried.setting for tried in self.tried.values()] + [each for each, _ in self.left_out.values()]
        scores = [math.inf if tried.lost else tried.score for tried in self.tried.values()]
        if min(scores) == math.inf:
            scores = [tried.score for tried in self.tried.values()]
        badness = _badness(scores + [math.inf] * len(self.left_out))
        axes = [(0 if axis.scale else len(axis.values), axis.is_ordered) for axis in self.axes.values()]
        told = list(zip(map(self._point, settings), badness))
        return Question(axes, told, self._round_size(), seed=self._seed * 10_007 + len(told))

    def _within_reach(self, point: list[float]) -> Setting:
        """On the way from the best setting to that point."""
        best = self._point(self.best())
        starts = [centre if axis.scale else u for axis, u, centre in zip(self.axes.values(), point, best)]
        share = _REACH / max(_REACH, math.dist(starts, point))
        return self._setting(start + share * (u - start) for start, u in zip(starts, point))

    def _new_settings(self, answer: list[list[float]]) -> list[Setting]:
        if self._tries_everything:
            return list(
                filter(self._is_new, grid({name: Axis(axis.every_value()) for name, axis in self.axes.items()}))
            )
        proposed = self._opening() if len(self.tried) < self._first_round else map(self._within_reach, answer)
        found: list[Setting] = []
        for setting in filter(self._is_new, itertools.chain(self._beyond, proposed, self._anywhere())):
            if len(found) == self._round_size():
                break
            found = distinct([*found, setting])
        return found

    def _leaders(self) -> list[Candidate]:
        """Each gets its next seed. No round leaves a single trial over, which would decide nothing."""
        count = _LEADERS - 1 if self._left == _LEADERS + 1 else min(_LEADERS, self._left)
        leaders = sorted(self.tried.values(), key=lambda tried: tried.standing)[:count]
        return [(tried.setting, range(len(tried.outcomes), len(tried.outcomes) + 1)) for tried in leaders]

    def ask(self, answer: list[list[float]]) -> list[Candidate]:
        if self._size == 1:
            return self._settle_on(next(grid(self.axes)))
        if not self._left:
            return []
        return [(setting, range(self.seeds)) for setting in self._new_settings(answer)] or self._leaders()

    def _side_of_range(self, name: str, value: object) -> int:
        axis = self.axes[name]
        side = (axis.position(value) >= 1 - _EDGE) - (axis.position(value) <= _EDGE)
        return 0 if side and axis.is_limit(axis.values[-1 if side > 0 else 0]) else side

    def _side(self, name: str, value: object) -> int:
        """A range that has been widened ends where the tried values do."""
        axis, outermost = self.axes[name], super()._side(name, value)
        if axis.scale is None:
            return (value == axis.values[-1]) - (value == axis.values[0])
        return outermost if self._widenings[name, outermost] else self._side_of_range(name, value)

    def _extent_of(self, name: str) -> str:
        return self.extent if self.axes[name].scale else "listed values"

    def cautions(self) -> list[str]:
        settings, dimensions = (self._budget - self._kept_for_leaders) // self.seeds, len(self.axes)
        is_thin = not self._tries_everything and dimensions > 1 and settings < _THIN * dimensions
        thin = f"{self._budget} trials are too few to tune {dimensions} settings; raise the budget"
        return super().cautions() + [thin] * (is_thin and not self._begins_at_a_winner)
