"""The warnings that go with a study's tables."""

import itertools
import statistics
from collections.abc import Container, Iterator
from dataclasses import dataclass

from psgd_bench.results.analysis.ablations import ablation_warnings
from psgd_bench.results.analysis.comparison import Field
from psgd_bench.results.analysis.direction import sign
from psgd_bench.results.analysis.speedups import scaling_curve
from psgd_bench.results.analysis.study import ScoredEntry, Study
from psgd_bench.results.analysis.targets import Race, learned_nothing, races
from psgd_bench.results.formatting import listed, number
from psgd_bench.results.storage.records import COUNTED_UNITS, Outcome

ENOUGH_SEEDS = 5
UNFINISHED = "the run is unfinished; the same command continues it"
# Loads differ when the shares of their seconds that two contestants spent waiting for a core differ by this much.
_LOAD_GAP = 0.15
# Less waiting than this, over a contestant's seeds, is a few turns of the scheduler and no sign of load.
_NOTICEABLE_SECONDS = 0.1
# How far a contestant's real cost may be from the one that the suite asks for.
COST_GAP = 0.15
# A script's steps may differ by this share unremarked, as a GradScaler skips a few.
_STEPS_GAP = 0.02


@dataclass(frozen=True)
class Caveat:
    """A warning on a row of the summary. A `shared` one is about the whole problem."""

    text: str
    shared: bool = False


def _own_warnings(entry: ScoredEntry) -> Iterator[str]:
    yield from entry.remarks
    if entry.edge:
        yield entry.edge
    if entry.unsteady:
        yield f"{listed(entry.unsteady)} changed during the run, or differed between workers, so trials may disagree"
    for status, wording in (("diverged", "diverged"), ("failed", "failed"), ("timeout", "timed out")):
        if count := entry.count(status):
            yield f"{count} of {len(entry.final)} seeds {wording}"
    if count := sum(not run.outcome.finished for run in entry.tune):
        yield f"{count} of {len(entry.tune)} tuning trials failed or timed out"
    if count := sum(not run.outcome.finished for run in entry.speedup):
        yield f"{count} of {len(entry.speedup)} trials at other lengths failed or timed out"
    taken = [run.outcome.steps for run in entry.final if run.outcome.status == "ok"]
    if any(abs(steps - entry.steps) > max(1, _STEPS_GAP * entry.steps) for steps in taken):
        span = " to ".join(f"{steps:,}" for steps in sorted({min(taken), max(taken)}))
        yield f"the script stopped after {span} steps, not the {entry.steps:,} that it took with its own optimizer"
    if count := sum(run.outcome.skipped_steps for run in entry.final if run.outcome.status == "ok"):
        yield f"{count} steps were skipped for non-finite gradients"


def _cost_missed(entry: ScoredEntry, train_for: dict[str, float]) -> Iterator[str]:
    """Epochs and tokens are counted, not measured."""
    for unit, amount in train_for.items():
        spent = [run.outcome.spent(unit) for run in entry.final if run.outcome.status == "ok"]
        if unit in COUNTED_UNITS or not spent:
            continue
        if None in spent:
            yield f"its {unit} weren't checked against the {amount:g} asked for, as its trials weren't timed"
        elif abs((usual := statistics.median(map(float, filter(None, spent)))) / amount - 1) > COST_GAP:
            gap = f"{abs(usual / amount - 1):.0%} {'more' if usual > amount else 'less'}"
            yield f"it spent {number(usual, 3)} {unit}, which is {gap} than the {amount:g} of train_for"


def flat_curve(entry: ScoredEntry) -> Iterator[str]:
    curve = scaling_curve(entry) if entry.speedup else {}
    medians = [(steps, sign(entry.maximize) * statistics.median(scores.values())) for steps, scores in curve.items()]
    for (shorter, before), (longer, after) in itertools.pairwise(medians):
        if after >= before:
            yield f"it ends no better after {longer:,} steps than after {shorter:,}, so speed-ups against it say little"
            return


def _lucky_searches(study: Study, problem: str) -> Iterator[str]:
    """A verdict is on the mix of the repeats' winners. Their own seeds may tell another story."""
    entries = {entry.label: entry for entry in study.ranked[problem]}
    if all(len(entry.searches) < 2 for entry in entries.values()):
        return
    for labels, verdict in Field.of(study, problem).planned_verdicts().items():
        if verdict.verdict not in ("better", "worse"):
            continue
        first, second = (entries[label] for label in labels[:: 1 if verdict.verdict == "better" else -1])
        count, way = max(1, len(first.searches), len(second.searches)), sign(first.maximize)
        leads = [way * (b - a) if a != b else 0.0 for a, b in zip(first.scores, second.scores)]
        if lost := sum(statistics.median(leads[turn::count] or [0]) < 0 for turn in range(count)):
            yield f"the luck of the search matters: in {lost} of {count} repeats, {second.label} leads {first.label}"


def _other_budgets(entries: list[ScoredEntry]) -> str | None:
    fewest, most = (end(len(entry.tune) for entry in entries) for end in (min, max))
    return f"unequal tuning budgets: from {fewest} to {most} trials" if most > fewest else None


def _timed(entry: ScoredEntry) -> list[Outcome]:
    return [run.outcome for run in entry.final if run.outcome.seconds]


def _other_machines(entries: list[ScoredEntry]) -> str | None:
    labels: dict[str, dict[str, None]] = {}
    for entry in entries:
        for outcome in _timed(entry):
            if outcome.machine:
                labels.setdefault(outcome.machine, {})[entry.label] = None
    if len(labels) < 2:
        return None
    where = "; ".join(f"{listed(list(names))} on {machine}" for machine, names in labels.items())
    return f"seconds are not comparable, as they are from different machines or thread counts: {where}"


def _other_loads(entries: list[ScoredEntry]) -> str | None:
    """Only Linux tells of waiting for a core. Contention for memory or for a GPU isn't seen."""
    waiting, share = {}, {}
    for entry in entries:
        if known := [
            outcome for outcome in _timed(entry) if outcome.seconds_waiting is not None and outcome.status == "ok"
        ]:
            waiting[entry.label] = sum(outcome.seconds_waiting or 0 for outcome in known)
            share[entry.label] = waiting[entry.label] / sum(outcome.seconds or 0 for outcome in known)
    noticeable = [label for label in waiting if waiting[label] >= _NOTICEABLE_SECONDS]
    if not noticeable:
        return None
    most, least = max(noticeable, key=share.__getitem__), min(share, key=share.__getitem__)
    if share[most] - share[least] < _LOAD_GAP:
        return None
    return (
        f"seconds are not comparable, as the machine's load differed: {most} spent {share[most]:.0%} of them "
        f"waiting for a core, and {least} {share[least]:.0%}"
    )


def _other_lengths(entries: list[ScoredEntry]) -> str | None:
    labels: dict[tuple[int, int], list[str]] = {}
    for entry in entries:
        trial = entry.final[0].trial
        labels.setdefault((trial.steps, trial.recipe.get("accumulate", 1)), []).append(entry.label)
    lengths = [
        f"{listed(names)} for {steps:,} steps{f' of {batches} batches' * (batches > 1)}"
        for (steps, batches), names in labels.items()
    ]
    return f"contestants trained for unequal lengths: {'; '.join(lengths)}" if len(labels) > 1 else None


def _shared_warnings(study: Study, entries: list[ScoredEntry], race: Race | None) -> Iterator[str]:
    if not study.manifest.complete:
        yield UNFINISHED
    problem = entries[0].problem
    yield from study.manifest.warnings.get(problem, [])
    design = study.design(problem)
    yield from filter(None, [None if design.train_for else _other_lengths(entries)])
    rivals = [entry for entry in entries if entry.label not in design.ablations] or entries
    yield from filter(None, (_other_machines(entries), _other_loads(entries), _other_budgets(rivals)))
    yield from _lucky_searches(study, problem)
    if learned_nothing(study, problem):
        causes = "check the loss, the steps and `maximize`"
        yield f"an untrained model meets every contestant's score, so verdicts say little; {causes}"
    if design.reference and not study.reference(problem) and study.manifest.complete:
        yield f"the reference, {design.reference}, has no results here, so all pairs are compared"
    if (seeds := design.looks[-1] if len(design.looks) > 1 else min(len(e.final) for e in entries)) < ENOUGH_SEEDS:
        yield f"too few seeds for firm verdicts: {seeds}, where {ENOUGH_SEEDS} or more are advised"
    comparable = len(study.leagues(problem)) == 1
    if race and comparable and (winners := race.axis_winners([entry.label for entry in rivals])):
        axes = {label: [axis for axis in winners if winners[axis] == label] for label in winners.values()}
        fastest = ", but ".join(f"{label} by {listed(won)}" for label, won in axes.items())
        yield f"the first to reach a score of {number(race.target)} is {fastest}"


def warnings_by_entry(study: Study, all_races: dict[str, Race] | None = None) -> dict[tuple[str, str], list[Caveat]]:
    all_races = races(study) if all_races is None else all_races
    found = {}
    for problem, entries in study.ranked.items():
        shared = [Caveat(text, shared=True) for text in _shared_warnings(study, entries, all_races.get(problem))]
        for entry in entries:
            own = [*_own_warnings(entry), *_cost_missed(entry, study.design(problem).train_for), *flat_curve(entry)]
            found[problem, entry.label] = [*map(Caveat, [*own, *ablation_warnings(study, entry)]), *shared]
    for entry in (entry for entry in study.entries if entry.failed):
        own = [*_own_warnings(entry), *study.manifest.warnings.get(entry.problem, [])]
        found[entry.problem, entry.label] = [*map(Caveat, own)]
    return found


def warning_lines(study: Study, all_races: dict[str, Race], shown: Container[str]) -> dict[str, list[str]]:
    """For each problem, every warning once, with those of the `shown` contestants that it is about."""
    subjects: dict[str, dict[Caveat, list[str]]] = {problem: {} for problem in study.manifest.targets}
    for (problem, label), caveats in warnings_by_entry(study, all_races).items():
        for caveat in caveats if label in shown else []:
            subjects[problem].setdefault(caveat, []).append(label)
    for entry in (entry for entry in study.skipped if entry.label in shown):
        subjects[entry.problem].setdefault(Caveat(f"skipped, because {entry.skipped}"), []).append(entry.label)
    return {
        problem: [c.text if c.shared else f"{', '.join(labels)}: {c.text}" for c, labels in caveats.items()]
        for problem, caveats in subjects.items()
    }


def warnings_across(study: Study, problems: Container[str], labels: Container[str]) -> list[str]:
    """Those contestants' own, for a table that has several problems. Each is said once."""
    found = [(*key, c.text) for key, caveats in warnings_by_entry(study, {}).items() for c in caveats if not c.shared]
    found += [(entry.problem, entry.label, f"skipped, because {entry.skipped}") for entry in study.skipped]
    places: dict[tuple[str, str], list[str]] = {}
    for problem, label, text in found:
        if problem in problems and label in labels:
            places.setdefault((label, text), []).append(problem)
    return [f"{label} on {listed(own)}: {text}" for (label, text), own in places.items()]
