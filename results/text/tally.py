"""Wins, ties and losses across problems, and whether the members of a sweep differ."""

from collections.abc import Iterator

from psgd_bench.common.names import family
from psgd_bench.results.analysis.comparison import MAX_PAIRED
from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.analysis.tallies import Sweep, counts_every_pair, records, sweeps
from psgd_bench.results.formatting import listed
from psgd_bench.results.text.ranking import Ranking, margin_text

_COLUMNS = {"wins": "better", "ties": "equivalent", "losses": "worse", "can't tell": "inconclusive"}


def _caption(study: Study) -> Iterator[str]:
    problems = f"each of the {len(study.ranked)} problems"
    if counts_every_pair(study):
        rival = "rival of its criterion" if any(len(study.leagues(name)) > 1 for name in study.ranked) else "rival"
        yield f"Each optimizer's verdicts against every {rival}, on {problems}."
    else:
        standard = "the reference" if all(map(study.reference, study.ranked)) else "the reference or else the leader"
        yield f"With over {MAX_PAIRED} optimizers, only the verdicts between {standard} and each rival, on {problems}."
    yield f'A tie is shown to be equivalent within {margin_text(study)}; "can\'t tell" is inconclusive.'
    yield "The order is by wins less losses, as a share of an optimizer's verdicts, and is not itself tested."
    if study.manifest.ladders:
        yield "Each size of a ladder counts as a problem."
    if any(design.ablations for design in study.manifest.designs.values()):
        yield "Ablations are left out."


def tally_table(contents: Contents) -> Ranking | None:
    """None for one problem, or where no contestant that is shown has met another."""
    study = contents.study
    found = records(study) if len(study.ranked) > 1 else []
    are_some_absent = any(record.problems < len(study.ranked) for record in found)
    places: dict[float, int] = {}
    rows = [
        [
            str(places.setdefault(record.balance, place)),
            record.label,
            *(str(record.verdicts[word]) for word in _COLUMNS.values()),
            *[str(record.problems)] * are_some_absent,
        ]
        for place, record in enumerate(found, 1)
    ]
    if not (rows := [row for row in rows if row[1] in contents.shown]):
        return None
    header = ["#", "optimizer", *_COLUMNS, *["problems"] * are_some_absent]
    glossary = {"problems": "How many of the problems it has verdicts on."} if are_some_absent else {}
    caption = " ".join(_caption(study))
    return Ranking("Wins, ties and losses", [], caption, header, rows, glossary=glossary)


def _standings(sweep: Sweep) -> str:
    if not any(sweep.net_wins.values()):
        return "none ahead overall"
    first, last = (listed([label[len(family(label)) + 1 : -1] for label in sweep.at(end)]) for end in (max, min))
    furthest = "furthest " * (len(sweep.members) > 2)
    exception = f" overall, though not on {listed(sweep.reversals)}" if sweep.reversals else ""
    return f"{first} {furthest}ahead and {last} {furthest}behind{exception}"


def _sweep_sentence(sweep: Sweep, total: int) -> str:
    def on(problems: list[str]) -> str:
        if len(problems) < total:
            return f" on {listed(problems)}"
        return {1: "", 2: " on both problems"}.get(total, f" on all {total} problems")

    variants = f"{len(sweep.members)} variants of {sweep.name}"
    shown = [f"differ{on(sweep.differing)}, with {_standings(sweep)}"] if sweep.differing else []
    shown += [f"are equivalent{on(sweep.equivalent)}"] if sweep.equivalent else []
    if not shown:
        return f"The seeds can't tell whether the {variants} differ{on(sweep.unsettled)}."
    doubt = f";{on(sweep.unsettled)}, the seeds can't tell whether they differ" if sweep.unsettled else ""
    return f"The {variants} {'; they '.join(shown)}{doubt}."


def sweep_sentences(contents: Contents) -> list[str]:
    """One for each sweep with a member that is shown. It speaks of all the members."""
    shown = [sweep for sweep in sweeps(contents.study) if any(label in contents.shown for label in sweep.members)]
    return [_sweep_sentence(sweep, len(contents.study.ranked)) for sweep in shown]
