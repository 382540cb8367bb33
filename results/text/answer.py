"""The sentences that a report opens with."""

import math
from collections import Counter
from collections.abc import Iterator

from psgd_bench.results.analysis.caveats import flat_curve
from psgd_bench.results.analysis.comparison import against_reference
from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.study import ScoredEntry, standing
from psgd_bench.results.formatting import listed, number
from psgd_bench.results.text.ranking import metric_name
from psgd_bench.results.text.verdicts import source_text, speedup_text

_OF_THE_LEADER = {
    "better": "{It} is better than {others}.",
    "equivalent": "{It} is equivalent to {others}.",
    "worse": "Seed by seed, {it} is worse than {others}.",
    "inconclusive": "These seeds can't separate {it} from {others}.",
}


def _lead(contents: Contents, problem: str, league: list[ScoredEntry]) -> Iterator[str]:
    study, shown = contents.study, contents.shown
    best, *rest = (entry for entry in league if entry.label in shown)
    if math.isinf(best.median):
        yield f"No contestant{' shown' * shown.is_narrowed} has a score: most seeds of each diverged or failed."
        return
    ahead = sum(standing(entry) < standing(best) for entry in league)
    tied = [entry.label for entry in [best, *rest] if standing(entry) == standing(best)]
    place = f"{listed(tied)} tie for" if len(tied) > 1 else f"{best.label} is in"
    if ahead:
        place = f"Of those shown, {place} the highest place, {ahead + 1} of {len(league)}"
    else:
        place = f"{place} first place" if len(tied) > 1 else f"{best.label} ranks first"
    better = " (higher is better)" * study.maximize[problem]
    yield f"{place}, with a median {metric_name(study, problem)} of {number(best.median)}{better}."
    verdicts = contents.verdicts[problem]
    subject = {word: best.label if len(tied) > 1 else word for word in ("It", "it")}
    words = {entry.label: verdicts[key].verdict for entry in rest if (key := (best.label, entry.label)) in verdicts}
    for word, wording in _OF_THE_LEADER.items():
        if labels := [label for label, found in words.items() if found == word]:
            everyone = ("any other" if word == "inconclusive" else "all the others") + " shown" * shown.is_narrowed
            yield wording.format(others=everyone if len(labels) == len(rest) > 1 else listed(labels), **subject)
    if faster := contents.speedups[problem].get(best.label):
        reference = study.reference(problem)
        assert reference
        doubt = ", which says little, as a longer run doesn't always help the reference" * any(flat_curve(reference))
        yield f"The speed-up of {best.label} over {reference.label} is {speedup_text(faster)}{doubt}."
    if best.tune:
        origin = best.origin
        tuned = f"{listed(origin.retuned)} again, starting from {source_text(best)}" if origin else listed(best.tuned)
        yield f"{subject['It']} had {len(best.tune)} trials to tune {tuned}."


def _against_reference(contents: Contents, problem: str) -> Iterator[str]:
    verdicts = against_reference(contents.study, problem)
    rivals = [entry.label for entry in contents.shown.ranked(problem) if entry.label in verdicts]
    groups = {word: [label for label in rivals if verdicts[label].verdict == word] for word in _OF_THE_LEADER}
    parts = [f"{listed(some)} {'are' if len(some) > 1 else 'is'} {word}" for word, some in groups.items() if some]
    if parts:
        yield f"Against the reference, {contents.study.design(problem).reference}: {'; '.join(parts)}."


def of_problem(contents: Contents, problem: str) -> list[str]:
    """A line for each league."""
    study, shown = contents.study, contents.shown
    if problem not in contents.problems:
        return [f"There are no results for this problem{' among those shown' * shown.is_narrowed}."]
    leagues = study.leagues(problem)
    headings = ["Newton: ", "Whitening: "] if len(leagues) > 1 else [""]
    *others, last = (
        heading + " ".join(_lead(contents, problem, league))
        for heading, league in zip(headings, leagues)
        if any(entry.label in shown for entry in league)
    )
    ending = [*_against_reference(contents, problem), study.manifest.notes.get(problem, "")]
    return [*others, " ".join([last, *ending]).strip()]


def _most_firsts(contents: Contents) -> str:
    firsts = Counter(
        entry.label
        for entries in contents.study.ranked.values()
        for entry in entries
        if standing(entry) == standing(entries[0]) and math.isfinite(entry.median)
    )
    most, total = max(firsts.values(), default=0), len(contents.study.ranked)
    if most < 2:
        return f"No contestant ranks first on more than one of the {total} problems."
    labels = [label for label, count in firsts.items() if count == most]
    share = f"{most} of the {total}" if most < total else "both" if total == 2 else f"all {total}"
    return f"{listed(labels)} {'each rank' if len(labels) > 1 else 'ranks'} first on {share} problems."


def _soonest(contents: Contents) -> Iterator[str]:
    axes: dict[str, list[str]] = {}
    for axis, (best, *rest) in contents.profiles.items():
        is_clear = all(profile.high < best.low for profile in rest)
        axes.setdefault(f"{best.label} leads" if is_clear else "no leader is clear", []).append(axis)
    if axes:
        claims = "; ".join(f"{claim} by {listed(names)}" for claim, names in axes.items())
        yield f"In time to reach the problems' targets, {claims}."


def overall(contents: Contents) -> str:
    study = contents.study
    # The lab is tuned for its final error, so a race to a loose target is no headline.
    if any(study.metric(problem) == "precond_error" for problem in study.ranked):
        return (
            "The preconditioner error is ‖PH − I‖ for Newton and ‖PCP − I‖ for whitening, as a root mean square: 0 is "
            "exact, and a P of zero scores 1. The two are different measures, so compare within a criterion."
        )
    if len(study.ranked) < 2 or len(study.contestants) < 2:
        return ""
    whole = f"Among all {len(study.contestants)} contestants: " * contents.shown.is_narrowed
    return whole + " ".join([_most_firsts(contents), *_soonest(contents)])
