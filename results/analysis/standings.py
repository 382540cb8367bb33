"""Who leads, and what has failed, among the trials that have ended so far."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from psgd_bench.results.analysis.direction import sign
from psgd_bench.results.analysis.study import in_leagues
from psgd_bench.results.storage.records import Outcome, Trial
from psgd_bench.results.storage.status import Failure, Leader, Status

_LEADERS, _FAILURES = 3, 5
_MAX_ERROR = 300  # characters


@dataclass
class Standing:
    """One contestant on one problem."""

    problem: str
    label: str
    criterion: str | None
    maximize: bool
    ended: list[tuple[Trial, Outcome]]

    def scores(self, phase: str, maximize: bool) -> list[float]:
        return [outcome.judged(maximize).rank_score(maximize) for trial, outcome in self.ended if trial.phase == phase]


def _leaders(league: list[Standing], metric: str, maximize: bool) -> Iterator[Leader]:
    """By final seeds once everyone who will get any has one: the two kinds of score can't be compared."""
    tuning, final = ({each.label: each.scores(phase, maximize) for each in league} for phase in ("tune", "final"))
    is_final = all(final[label] for label, scores in tuning.items() if any(map(math.isfinite, scores)))
    scores, way = final if is_final else tuning, sign(maximize)
    summary = statistics.median if is_final else max if maximize else min
    found = {label: score for label, each in scores.items() if each and math.isfinite(score := summary(each))}
    for label in sorted(found, key=lambda label: way * found[label])[:_LEADERS]:
        rank = 1 + sum(way * other < way * found[label] for other in found.values())
        yield Leader(
            league[0].problem, label, rank, found[label], metric, "final" if is_final else "tune", len(scores[label])
        )


def add_standings(status: Status, standings: list[Standing]) -> None:
    problems: dict[str, list[Standing]] = {}
    for each in standings:
        problems.setdefault(each.problem, []).append(each)
    failures: dict[tuple[str, str], Failure] = {}
    for members in problems.values():
        outcomes = [outcome for each in members for _, outcome in each.ended]
        maximize = members[0].maximize
        metric = next((outcome.metric for outcome in outcomes if outcome.metric), "score")
        status.leaders += (
            found for league in in_leagues(members, metric) for found in _leaders(league, metric, maximize)
        )
        status.trials_done += len(outcomes)
        status.diverged += sum(outcome.judged(maximize).status == "diverged" for outcome in outcomes)
    for each in standings:
        for trial, outcome in (item for item in each.ended if not item[1].finished):
            error = (outcome.error or outcome.status).strip().rpartition("\n")[2][:_MAX_ERROR]
            failures.setdefault((each.problem, each.label), Failure(each.problem, each.label, trial.seed, error))
            status.failed += 1
    status.failures = list(failures.values())[:_FAILURES]
