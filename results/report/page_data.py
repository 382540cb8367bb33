"""The numbers behind the page's figures. The scripts in web/ draw them, and work out no statistic of their own."""

import base64
import gzip
import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.curves import Band, Curve, band, metric_names, rises, thinned
from psgd_bench.results.analysis.speedups import scaling
from psgd_bench.results.analysis.study import COSTS, ScoredEntry
from psgd_bench.results.analysis.tuning import best_so_far, is_number, tried_settings
from psgd_bench.results.formatting import settings_text
from psgd_bench.results.report.drawings import Drawing, Trace
from psgd_bench.results.report.figures import metric_label
from psgd_bench.results.report.styles import for_page, styles_for
from psgd_bench.results.storage.records import searched_rate
from psgd_bench.results.storage.store import StoredTrial
from psgd_bench.results.text.commands import around_trial_id
from psgd_bench.results.text.verdicts import speedup_text

Json = dict[str, Any]
_LEAST_DIGITS, _MOST_DIGITS = 5, 15
_MAX_ERROR = 300  # characters


@dataclass(frozen=True)
class _Allowance:
    """How many numbers a whole page has for one kind of curve, and the bounds on the points of each."""

    numbers: int
    least: int
    most: int

    def points(self, arrays: int) -> int:
        return min(max(self.numbers // max(arrays, 1), self.least), self.most)


_SEEDS, _BANDS = _Allowance(1_000_000, 24, 1000), _Allowance(700_000, 48, 2000)


def packed(value: Json) -> str:
    """Base64 has no character that could end the element that holds it."""
    text = json.dumps(value, separators=(",", ":"), allow_nan=False)
    return base64.b64encode(gzip.compress(text.encode(), 6, mtime=0)).decode()


def _numbers(values: Iterable[float], digits: int = _MOST_DIGITS) -> Json:
    """As text, since JSON has neither NaN nor infinity."""
    return {"numbers": ",".join(map(f"%.{digits}g".__mod__, values))}


def _series(values: np.ndarray, kept: np.ndarray) -> Json:
    """With enough digits to zoom into its last quarter."""
    end = values[len(values) * 3 // 4 :]
    end = end[np.isfinite(end)]
    high, low = (float(end.max()), float(end.min())) if len(end) else (0.0, 0.0)
    hidden = math.log10(max(abs(high) / (high - low), 1)) if high > low else _MOST_DIGITS
    return _numbers(values[kept].tolist(), min(max(3 + math.ceil(hidden), _LEAST_DIGITS), _MOST_DIGITS))


def _costs(costs: dict[str, np.ndarray], kept: np.ndarray) -> Json:
    digits = {axis: _LEAST_DIGITS if axis == "seconds" else _MOST_DIGITS for axis in costs}
    return {axis: _numbers(values[kept].tolist(), digits[axis]) for axis, values in costs.items()}


def _trial(run: StoredTrial) -> Json:
    error = (run.outcome.error or "").strip().rpartition("\n")[2][:_MAX_ERROR]
    return {"id": run.id, "seed": run.trial.seed, "status": run.outcome.status, "error": error}


def _band(found: Band, most: int) -> Json:
    lines = {"low": found.low, "middle": found.middle, "high": found.high}
    kept = thinned(list(lines.values()), most)
    return {"costs": _costs(found.costs, kept)} | {name: _series(values, kept) for name, values in lines.items()}


def _seed(entry: ScoredEntry, curve: Curve, most: int) -> Json:
    kept = thinned(list(curve.metrics.values()), most) if curve.metrics else np.arange(0)
    return _trial(curve.run) | {
        "setting": settings_text({name: curve.run.trial.setting(name) for name in entry.tuned}),
        "costs": _costs(curve.costs, kept),
        "metrics": [[name, _series(values, kept)] for name, values in curve.metrics.items()],
    }


def _tuning(entry: ScoredEntry) -> Json:
    searches = [runs for runs in entry.by_search() if runs]
    tried = [
        {
            "search": search,
            "values": [value if is_number(value) else str(value) for value in each.values.values()],
            "setting": settings_text(each.values),
            "is_chosen": each.values == entry.setting,
            "trials": list(map(_trial, each.runs)),
            "scores": _numbers([each.score, *(run.outcome.rank_score(entry.maximize) for run in each.runs)], 9),
        }
        for search, runs in enumerate(searches)
        for each in tried_settings(entry, runs)
    ]
    progress = [
        {"spent": spent, "best": _numbers(best, 9)} for spent, best in (best_so_far(entry, r) for r in searches)
    ]
    return {"tuned": entry.tuned, "rate": searched_rate(entry.tuned), "tried": tried, "progress": progress}


def _scaling(contents: Contents, problem: str, places: dict[str, int]) -> Json | None:
    faster = contents.speedups[problem]
    if not (curve := scaling(contents.study, problem, faster)):
        return None
    rivals = [
        {
            "who": places[entry.label],
            "steps": [entry.steps, entry.steps * found.clamped],
            "score": _numbers([curve.rivals[entry.label]] * 2),
            "end": "line-ns-open" if found.is_measured else "triangle-right" if found.value else "triangle-left",
            "words": speedup_text(found),
        }
        for entry in contents.shown.ranked(problem)
        if (found := faster.get(entry.label))
    ]
    lines = {"low": _numbers(curve.low), "middle": _numbers(curve.middle), "high": _numbers(curve.high)}
    lines |= {"between": _numbers(curve.joined[0]), "joined": _numbers(curve.joined[1])}
    label = curve.reference.label
    reference = {
        "label": label,
        "who": places.get(label),
        **for_page(styles_for(contents.shown.study.contestants).line[label]),
    }
    return {"reference": reference, "steps": curve.steps, "rivals": rivals} | lines


def of_problem(contents: Contents, problem: str) -> Json:
    study, entries, seeds = contents.study, contents.shown.ranked(problem), contents.curves(problem)
    places = {label: place for place, label in enumerate(contents.shown.labels)}
    every = [curve for curves in seeds.values() for curve in curves]
    names = list(dict.fromkeys([study.metric(problem), *metric_names(every)]))
    rising, share = {name: rises(study, problem, name) for name in names}, len(contents.problems)
    of_seed = _SEEDS.points(share * len(every) * (len(names) + len(COSTS)))
    of_band = _BANDS.points(share * len(entries) * len(names) * (3 + len(COSTS)))

    def of_entry(entry: ScoredEntry) -> Json:
        curves = seeds[entry.label]
        ends = [[curve.end(name, rising[name]) for curve in curves] for name in names]
        return {
            "who": places[entry.label],
            "command": around_trial_id(study, problem, entry.label),
            "has_score": math.isfinite(entry.median),
            # These three have an item for each metric.
            "bands": [(found := band(curves, name, rising[name])) and _band(found, of_band) for name in names],
            "ends": list(map(_numbers, ends)),
            "medians": _numbers(map(statistics.median, ends)),
            "seeds": [_seed(entry, curve, of_seed) for curve in curves],
        } | _tuning(entry)

    return {
        "metrics": [{"name": name, "title": metric_label(name, rising[name]), "rises": rising[name]} for name in names],
        "target": contents.target(problem),
        "entries": list(map(of_entry, entries)),
        "scaling": _scaling(contents, problem, places),
    }


def of_drawings(contents: Contents, drawings: list[Drawing]) -> str | None:
    """Packed. A trace has its own style, as an ablation may be drawn without being among the contestants shown."""
    shown = contents.shown
    places = {label: place for place, label in enumerate(shown.labels)}

    def of_trace(trace: Trace) -> Json:
        lines = {name: [getattr(each, name) for each in trace.estimates] for name in ("value", "low", "high")}
        own: Json = {
            "who": places.get(trace.label),
            "style": for_page(styles_for(shown.study.contestants).line[trace.label]),
        }
        own |= {"places": trace.places, "beyond": [each.beyond for each in trace.estimates]}
        own["arrows"] = [(i, *arrow) for i, each in enumerate(trace.estimates) for arrow in each.arrows]
        return own | {name: _numbers(values, _LEAST_DIGITS) for name, values in lines.items()}

    each = [vars(drawing) | {"traces": list(map(of_trace, drawing.traces))} for drawing in drawings]
    return packed({"drawings": each}) if each else None


def of_page(contents: Contents) -> Json:
    shown = contents.shown
    places = {label: place for place, label in enumerate(shown.labels)}
    profiles = {
        axis: [{"who": places[each.label], "steps": each.steps()} for each in found if each.label in shown]
        for axis, found in contents.profiles.items()
    }
    contestants = [
        {"label": label, **for_page(styles_for(shown.study.contestants).line[label])} for label in shown.labels
    ]
    return {"contestants": contestants, "profiles": profiles}
