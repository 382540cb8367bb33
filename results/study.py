"""The suite as last run in a folder, joined with its stored trials."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from psgd_bench.results.records import AXES, Outcome, Pairing, Point, Trial
from psgd_bench.results.store import Store, StoreError

# The three ways of counting cost.
COSTS = ("steps", "evaluations", "seconds")


def cost(point: Point, axis: str) -> float | None:
    if axis == "evaluations":
        return point["gradients"] + point["hvps"]
    return point["step" if axis == "steps" else axis]


@dataclass
class Run:
    """A stored trial. Its curve is read when asked for, and not kept."""

    key: str
    trial: Trial
    outcome: Outcome
    store: Store

    def curve(self) -> list[Point]:
        return self.store.curve(self.key)


@dataclass
class Cell:
    """One contestant on one problem."""

    pairing: Pairing
    tune: list[Run]
    final: list[Run]

    @property
    def label(self) -> str:
        return self.pairing.optimizer

    @cached_property
    def scores(self) -> list[float]:
        """Of the final seeds, with infinity for those that have none."""
        return [run.outcome.rank_score for run in self.final]

    @cached_property
    def median(self) -> float:
        return statistics.median(self.scores) if self.scores else math.inf

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The median of each metric at the last step. Empty if a seed has no score, as no average may drop it."""
        if not self.final or math.inf in self.scores:
            return {}
        ends = [run.curve()[-1] for run in self.final]
        names = [name for name in ends[0] if name not in AXES and all(end.get(name) is not None for end in ends)]
        return {name: statistics.median(end[name] for end in ends) for name in names}

    def count(self, *statuses: str) -> int:
        return sum(run.outcome.status in statuses for run in self.final)

    def typical(self, field: str) -> float | None:
        """The median of an outcome's field over the final seeds that ran to the end."""
        values = [getattr(run.outcome, field) for run in self.final if run.outcome.status == "ok"]
        return statistics.median(values) if values and None not in values else None


class Study:
    def __init__(self, store: Store) -> None:
        manifest = store.manifest()
        if manifest is None:
            raise StoreError(f"no suite has been run in {store.folder}")
        self.store, self.manifest = store, manifest
        keys = [key for pairing in manifest.pairings for key in pairing.tune + pairing.final]
        trials, outcomes = store.trials(keys), store.outcomes(keys)

        def stored(keys: list[str]) -> list[Run]:
            return [Run(key, trials[key], outcomes[key], store) for key in keys if key in trials]

        self.cells = [Cell(p, stored(p.tune), stored(p.final)) for p in manifest.pairings if not p.skipped]
        self.skipped = [pairing for pairing in manifest.pairings if pairing.skipped]
        self.contestants = list(dict.fromkeys(pairing.optimizer for pairing in manifest.pairings))
        # For each problem that has results, its cells from best to worst.
        self.ranked: dict[str, list[Cell]] = {}
        for cell in self.cells:
            if cell.final:
                self.ranked.setdefault(cell.pairing.problem, []).append(cell)
        for cells in self.ranked.values():
            cells.sort(key=standing)

    def runs(self) -> Iterator[tuple[Cell, Run]]:
        return ((cell, run) for cell in self.cells for run in cell.tune + cell.final)

    def leagues(self, problem: str) -> list[list[Cell]]:
        """The ranked cells, in sets whose scores mean the same. Each criterion has its own preconditioner error."""
        cells, sets = self.ranked[problem], defaultdict(list)
        for cell in cells:
            sets["whiten_grad" in cell.final[0].trial.options].append(cell)
        return [sets[key] for key in sorted(sets)] if self.metric(problem) == "precond_error" else [cells]

    def metric(self, problem: str) -> str:
        names = (run.outcome.metric for cell in self.ranked[problem] for run in cell.final)
        return next(filter(None, names), "score")


def standing(cell: Cell) -> tuple[float, int]:
    return cell.median, cell.scores.count(math.inf)
