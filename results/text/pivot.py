"""One table of scores for a paper: a row for each contestant, and a column for each problem."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial

from psgd_bench.results.analysis.caveats import warning_lines
from psgd_bench.results.analysis.comparison import Field, is_crowded, known_verdicts
from psgd_bench.results.analysis.study import ScoredEntry, Study
from psgd_bench.results.formatting import Cell, number, span
from psgd_bench.results.text.ranking import Ranking, margin_text, metric_name, when_scored

_SOME_LOST = "†"


def _unbeaten(study: Study, problem: str) -> set[str]:
    """The best of each league, and those with a score that no rival is shown to beat."""
    leaders = {league[0].label for league in study.leagues(problem)}
    verdicts = known_verdicts(study, problem)
    if is_crowded(study, problem) and leaders & study.design(problem).ablations.keys():  # None is a front runner.
        verdicts = verdicts | Field.of(study, problem).all_verdicts(leaders)
    beaten = {label for (label, _), verdict in verdicts.items() if verdict.verdict == "worse"} - leaders
    return {entry.label for entry in study.ranked[problem] if math.isfinite(entry.median)} - beaten


def _four_digits(value: float) -> str:
    """Trailing zeros keep a column's digits in line."""
    if 0.01 <= abs(value) < 999.9:
        return f"{value:#.4g}"
    return number(value) if not value or 1 < abs(value) < 1e6 else re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.3e}")


def _score(entry: ScoredEntry | None) -> str:
    if entry is None or not (entry.final or entry.failed):
        return "–"
    if math.isinf(entry.median):
        return "diverged" if entry.final and 2 * entry.count("diverged") >= _lost(entry) else "failed"
    return _four_digits(entry.median) + _SOME_LOST * bool(_lost(entry))


def _lost(entry: ScoredEntry) -> int:
    return len(entry.final) - entry.count("ok")


def _joined(problems: list[str]) -> str:
    """In full, as a column must not lose its meaning or its warning."""
    return " and ".join(filter(None, [", ".join(problems[:-1]), problems[-1]]))


def _by_text(texts: dict[str, list[str]]) -> Iterator[str]:
    """Each once, with its problems unless it holds for all."""
    places: dict[str, list[str]] = {}
    for problem, own in texts.items():
        for text in own:
            places.setdefault(text, []).append(problem)
    return (text if len(where) == len(texts) else f"{text} ({_joined(where)})" for text, where in places.items())


def _caption(study: Study) -> Iterator[str]:
    def of_each(words: Callable[[str], str]) -> str:
        return "; ".join(_by_text({problem: [words(problem)] for problem in study.ranked}))

    entries = [entry for ranked in study.ranked.values() for entry in ranked]
    counts = [len(entry.final) for entry in entries]
    seeds = f"{span(counts)} seed{'s' * (max(counts) > 1)}"
    yield f"Each score is the median of {seeds}: {of_each(partial(metric_name, study))}."
    yield f"It is taken {of_each(partial(when_scored, study))}."
    directions = of_each(lambda problem: f"{'higher' if study.maximize[problem] else 'lower'} is better")
    yield f"{directions[0].upper()}{directions[1:]}."
    yield (
        "Bold marks the best, and those not shown to be worse than another (paired by seed, at 95% confidence, "
        f"corrected for the number of comparisons; a mean difference under {margin_text(study)} doesn't count)."
    )
    if min(counts) == 1:
        yield "One seed can't show any score to be worse."
    if divided := [name for name in study.ranked if len(study.leagues(name)) > 1]:
        whitening = {e.label: None for name in divided for e in study.ranked[name] if e.criterion == "whitening"}
        yield f"On {_joined(divided)}, whitening has its own error and its own best: {_joined(list(whitening))}."
    if any(math.isfinite(entry.median) and _lost(entry) for entry in entries):
        yield f"{_SOME_LOST} Some seeds diverged or failed, and count as the worst."


def pivot_table(study: Study) -> tuple[Ranking, set[Cell]]:
    """The table, and its bold cells."""
    problems, labels = list(study.manifest.targets), study.contestants
    entries = {(entry.problem, entry.label): entry for entry in study.entries}
    rows = [[label, *(_score(entries.get((problem, label))) for problem in problems)] for label in labels]
    bold = {
        (labels.index(label), 1 + problems.index(problem))
        for problem in study.ranked
        for label in _unbeaten(study, problem)
    }
    caption = [*_caption(study)] if study.ranked else ["No results."]
    caption += ["A dash stands for no result."] * any("–" in row[1:] for row in rows)
    caption += _by_text({name: list(filter(None, [study.manifest.notes.get(name)])) for name in problems})
    warnings = list(_by_text(warning_lines(study, {}, labels)))  # It shows no race to a target.
    header = ["optimizer", *problems]
    return Ranking(study.manifest.name, warnings, " ".join(caption), header, rows, text_columns=(0,)), bold
