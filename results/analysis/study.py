"""The suite as last run in a folder, joined with its stored trials."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from psgd_bench.results.analysis.direction import is_maximised, sign
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.storage.records import AXES, Entry, Outcome, Point
from psgd_bench.results.storage.store import Store, StoredTrial

# The three ways of counting cost.
COSTS = ("steps", "evaluations", "seconds")


def cost(point: Point, axis: str) -> float | None:
    if axis == "evaluations":
        return point["gradients"] + point["hvps"]
    return point["step" if axis == "steps" else axis]


@dataclass
class ScoredEntry(Entry):
    """An entry with those of its trials that are stored."""

    tune: list[StoredTrial] = field(default_factory=list)
    final: list[StoredTrial] = field(default_factory=list)
    maximize: bool = False

    @cached_property
    def scores(self) -> list[float]:
        """Of the final seeds, with the worst infinity for those that have none."""
        return [run.outcome.rank_score(self.maximize) for run in self.final]

    @cached_property
    def median(self) -> float:
        return statistics.median(self.scores) if self.scores else sign(self.maximize) * math.inf

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The median of each metric at the last step. Empty if a seed has no score, as no average may drop it."""
        if not self.final or any(map(math.isinf, self.scores)):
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
        trials = store.trials(name for entry in manifest.entries for name in entry.tune_ids + entry.final_ids)

        def stored(ids: list[str]) -> list[StoredTrial]:
            return [trials[name] for name in ids if name in trials]

        self.entries = [
            ScoredEntry(**vars(entry), tune=stored(entry.tune_ids), final=stored(entry.final_ids))
            for entry in manifest.entries
            if not entry.skipped
        ]
        self.skipped = [entry for entry in manifest.entries if entry.skipped]
        self.contestants = list(dict.fromkeys(entry.label for entry in manifest.entries))
        # For each problem that has results, its entries from best to worst.
        self.ranked: dict[str, list[ScoredEntry]] = {}
        for entry in self.entries:
            if entry.final:
                self.ranked.setdefault(entry.problem, []).append(entry)
        self.maximize = {
            problem: is_maximised(manifest.maximize.get(problem), self.outcomes(problem)) for problem in self.ranked
        }
        for problem, entries in self.ranked.items():
            for entry in entries:
                entry.maximize = self.maximize[problem]
            entries.sort(key=standing)

    def runs(self) -> Iterator[tuple[ScoredEntry, StoredTrial]]:
        return ((entry, run) for entry in self.entries for run in entry.tune + entry.final)

    def outcomes(self, problem: str) -> Iterator[Outcome]:
        return (run.outcome for entry in self.ranked[problem] for run in entry.final + entry.tune)

    def environment(self) -> dict[str, Any]:
        """The versions, and the machines that the trials ran on."""
        machines = dict.fromkeys(run.outcome.machine for _, run in self.runs() if run.outcome.machine)
        return self.manifest.environment | ({"trials ran on": "; ".join(map(str, machines))} if machines else {})

    def leagues(self, problem: str) -> list[list[ScoredEntry]]:
        """The ranked entries, in sets whose scores mean the same. Each criterion has its own preconditioner error."""
        if self.metric(problem) != "precond_error":
            return [self.ranked[problem]]
        by_criterion = defaultdict(list)
        for entry in self.ranked[problem]:
            by_criterion[entry.criterion == "whitening"].append(entry)
        return [by_criterion[key] for key in sorted(by_criterion)]

    def metric(self, problem: str) -> str:
        names = (run.outcome.metric for entry in self.ranked[problem] for run in entry.final)
        return next(filter(None, names), "score")


def standing(entry: ScoredEntry) -> tuple[float, int]:
    return sign(entry.maximize) * entry.median, sum(map(math.isinf, entry.scores))
