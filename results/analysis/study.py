"""The suite as last run in a folder, joined with its stored trials."""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

from psgd_bench.results.analysis.diagnostics import is_diagnostic
from psgd_bench.results.analysis.direction import by_name, sign
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.storage.migrations import add_directions
from psgd_bench.results.storage.records import AXES, Design, Entry, Outcome, Point, Trial
from psgd_bench.results.storage.store import Store, StoredTrial

# The three ways of counting cost.
COSTS = ("steps", "evaluations", "seconds")


def cost(point: Point, axis: str) -> float | None:
    if axis == "evaluations":
        return point["gradients"] + point["hvps"]
    return point["step" if axis == "steps" else axis]


def scored_index(trial: Trial, outcome: Outcome, points: list[Point]) -> int:
    """The place of the evaluation that gave the score: the last, or the first that was the best."""
    if trial.select == "last" or outcome.status != "ok":
        return -1
    return next((i for i, x in enumerate(points) if x["step"] and x.get(outcome.metric or "") == outcome.score), -1)


def scored_metrics(trial: Trial, outcome: Outcome, points: list[Point]) -> dict[str, Any]:
    """Those of that evaluation, without its diagnostics."""
    point = points[scored_index(trial, outcome, points)]
    return {name: x for name, x in point.items() if not (name in AXES or (trial.diagnostics and is_diagnostic(name)))}


@dataclass
class ScoredEntry(Entry):
    """An entry with those of its trials that are stored."""

    tune: list[StoredTrial] = field(default_factory=list)
    final: list[StoredTrial] = field(default_factory=list)
    speedup: list[StoredTrial] = field(default_factory=list)
    maximize: bool = False

    @property
    def setting(self) -> dict[str, Any]:
        """The tuned values. With repeats, they are the first search's."""
        return {name: self.final[0].trial.setting(name) for name in self.tuned} if self.final else {}

    @property
    def steps(self) -> int:
        return self.final[0].trial.steps

    def by_search(self) -> list[list[StoredTrial]]:
        """The tuning trials of each repeat, in the order that they were asked for."""
        ids, stored = iter(self.tune_ids), {run.id: run for run in self.tune}
        searches = [list(itertools.islice(ids, count)) for count in self.searches or [len(self.tune_ids)]]
        return [[stored[name] for name in names if name in stored] for names in searches]

    @cached_property
    def scores(self) -> list[float]:
        """Of the final seeds, with the worst infinity for those that have none."""
        return [run.outcome.rank_score(self.maximize) for run in self.final]

    @cached_property
    def median(self) -> float:
        return statistics.median(self.scores) if self.scores else sign(self.maximize) * math.inf

    @cached_property
    def metrics(self) -> dict[str, float]:
        """The median of each metric where the score was taken. Empty if a seed has none, as no average may drop it."""
        if not self.final or any(map(math.isinf, self.scores)):
            return {}
        ends = [scored_metrics(run.trial, run.outcome, run.curve()) for run in self.final]
        names = [name for name in ends[0] if all(end.get(name) is not None for end in ends)]
        return {name: statistics.median(end[name] for end in ends) for name in names}

    def count(self, *statuses: str) -> int:
        return sum(run.outcome.status in statuses for run in self.final)

    def typical(self, field: str) -> float | None:
        """The median of an outcome's field over the final seeds that ran to the end."""
        values = [getattr(run.outcome, field) for run in self.final if run.outcome.status == "ok"]
        return statistics.median(values) if values and None not in values else None


class _HasCriterion(Protocol):
    criterion: str | None


Member = TypeVar("Member", bound=_HasCriterion)


def in_leagues(members: list[Member], metric: str) -> list[list[Member]]:
    """Sets whose scores mean the same. Each criterion has its own preconditioner error."""
    if metric != "precond_error":
        return [members]
    by_criterion = defaultdict(list)
    for member in members:
        by_criterion[member.criterion == "whitening"].append(member)
    return [by_criterion[key] for key in sorted(by_criterion)]


class Study:
    def __init__(self, store: Store) -> None:
        manifest = store.manifest()
        if manifest is None:
            hint = ", which holds only checks; `psgd-bench history` shows those" * bool(store.checks())
            raise StoreError(f"no suite has been run in {store.folder}{hint}")
        self.store, self.manifest = store, manifest
        trials = store.trials(name for e in manifest.entries for name in e.tune_ids + e.final_ids + e.speedup_ids)

        def stored(ids: list[str]) -> list[StoredTrial]:
            return [trials[name] for name in ids if name in trials]

        self.entries = [
            ScoredEntry(
                **vars(entry),
                tune=stored(entry.tune_ids),
                final=stored(entry.final_ids),
                speedup=stored(entry.speedup_ids),
            )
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
        outcomes: dict[str, list[Outcome]] = {entry.problem: [] for entry in self.entries}
        for entry in self.entries:
            outcomes[entry.problem] += (run.outcome for run in entry.final + entry.tune)
        add_directions(manifest, outcomes, by_name)
        self.maximize = {name: bool(manifest.maximize[name]) for name in outcomes}
        for entry in self.entries:
            entry.maximize = self.maximize[entry.problem]
            for runs in (entry.tune, entry.final, entry.speedup):
                runs[:] = [run.judge(entry.maximize) for run in runs]
        for entries in self.ranked.values():
            entries.sort(key=standing)

    def design(self, problem: str) -> Design:
        return self.manifest.designs.get(problem) or Design()

    def reference(self, problem: str) -> ScoredEntry | None:
        """None also if it has no results there."""
        return next((e for e in self.ranked.get(problem, []) if e.label == self.design(problem).reference), None)

    def failed(self, problem: str) -> list[ScoredEntry]:
        """The entries whose searches gave no setting. They have no final trials, so they aren't among the ranked."""
        return [entry for entry in self.entries if entry.failed and entry.problem == problem]

    def runs(self) -> Iterator[tuple[ScoredEntry, StoredTrial]]:
        return ((entry, run) for entry in self.entries for run in entry.tune + entry.final + entry.speedup)

    def outcomes(self, problem: str) -> Iterator[Outcome]:
        return (run.outcome for entry in self.ranked[problem] for run in entry.final + entry.tune)

    def environment(self) -> dict[str, Any]:
        """The versions, and the machines that the trials ran on."""
        machines = dict.fromkeys(run.outcome.machine for _, run in self.runs() if run.outcome.machine)
        return self.manifest.environment | ({"trials ran on": "; ".join(map(str, machines))} if machines else {})

    def leagues(self, problem: str) -> list[list[ScoredEntry]]:
        return in_leagues(self.ranked[problem], self.metric(problem))

    def metric(self, problem: str) -> str:
        names = (run.outcome.metric for entry in self.ranked[problem] for run in entry.final)
        return next(filter(None, names), "score")


def standing(entry: ScoredEntry) -> tuple[float, int]:
    return sign(entry.maximize) * entry.median, sum(map(math.isinf, entry.scores))
