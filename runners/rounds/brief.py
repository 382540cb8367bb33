"""A short search from a setting that has won elsewhere: along its learning rate, and then its weight decay.

It isn't bound to the ranges under `tune`. It moves no other setting, so on a ladder it can fall short of a full search
by enough to pass for a trend.
"""

import math
from collections.abc import Iterator

import numpy as np

from psgd_bench.results.storage.records import OF_GROUP
from psgd_bench.runners.optimizers.axes import Axis, Setting, magnitude, rounded
from psgd_bench.runners.optimizers.spaces import meaning
from psgd_bench.runners.rounds.searches import Candidate, Search, Tried

# The first rates are this far apart. Each step past the ends is the square of the last, up to the longest.
_STEP, _LONGEST_STEP = 2.0, 16.0
# Rates nearer than this tell the same, and the best one may lie anywhere between two that are farther than this.
_NEAR, _FAR = 1.15, 2.1
# A search goes no farther from its start for an end that doesn't lead.
_REACH = 1000
# The share of its range by which the decay moves, and the gain over which a move leaves its best value in doubt.
_DECAY_STEP, _TELLING_GAIN = 0.3, 0.01
FIRST_SETTINGS = 3


def tunable(axes: dict[str, Axis], meant: str) -> str | None:
    """The first of the axes with that meaning. A group's own comes after the whole optimizer's."""
    names = [name for name, axis in axes.items() if meaning(name.partition(OF_GROUP)[0]) == meant]
    names = [name for name in names if axes[name].is_ordered and axes[name].size > 1]
    return min(names, key=lambda name: (OF_GROUP in name, name != "lr"), default=None)


class BriefSearch(Search):
    """It tries `settings` settings. An ablation's stops once it has bracketed the rate.

    That is told the full optimizer's score as `to_beat`, on the scale of `merit`.
    """

    extent = "search"

    def __init__(
        self, axes: dict[str, Axis], seeds: int, maximize: bool, start: Setting, settings: int, to_beat: float | None
    ) -> None:
        """`axes` are the rate's, the decay's or both."""
        super().__init__(axes, seeds, maximize)
        self._start, self._settings, self._to_beat = {name: start[name] for name in axes}, settings, to_beat
        self._rate, self._decay = tunable(axes, "lr") or "", tunable(axes, "weight decay")

    def trials(self) -> tuple[int, int]:
        least = self._settings if self._to_beat is None else FIRST_SETTINGS
        return (least * self.seeds, self._settings * self.seeds) if self.axes else (0, 0)

    def for_length(self, winner: Setting, ratio: float) -> "BriefSearch":
        decay = {self._decay: rounded(winner[self._decay] / ratio, 3)} if self._decay else {}
        return BriefSearch(self.axes, self.seeds, self._maximize, winner | decay, self._settings, self._to_beat)

    def _along_the_rate(self) -> list[Tried]:
        """Those with the first decay, from the lowest rate."""
        decay = self._decay or ""
        line = [tried for tried in self.tried.values() if tried.setting.get(decay) == self._start.get(decay)]
        return sorted(line, key=lambda tried: tried.setting[self._rate])

    def _at(self, rate: float) -> Setting:
        return self._start | {self._rate: rounded(rate, 3)}

    def _open_ends(self, line: list[Tried], best: Tried) -> list[int]:
        """An end that leads; and for an ablation, one that trails by less than the best trails the full optimizer.

        Far from the right rate, scores are flat or noisy, and any of them may pass for an optimum.
        """

        def is_open(end: Tried) -> bool:
            is_in_reach = 1 / _REACH < end.setting[self._rate] / self._start[self._rate] < _REACH
            deficit = -math.inf if self._to_beat is None else best.score - self._to_beat
            return end is best or (is_in_reach and not end.lost and end.score - best.score < deficit)

        return sorted((end for end in (0, -1) if is_open(line[end])), key=lambda end: line[end].standing)

    def _between(self, three: list[Tried]) -> Iterator[Setting]:
        """The lowest point of their parabola, once; and the middle of any wide gap."""
        logs = np.log([tried.setting[self._rate] for tried in three])
        scores, gaps = [math.inf if tried.lost else tried.score for tried in three], np.diff(logs)
        middles = (logs[:-1] + logs[1:]) / 2
        if gaps.min() > 0.99 * math.log(_STEP):
            has_vertex = math.isfinite(sum(scores)) and (fit := np.polyfit(logs, scores, 2))[0] > 0
            lowest = -fit[1] / (2 * fit[0]) if has_vertex else middles[int(scores[2] == math.inf)]
            if abs(lowest - logs[1]) > math.log(_NEAR):
                yield self._at(math.exp(lowest))
        if gaps.max() > math.log(_FAR):
            yield self._at(math.exp(middles[gaps.argmax()]))

    def _next_rates(self) -> Iterator[Setting]:
        line = self._along_the_rate() if self._rate and self.tried else []
        rates = [tried.setting[self._rate] for tried in line]
        if len(line) < FIRST_SETTINGS or self.best()[self._rate] not in rates:
            return
        place = rates.index(self.best()[self._rate])
        for end in self._open_ends(line, line[place]):
            outer, inner = rates[:2] if end == 0 else rates[:-3:-1]
            is_first = len(line) == FIRST_SETTINGS and line[end] is line[place]
            yield self._at(
                outer * min(max((outer / inner) ** (1 if is_first else 2), 1 / _LONGEST_STEP), _LONGEST_STEP)
            )
        if 0 < place < len(line) - 1:
            yield from self._between(line[place - 1 : place + 2])

    def _other_decays(self) -> Iterator[Setting]:
        """On from the best one if that has moved, and at first towards the middle of its range."""
        if not self._decay:
            return
        best, first = (self.best() if self.tried else self._start), self._start[self._decay]
        axis, own = self.axes[self._decay], best[self._decay]
        if axis.scale is None:
            values = sorted(axis.values, key=lambda value: abs(value - own))
        else:
            axis = axis.including(own)
            way = np.sign(own - first) or (1 if axis.position(own) < 0.5 else -1)
            places = (axis.position(own) + way * share * _DECAY_STEP for share in (1, -1, 2, -2, 0.5, -0.5))
            values = [axis.near(min(max(place, 0), 1)) for place in places]
        yield from (best | {self._decay: value} for value in values)

    def _spare_rates(self) -> Iterator[Setting]:
        best = self.best()
        for share in (sign * 2.0**-halvings for halvings in range(1, 5) for sign in (-1, 1) if self._rate):
            yield best | {self._rate: rounded(best[self._rate] * _STEP**share, 3)}

    def _proposals(self) -> Iterator[Setting]:
        yield from self._next_rates()
        if self._to_beat is None:
            yield from self._other_decays()
            yield from self._spare_rates()

    def ask(self, answer: list[list[float]]) -> list[Candidate]:
        if not self.axes:
            return self._settle_on({})
        rate = self._start.get(self._rate)
        first = [self._start, *(self._at(rate * factor) for factor in (1 / _STEP, _STEP) if rate)]
        settings = list(filter(self._is_new, first))
        if not settings and self.tried and len(self.tried) < self._settings and not self.has_failed:
            settings = list(filter(self._is_new, self._proposals()))[:1]
        return [(setting, range(self.seeds)) for setting in settings]

    def edge(self, name: str) -> int:
        """The decay gets a trial or two, so it nearly always ends on an edge. That counts only if moving it paid."""
        if name == self._decay and self.has_score:
            scores = {tried.setting[name]: tried.score for tried in sorted(self.tried.values(), key=lambda t: -t.score)}
            first, best = scores.get(self._start[name], math.inf), scores[self.best()[name]]
            if first - best <= _TELLING_GAIN * abs(best):
                return 0
        return super().edge(name) if magnitude(self.best()[name]) is not None else 0

    def notes(self) -> list[str]:
        is_cut_short = self._to_beat is not None and self.has_score and any(map(self._is_new, self._next_rates()))
        cut_short = "its search ended before it had found its best rate, so it may do better than this"
        return super().notes() + ([cut_short] if is_cut_short else [])
