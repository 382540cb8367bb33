"""A search that spends an exact number of trials: the preset and a spread of points, and then Optuna's proposals."""

import itertools
import math
import random
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import replace

from psgd_bench.runners.optimizers.axes import Axis, Setting, grid, magnitude
from psgd_bench.runners.planning.plan import Question
from psgd_bench.runners.rounds.searches import Candidate, Search, distinct, sobol_points

# The sizes of rounds don't depend on the budget, so a larger one continues a smaller one's search.
_FIRST_ROUND = 8
# Enough for a stack to pay. Once many settings are known, a round is an eighth of them.
_ROUND, _ROUND_SHARE = 4, 8
# How far along its axis the learning rate is moved to each side of the preset.
_BRACKET = 0.25
# A best value this near an end of its range is on the edge.
_EDGE = 0.02
# With fewer settings than this for each dimension, a verdict may be on the search more than on the optimizer.
_THIN, _ADVISED = 6, 32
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


class BudgetSearch(Search):
    """It stays inside its axes. If those run out of points, the rest of the budget is more seeds for the leaders."""

    extent = "range"

    def __init__(
        self, axes: dict[str, Axis], seeds: int, maximize: bool, budget: int, start: Setting, seed: int
    ) -> None:
        super().__init__({name: _in_order(axis) for name, axis in axes.items()}, seeds, maximize)
        self._budget, self._start, self._seed = budget, start, seed
        self._size = math.prod(axis.size for axis in self.axes.values())
        self._generator = random.Random(seed)

    def trials(self) -> tuple[int, int]:
        return (self._budget, self._budget) if self._size > 1 else (0, 0)

    @property
    def _left(self) -> int:
        return self._budget - sum(len(tried.outcomes) for tried in self.tried.values())

    @property
    def _tries_everything(self) -> bool:
        return self._size * self.seeds <= self._budget

    def _round_size(self) -> int:
        if len(self.left_out) >= _INVALID_SHARE * self._budget and self.tried:
            return 0
        count = len(self.tried)
        size = _FIRST_ROUND - count if count < _FIRST_ROUND else max(_ROUND, count // _ROUND_SHARE)
        return min(size, self._left // self.seeds)

    def _point(self, setting: Setting) -> list[float]:
        return [round(axis.position(setting[name]), 6) for name, axis in self.axes.items()]

    def _setting(self, point: Iterable[float]) -> Setting:
        setting = {name: axis.near(u) for (name, axis), u in zip(self.axes.items(), point)}
        return setting | {name: axis.values[0] for name, axis in self.axes.items() if setting.get(axis.needs) == 0}

    def _preset(self) -> Setting:
        """The preset's values as far as the axes allow, and the middle of the others and of the learning rate's."""

        def value(name: str, axis: Axis) -> object:
            preset = self._start.get(name)
            if axis.scale is None:
                return next((value for value in axis.values if name in self._start and value == preset), axis.at(0.5))
            if magnitude(preset) is None:
                return axis.near(0.5)
            return preset if 0 < axis.position(preset) < 1 else axis.near(axis.position(preset))

        return {name: value(name, axis) for name, axis in self.axes.items()}

    def _opening(self) -> Iterator[Setting]:
        yield (preset := self._preset())
        for shift in (-_BRACKET, _BRACKET) if "lr" in self.axes else ():
            yield preset | {"lr": self.axes["lr"].near(0.5 + shift)}
        yield from map(self._setting, sobol_points(len(self.axes), _FIRST_ROUND, self._seed))

    def _anywhere(self) -> Iterator[Setting]:
        for _ in range(_DRAWS):
            yield self._setting(self._generator.random() for _ in self.axes)

    def question(self) -> Question | None:
        if len(self.tried) < _FIRST_ROUND or self._tries_everything or not (self.has_score and self._round_size()):
            return None
        settings = [tried.setting for tried in self.tried.values()] + [each for each, _ in self.left_out.values()]
        scores = [math.inf if tried.lost else tried.score for tried in self.tried.values()]
        if min(scores) == math.inf:
            scores = [tried.score for tried in self.tried.values()]
        badness = _badness(scores + [math.inf] * len(self.left_out))
        axes = [(0 if axis.scale else len(axis.values), axis.is_ordered) for axis in self.axes.values()]
        told = list(zip(map(self._point, settings), badness))
        return Question(axes, told, self._round_size(), seed=self._seed * 10_007 + len(told))

    def _is_new(self, setting: Setting) -> bool:
        return repr(setting) not in self.tried and repr(setting) not in self.left_out

    def _new_settings(self, answer: list[list[float]]) -> list[Setting]:
        if self._tries_everything:
            return list(
                filter(self._is_new, grid({name: Axis(axis.every_value()) for name, axis in self.axes.items()}))
            )
        proposed = self._opening() if len(self.tried) < _FIRST_ROUND else map(self._setting, answer)
        found: list[Setting] = []
        for setting in filter(self._is_new, itertools.chain(proposed, self._anywhere())):
            if len(found) == self._round_size():
                break
            found = distinct([*found, setting])
        return found

    def ask(self, answer: list[list[float]]) -> list[Candidate]:
        if self._size == 1:
            return self._settle_on(next(grid(self.axes)))
        if not self._left:
            return []
        if settings := self._new_settings(answer):
            return [(setting, range(self.seeds)) for setting in settings]
        leaders = sorted(self.tried.values(), key=lambda tried: tried.standing)[: self._left]
        return [(tried.setting, range(len(tried.outcomes), len(tried.outcomes) + 1)) for tried in leaders]

    def _side(self, name: str, value: object) -> int:
        axis = self.axes[name]
        if axis.scale is None:
            return (value == axis.values[-1]) - (value == axis.values[0])
        side = (axis.position(value) >= 1 - _EDGE) - (axis.position(value) <= _EDGE)
        return 0 if side and axis.is_limit(axis.values[-1 if side > 0 else 0]) else side

    def cautions(self) -> list[str]:
        settings, dimensions = len(self.tried), len(self.axes)
        is_thin = not self._tries_everything and dimensions > 1 and settings < min(_ADVISED, _THIN * dimensions)
        thin = f"{settings} settings are few for a search over {dimensions} dimensions; {_ADVISED} are advised"
        return super().cautions() + [thin] * is_thin
