"""Verdicts and speed-ups in words."""

import math
from typing import Literal

from psgd_bench.results.analysis.comparison import Estimate, Field, against_reference
from psgd_bench.results.analysis.speedups import Speedup
from psgd_bench.results.analysis.statistics import Verdict
from psgd_bench.results.analysis.study import ScoredEntry, Study
from psgd_bench.results.formatting import number


def _amount(value: float, is_ratio: bool) -> str:
    return f"{number(value, 3)}×" if is_ratio else ("+" if value > 0 else "") + number(value + 0.0, 3)  # No -0


def _interval(found: Estimate, is_ratio: bool) -> str | None:
    under, over = (word if is_open else "" for word, is_open in zip(("under ", "over "), found.open_ends))
    words = f"{under}{_amount(found.low, is_ratio)} to {over}{_amount(found.high, is_ratio)}"
    return words if found.has_interval else None


def estimate_text(found: Estimate | None, is_ratio: bool, with_interval: bool = True) -> str:
    """As in +0.12 (+0.1 to +0.14), or over 4×."""
    if found is None:
        return "–"
    text = ("under ", "", "over ")[found.beyond + 1] + _amount(found.value, is_ratio)
    return f"{text} ({interval})" if with_interval and (interval := _interval(found, is_ratio)) else text


def size_of(verdict: Verdict) -> str:
    """The difference and its interval."""
    if not (found := Estimate.of_loss(verdict, maximize=False)):
        return "no score to compare"
    is_ratio = verdict.scale != "difference"
    text, interval = (
        f"{'ratio' if is_ratio else 'difference'} {_amount(found.value, is_ratio)}",
        _interval(found, is_ratio),
    )
    return f"{text}, interval {interval}" if interval else text


def source_text(entry: ScoredEntry) -> str:
    origin = entry.origin
    assert origin
    return f"its winner on {origin.problem}" if origin.label == entry.label else f"the winner of {origin.label}"


def _tuned(entry: ScoredEntry) -> str:
    if not entry.tune:
        return f"nothing of {entry.label}" + (", which has a winner's settings" if entry.origin else "")
    searches = f"{len(entry.searches)} searches of {entry.searches[0]}" if len(entry.searches) > 1 else len(entry.tune)
    if not (origin := entry.origin):
        return f"{entry.label}'s {', '.join(entry.tuned)} in {searches} trials"
    return f"{entry.label}'s {', '.join(origin.retuned)} in {searches} trials, starting from {source_text(entry)}"


def tuning_text(a: ScoredEntry, b: ScoredEntry) -> str:
    return f"Tuned: {_tuned(a)}; {_tuned(b)}." if a.tune or b.tune else "Neither was tuned."


def sentence(a: ScoredEntry, b: ScoredEntry, verdict: Verdict) -> str:
    claim = {
        "better": f"{a.label} is better than {b.label}",
        "worse": f"{a.label} is worse than {b.label}",
        "equivalent": f"{a.label} and {b.label} are equivalent",
        "inconclusive": f"{a.label} against {b.label} is inconclusive",
    }[verdict.verdict]
    details = [size_of(verdict), f"{verdict.seeds} seeds" if verdict.seeds != 1 else "1 seed"]
    details += [f"{entry.label} diverged on {count}" for entry, count in zip((a, b), verdict.diverged) if count]
    needed = f" About {verdict.seeds_needed} seeds would settle it." if verdict.seeds_needed else ""
    return f"{claim} ({'; '.join(details)}).{needed}"


def _factor(value: float, found: Speedup) -> str:
    side, value = {math.inf: ("over ", found.most), 0: ("under ", found.least)}.get(value, ("", value))
    return side + (number(value, 2) if side or not 0.995 <= value < 9.95 else f"{value:.1f}")


def speedup_by(found: Speedup, cost: Literal["steps", "seconds"]) -> str:
    """As in: 1.4× (1.2 to 1.6). Without timed trials, there is none by seconds."""
    if not (shown := found if cost == "steps" else found.by_seconds()):
        return "–"
    low, high = (_factor(end, shown) for end in (shown.low, shown.high))
    if not shown.is_measured and (shown.low, shown.high) == (0, math.inf):  # "Over 2×" would read as a finding.
        return f"unknown ({low}× to {high}×)"
    is_known = not math.isnan(shown.low) and (shown.is_measured or shown.low != shown.high)
    return f"{_factor(shown.value, shown)}×{f' ({low} to {high})' * is_known}"


def speedup_text(found: Speedup) -> str:
    """As in: 1.4× (1.2 to 1.6) by steps, 1.1× (0.92 to 1.3) by seconds."""
    text = f"{speedup_by(found, 'steps')} by steps"
    return f"{text}, {speedup_by(found, 'seconds')} by seconds" if found.step_ratio else text


def findings(study: Study, problem: str, faster: dict[str, Speedup]) -> dict[str, str]:
    """A line for each contestant against the reference; or the leader, if seeds were added to settle all pairs."""
    ranked, standard, lines = study.ranked[problem], study.reference(problem), {}
    if standard:
        verdicts = against_reference(study, problem)
    elif len(study.design(problem).looks) > 1:
        ranked = [entry for entry in ranked if entry.label not in study.design(problem).ablations] or ranked
        standard, every_pair = ranked[0], Field.of(study, problem).all_verdicts()
        verdicts = {a: verdict for (a, b), verdict in every_pair.items() if b == standard.label}
    else:
        return {}
    for entry in (entry for entry in ranked if entry.label in verdicts):
        speed = f" Speed-up: {speedup_text(faster[entry.label])}." if entry.label in faster else ""
        verdict = sentence(entry, standard, verdicts[entry.label])
        lines[entry.label] = f"{verdict}{speed} {tuning_text(entry, standard)}"
    return lines
