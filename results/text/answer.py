"""Who leads, by how much and how surely: the sentences that a run ends with and a report opens with."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from psgd_bench.results.analysis.caveats import flat_curve
from psgd_bench.results.analysis.comparison import known_verdicts
from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.direction import sign
from psgd_bench.results.analysis.statistics import Verdict
from psgd_bench.results.analysis.study import ScoredEntry, Study, standing
from psgd_bench.results.analysis.tallies import Record, records
from psgd_bench.results.formatting import listed, number
from psgd_bench.results.text.ranking import margin_text, metric_name
from psgd_bench.results.text.verdicts import size_of, speedup_text

# From what most undoes a lead.
_RELATIONS = {
    "worse": "is worse than",
    "inconclusive": "isn't clearly better than",
    "equivalent": "is equivalent to",
    "better": "is better than",
}
_MOST_NAMED = 2


def _counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


@dataclass
class _Lead:
    """The best by median among those of a league that are shown."""

    best: ScoredEntry
    # Such as "kron ranks first".
    place: str
    is_tied: bool
    # By label, from the second best, its verdicts against the rest.
    verdicts: dict[str, Verdict]
    # What to call the rest, if it is better than each of them.
    beaten: str | None

    def rivals(self, word: str) -> list[str]:
        return [label for label, verdict in self.verdicts.items() if verdict.verdict == word]

    @property
    def closest(self) -> str | None:
        """The rival that casts most doubt on the lead."""
        return next((label for word in _RELATIONS for label in self.rivals(word)), None)


def _place(league: list[ScoredEntry], shown: list[ScoredEntry], tied: list[str]) -> str:
    ahead = [entry for entry in league if standing(entry) < standing(shown[0])]
    if ahead:
        subject = f"{listed(tied)} tie for" if len(tied) > 1 else f"{tied[0]} is in"
        return f"Of those shown, {subject} the highest place, {len(ahead) + 1} of {len(league)}"
    if len(league) == 1:
        return f"{tied[0]} has no rival"
    return f"{listed(tied)} tie for first place" if len(tied) > 1 else f"{tied[0]} ranks first"


def _lead(contents: Contents, problem: str, whole: list[ScoredEntry]) -> _Lead:
    ablations = contents.study.design(problem).ablations
    league = [entry for entry in whole if entry.label not in ablations]
    if not any(entry.label in contents.shown for entry in league):
        league = whole
    best, *rest = shown = [entry for entry in league if entry.label in contents.shown]
    tied = [entry.label for entry in shown if standing(entry) == standing(best)]
    known = contents.verdicts[problem] or known_verdicts(contents.study, problem)
    verdicts = {entry.label: known[key] for entry in rest if (key := (best.label, entry.label)) in known}
    beaten = None
    ran = [entry for entry in rest if entry.count("ok", "diverged")]
    if ran and [verdict.verdict for verdict in verdicts.values()] == ["better"] * len(ran):
        others = "all the others" + " shown" * contents.shown.is_narrowed + " that didn't fail" * (len(ran) < len(rest))
        beaten = others if len(ran) > 1 else ran[0].label
    place = _place(league, shown, tied) + " (ablations aside)" * (len(league) < len(whole))
    return _Lead(best, place, len(tied) > 1, verdicts, beaten)


def _leads(contents: Contents, problem: str) -> list[tuple[str, _Lead]]:
    """For each league that is shown, with its heading."""
    leagues = contents.study.leagues(problem)
    headings = ["Newton: ", "Whitening: "] if len(leagues) > 1 else [""]
    return [
        (heading, _lead(contents, problem, league))
        for heading, league in zip(headings, leagues)
        if any(entry.label in contents.shown for entry in league)
    ]


def _evidence(lead: _Lead, rival: str, with_seeds: bool = True) -> str:
    verdict = lead.verdicts[rival]
    lost = [f"{label} diverged on {count}" for label, count in zip((lead.best.label, rival), verdict.diverged) if count]
    return f"({'; '.join([size_of(verdict), *[_counted(verdict.seeds, 'seed')] * with_seeds, *lost])})"


def _relation(study: Study, lead: _Lead, rival: str, name: str) -> str:
    """An interval that excludes zero would seem to belie "inconclusive", so the margin is named there."""
    verdict = lead.verdicts[rival]
    if verdict.verdict == "inconclusive" and verdict.rules_out_zero and not any(verdict.diverged):
        side = "ahead of" if sign(lead.best.maximize) * verdict.difference < 0 else "behind"
        return f"is {side} {name}, but perhaps by under {margin_text(study)}"
    return f"{_RELATIONS[verdict.verdict]} {name}" + f", within {margin_text(study)}" * (
        verdict.verdict == "equivalent"
    )


def _against_closest(study: Study, lead: _Lead, rival: str) -> str:
    verdict, it = lead.verdicts[rival], lead.best.label if lead.is_tied else "it"
    name = f"{lead.beaten}, of which the next is {rival}" if lead.beaten not in (None, rival) else rival
    claim = f"{_relation(study, lead, rival, name)} {_evidence(lead, rival)}"
    if verdict.verdict == "worse":
        return f"Seed by seed, though, {it} {claim}."
    needed = f"about {verdict.seeds_needed:,} would settle it" if verdict.seeds_needed else ""
    if verdict.verdict == "inconclusive" and not verdict.rules_out_zero:
        doubt = f"{_counted(verdict.seeds, 'seed')} can't separate {it} from {rival} {_evidence(lead, rival, False)}"
        return f"That is no clear win: {doubt}{f'; {needed}' * bool(needed)}."
    if verdict.verdict == "better" or lead.is_tied:
        return f"{it if lead.is_tied else 'It'} {claim}."
    return f"That is no {'clear ' * (verdict.verdict != 'equivalent')}win: it {claim}{f'; {needed}' * bool(needed)}."


def _against_others(lead: _Lead, others: list[str]) -> str:
    groups = {word: some for word in reversed(_RELATIONS) if (some := [x for x in lead.rivals(word) if x in others])}
    it, subject = (lead.best.label, lead.best.label) if lead.is_tied else ("it", "It")
    if len(others) <= _MOST_NAMED:
        clauses = [f"{_RELATIONS[word]} {listed(some)}" for word, some in groups.items()]
        return f"{subject} {listed(clauses)}."
    if len(groups) == 1:
        (word,) = groups
        return f"{subject} {_RELATIONS[word]} {'any of ' * (word == 'inconclusive')}the remaining {len(others)}."
    clauses = [f"{_RELATIONS[word]} {len(some)}" for word, some in groups.items()]
    return f"Of the remaining {len(others)}, {it} {listed(clauses)}."


def _against_reference(contents: Contents, lead: _Lead, reference: ScoredEntry) -> Iterator[str]:
    label, faster = reference.label, contents.speedups[reference.problem].get(lead.best.label)
    doubt = ", which says little, as a longer run doesn't always help the reference" * any(flat_curve(reference))
    speedup = f"is {speedup_text(faster)}{doubt}" if faster else ""
    it, its = (lead.best.label, f"{lead.best.label}'s") if lead.is_tied else ("It", "Its")
    if label in lead.verdicts and label != lead.closest:
        name = f"the reference, {label}"
        claim = f"That includes {name}" if lead.beaten else f"{it} {_relation(contents.study, lead, label, name)}"
        are_as_many = lead.closest and lead.verdicts[lead.closest].seeds == lead.verdicts[label].seeds
        yield f"{claim} {_evidence(lead, label, not are_as_many)}{f', and its speed-up {speedup}' * bool(faster)}."
    elif faster:
        yield f"{its} speed-up over {label} {speedup}."


def _no_score(contents: Contents) -> str:
    return f"No contestant{' shown' * contents.shown.is_narrowed} has a score: most seeds of each diverged or failed."


def _no_results(contents: Contents) -> str:
    return f"There are no results for this problem{' among those shown' * contents.shown.is_narrowed}."


def _in_full(contents: Contents, problem: str, heading: str, lead: _Lead) -> list[str]:
    """Who leads and how surely, and in a paragraph of its own, how that compares with the reference."""
    study, reference = contents.study, contents.study.reference(problem)
    if math.isinf(lead.best.median):
        return [heading + _no_score(contents)]
    score = number(lead.best.median) + " (higher is better)" * study.maximize[problem]
    paragraphs = [[f"{heading}{lead.place}, with a median {metric_name(study, problem)} of {score}."]]
    if lead.closest:
        paragraphs[0].append(_against_closest(study, lead, lead.closest))
    if reference and (sentences := list(_against_reference(contents, lead, reference))):
        paragraphs.append(sentences)
    others = [label for label in lead.verdicts if label not in (lead.closest, study.design(problem).reference)]
    if others and not lead.beaten:
        paragraphs[-1].append(_against_others(lead, others))
    return list(map(" ".join, paragraphs))


def of_problem(contents: Contents, problem: str) -> list[str]:
    """Paragraphs, league by league. The last has the problem's note."""
    if problem not in contents.problems:
        return [_no_results(contents)]
    *others, last = (each for led in _leads(contents, problem) for each in _in_full(contents, problem, *led))
    return [*others, f"{last} {contents.study.manifest.notes.get(problem, '')}".strip()]


def _in_brief(contents: Contents, lead: _Lead) -> str:
    if math.isinf(lead.best.median):
        return _no_score(contents)
    if lead.beaten:
        return f"{lead.place}, and is better than {lead.beaten}."
    doubts = [label for label in lead.verdicts if label not in lead.rivals("better")]
    if lead.is_tied or not (lead.closest and doubts):
        return f"{lead.place}."
    word = lead.verdicts[lead.closest].verdict
    rivals = doubts if word == "inconclusive" else lead.rivals(word)
    if len(rivals) <= _MOST_NAMED:
        whom = (" or " if word == "inconclusive" else " and ").join(rivals)
    elif len(rivals) < len(lead.verdicts):
        whom = f"{len(rivals)} of its {len(lead.verdicts)} rivals"
    else:
        whom = "any rival" if word == "inconclusive" else "every rival"
    return f"{lead.place}, but {'seed by seed ' * (word == 'worse')}{_RELATIONS[word]} {whom}."


def briefly(contents: Contents, problem: str) -> str:
    """For a list of problems: one short sentence, or one for each league."""
    if problem not in contents.problems:
        return _no_results(contents)
    return " ".join(heading + _in_brief(contents, lead) for heading, lead in _leads(contents, problem))


def _best_record(found: list[Record], total: int) -> str:
    best, everywhere = found[0], "both problems" if total == 2 else f"all {total} problems"
    if len(champions := [record.label for record in found if record.outright == total]) == 1:
        return f"{champions[0]} is better than every rival on {everywhere}."
    if all(record.verdicts.keys() == {"equivalent"} for record in found):
        return f"The optimizers are equivalent on {everywhere}."
    if not any(record.verdicts["better"] for record in found):
        nowhere = "neither problem" if total == 2 else f"none of the {total} problems"
        return f"On {nowhere} do the seeds show one optimizer to be better than another."
    opening = f"No optimizer is the clear winner on {everywhere}."
    wins, losses = _counted(best.verdicts["better"], "win"), _counted(best.verdicts["worse"], "loss", "losses")
    outright = f", and beats every rival on {_counted(best.outright, 'problem')}" * bool(best.outright)
    record = f"{wins} and {losses} in {_counted(best.verdicts.total(), 'comparison')}"
    if len(tied := [each for each in found if each.balance == best.balance]) > 1:
        figures = f", each with {record}" if all(each.verdicts == best.verdicts for each in tied) else ""
        return f"{opening} {listed([each.label for each in tied])} share the best record{figures}."
    return f"{opening} {best.label} has the best record, {record}{outright}."


def _soonest(contents: Contents) -> Iterator[str]:
    axes: dict[str, list[str]] = {}
    for axis, (best, *rest) in contents.profiles.items():
        is_clear = all(profile.high < best.low for profile in rest)
        axes.setdefault(f"{best.label} leads" if is_clear else "no leader is clear", []).append(axis)
    if axes:
        claims = "; ".join(f"{claim} by {listed(names)}" for claim, names in axes.items())
        yield f"In time to reach the problems' targets, {claims}."


def overall(contents: Contents) -> str:
    """Across problems, so it is empty for one."""
    study = contents.study
    # The lab is tuned for its final error, so a race to a loose target is no headline.
    if any(study.metric(problem) == "precond_error" for problem in study.ranked):
        return (
            "The preconditioner error is ‖PH − I‖ for Newton and ‖PCP − I‖ for whitening, as a root mean square: 0 is "
            "exact, and a P of zero scores 1. The two are different measures, so compare within a criterion."
        )
    if len(study.ranked) < 2 or not (found := records(study)):
        return ""
    whole = f"Among all {len(study.contestants)} contestants: " * contents.shown.is_narrowed
    return whole + " ".join([_best_record(found, len(study.ranked)), *_soonest(contents)])
