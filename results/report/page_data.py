"""Drawings as the page's data. The scripts in web/ draw them, and work out no statistic of their own."""

import math
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from jinja2.utils import htmlsafe_json_dumps

from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.curves import thinned
from psgd_bench.results.analysis.study import ScoredEntry
from psgd_bench.results.formatting import file_stem, settings_text
from psgd_bench.results.report import scales
from psgd_bench.results.report.drawings.model import MARKS, MOST_BANDS, Drawing, Trace
from psgd_bench.results.report.page_figures import Menu
from psgd_bench.results.report.styles import SYMBOLS, for_page, styles_for
from psgd_bench.results.storage.store import StoredTrial
from psgd_bench.results.text.commands import around_trial_id, option, plot_command
from psgd_bench.results.text.endings import ending

Json = dict[str, Any]
_LEAST_DIGITS, _DIGITS_OF_DOTS, _MOST_DIGITS = 5, 9, 15


@dataclass(frozen=True)
class _Allowance:
    """How many points a whole page has for one kind of line, and the bounds on those of each."""

    points: int
    least: int
    most: int

    def each(self, lines: int) -> int:
        return min(max(self.points // max(lines, 1), self.least), self.most)


_ALLOWANCES = {
    "seed": _Allowance(750_000, 24, 1000),
    "line": _Allowance(200_000, 48, 2000),
    "band": _Allowance(400_000, 96, 4000),
}


def _packed(value: Json) -> str:
    """Without a character that could end the element that holds it."""
    return htmlsafe_json_dumps(value, separators=(",", ":"), allow_nan=False)


def _digits(line: np.ndarray) -> int:
    """Enough to zoom in where it is flat. Counts stay exact."""
    finite = line[np.isfinite(line)]
    if (finite == finite.round()).all():
        return _MOST_DIGITS
    with np.errstate(all="ignore"):
        flatness = np.abs(finite[1:] / np.diff(finite))
    flatness = np.sort(flatness[np.isfinite(flatness) & (flatness > 0)])
    wanted = 1 + math.ceil(math.log10(flatness[len(flatness) * 5 // 6])) if len(flatness) else _DIGITS_OF_DOTS
    return min(max(wanted, _LEAST_DIGITS), _MOST_DIGITS)


def _about_trial(entry: ScoredEntry, run: StoredTrial) -> list[str]:
    """Where nothing was tuned, the options that it ran with tell why it ended so."""
    tuned, endings = {name: run.trial.setting(name) for name in entry.tuned}, ending(run)
    settings = settings_text(tuned or (run.trial.options if endings else {})) or "Nothing was tuned."
    is_chosen = run.trial.phase == "tune" and tuned == entry.setting and not endings
    return [f"Seed {run.trial.seed}", *endings, settings + " (chosen)" * is_chosen]


class _Packer:
    """The drawings of one menu share most of their numbers and trials, so each of those is written once."""

    def __init__(self, contents: Contents, menu: Menu) -> None:
        self._who = {label: place for place, label in enumerate(contents.study.contestants)}
        self._entries = {entry.label: entry for entry in contents.study.entries if entry.problem == menu.problem}
        self._runs = {run.id: run for entry in self._entries.values() for run in entry.tune + entry.final}
        marks = Counter(t.mark for found in menu.choices.values() for each in found.values() for t in each.traces)
        self._most = {mark: each.each(len(contents.problems) * marks[mark]) for mark, each in _ALLOWANCES.items()}
        self._kept: dict[bytes, np.ndarray] = {}
        self._array_places: dict[bytes, int] = {}
        self._trial_places: dict[tuple[str, str], int] = {}
        self.arrays: list[str] = []
        self.trials: list[Json] = []

    def _array(self, values: np.ndarray, is_line: bool) -> int:
        """As text, since JSON has neither NaN nor infinity."""
        if (key := values.tobytes()) not in self._array_places:
            self._array_places[key] = len(self.arrays)
            pattern = f"%.{_digits(values) if is_line else _DIGITS_OF_DOTS}g"
            self.arrays.append(",".join(map(pattern.__mod__, values.tolist())))
        return self._array_places[key]

    def _trial(self, label: str, name: str) -> int:
        if (label, name) not in self._trial_places:
            self._trial_places[label, name] = len(self.trials)
            self.trials.append({"id": name, "lines": _about_trial(self._entries[label], self._runs[name])})
        return self._trial_places[label, name]

    def _thinned(self, trace: Trace) -> np.ndarray:
        """A log scale of costs stretches the start, and an outline has to turn at its end and come back."""
        if (key := trace.y.tobytes() + trace.mark.encode()) not in self._kept:
            count = len(trace.y)
            length = count // 2 if trace.mark == "band" else count
            fixed = np.append(2 ** np.arange(int(math.log2(length))), length - 1)
            fixed = np.append(fixed, count - 1 - fixed) if trace.mark == "band" else fixed
            self._kept[key] = np.union1d(thinned([trace.y], self._most[trace.mark]), fixed)
        return self._kept[key]

    def _trace(self, trace: Trace, has_rows: bool) -> Json:
        is_line = trace.mark in self._most and not (has_rows or trace.notes)
        kept = self._thinned(trace) if is_line and len(trace.y) > self._most[trace.mark] else slice(None)
        own: Json = {"who": self._who[trace.label], "mark": trace.mark}
        own |= {"x": self._array(trace.x[kept], is_line), "y": self._array(trace.y[kept], is_line)}
        words = {"trials": [self._trial(trace.label, name) for name in trace.trials], "notes": trace.notes}
        return own | {name: each for name, each in (words | {"remark": trace.remark}).items() if each}

    def drawing(self, drawing: Drawing) -> Json:
        problem = drawing.options.get("problem")
        stem = f"{file_stem(problem)}-{drawing.kind}" if problem else drawing.kind
        return {
            "command": plot_command(drawing.kind, drawing.options, f"{stem}.pdf"),
            "file": stem,
            "x": asdict(drawing.x),
            "y": asdict(drawing.y),
            "traces": [self._trace(trace, bool(drawing.y.names)) for trace in drawing.traces],
            "key": list(drawing.key.items()),
            "rows": [self._who[label] for label in drawing.row_labels],
            "shown_with": {self._who[own]: [self._who[x] for x in some] for own, some in drawing.shown_with.items()},
        } | {name: getattr(drawing, name) for name in ("title", "remark", "level", "target")}


def of_menu(contents: Contents, menu: Menu) -> str:
    study, packer = contents.study, _Packer(contents, menu)
    choices = [
        {"name": name, "by_cost": {cost: packer.drawing(each) for cost, each in by_cost.items()}}
        for name, by_cost in menu.choices.items()
    ]
    commands = [around_trial_id(study, menu.problem, label) for label in study.contestants] if menu.problem else []
    own = {"name": menu.name, "question": menu.question, "choices": choices, "commands": commands}
    return _packed(own | {"arrays": packer.arrays, "trials": packer.trials})


def of_page(contents: Contents) -> str:
    """It has all contestants, as a reference or an ablation may be drawn without being among those shown."""
    labels = contents.study.contestants
    styles = styles_for(labels).line
    contestants = [
        {"label": label, "is_shown": label in contents.shown, "only": option("only", label), **for_page(styles[label])}
        for label in labels
    ]
    symbols = {name: for_plotly for name, (_, for_plotly) in SYMBOLS.items()}
    rules = {"most_bands": MOST_BANDS, "log_from": scales.LOG_FROM, "pad": scales.PAD}
    rules |= {"inset": scales.INSET, "zero_gap": scales.ZERO_GAP, "farthest": scales.FARTHEST}
    looks = {mark: asdict(look) for mark, look in MARKS.items()}
    return _packed({"contestants": contestants, "looks": looks, "symbols": symbols, "rules": rules})
