"""The ranked tables as text, the same in the terminal, the report, Markdown and LaTeX."""

import itertools
from dataclasses import dataclass, field

from psgd_bench.common.names import SCRIPT
from psgd_bench.results.analysis.caveats import warning_lines
from psgd_bench.results.analysis.comparison import against_leaders, contenders
from psgd_bench.results.analysis.speedups import Speedup, speedups
from psgd_bench.results.analysis.study import COSTS, Study
from psgd_bench.results.analysis.tables import Row, summary_rows
from psgd_bench.results.analysis.targets import Race, races, target_remark
from psgd_bench.results.formatting import listed, number, settings_text, size, span
from psgd_bench.results.text.verdicts import findings, speedup_text

METRIC_NAMES = {
    "val_loss": "validation loss",
    "train_loss": "training loss",
    "precond_error": "preconditioner error",
}
# With fewer, even the lowest and the highest score hold the median with less than 95% confidence.
_SEEDS_FOR_95 = 6
_TEST_METRIC = "The median on the test data, which chooses and ranks nothing."
_REPEATS = "The seeds take turns among the repeats' winners, and the first one's settings are shown."


@dataclass
class Ranking:
    problem: str
    warnings: list[str]
    # It stands alone, as in an export.
    caption: str = "No results."
    header: list[str] = field(default_factory=lambda: ["#", "optimizer", "score"])
    rows: list[list[str]] = field(default_factory=list)
    # By label, the verdicts against the reference or the leader.
    findings: dict[str, str] = field(default_factory=dict)
    text_columns: tuple[int, ...] = (1,)
    # How many of the leading columns hold the answer. None stands for all.
    main_columns: int | None = None
    # By header, what a column means.
    glossary: dict[str, str] = field(default_factory=dict)
    # If there is one, it takes the caption's place beside the glossary and the answer, which say the rest.
    short_caption: str = ""
    # Whether the problems' own tables have these warnings too.
    repeats_warnings: bool = False


@dataclass
class _Column:
    header: str
    cells: list[str]
    meaning: str = ""
    is_text: bool = False


def metric_name(study: Study, problem: str) -> str:
    return METRIC_NAMES.get(study.metric(problem), study.metric(problem))


def margin_text(study: Study) -> str:
    return f"{100 * study.manifest.margin:g}%"


def length(study: Study, problem: str) -> str:
    steps = [entry.steps for entry in study.ranked[problem]]
    text = f"{min(steps):,}{f' to {max(steps):,}' * (max(steps) > min(steps))} steps"
    costs = [f"{amount:,g} {unit} ({text})" for unit, amount in study.design(problem).train_for.items()]
    return costs[0] if costs else text


def when_scored(study: Study, problem: str) -> str:
    """Such as "after 200 steps"."""
    is_best = study.ranked[problem][0].final[0].trial.select != "last"
    return f"{'at its best within' if is_best else 'after'} {length(study, problem)}"


def _is_test(metric: str) -> bool:
    return metric.startswith(("test_", "test/"))


def _untested_remark(study: Study, problem: str) -> str:
    """A script may test only at its end."""
    for entry in study.ranked[problem]:
        run = entry.final[0]
        names = run.curve()[-1] if entry.metrics and run.trial.problem == SCRIPT and run.trial.select != "last" else {}
        if any(_is_test(name) and name not in entry.metrics for name in names):
            return "Test metrics are left out where the script didn't report them with its best score."
    return ""


def _has_repeats(study: Study, problem: str) -> bool:
    return any(len(entry.searches) > 1 for entry in study.ranked.get(problem, []))


def _tuning_remark(study: Study, problem: str) -> str:
    entries = [entry for league in contenders(study, problem) for entry in league] + study.failed(problem)
    if not (tuned := [entry for entry in entries if entry.tune]):
        return "Settings were carried over, not tuned here." if any(e.origin for e in entries) else "Nothing was tuned."
    names = [entry.origin.retuned if entry.origin else entry.tuned for entry in tuned if not entry.failed] or [[]]
    are_alike = names[0] and all(set(each) == set(names[0]) for each in names)
    settings = listed(names[0]) if are_alike else f"{span(list(map(len, names)))} settings"
    untuned = [entry.label for entry in entries if not entry.tune]
    if len(tuned) > 1:
        who = f"Each but {listed(untuned)}" if untuned else "Each"
    else:
        who = tuned[0].label if untuned else "It"
    again = " again" * all(entry.origin for entry in tuned)
    trials = span([len(entry.tune) for entry in tuned])
    are_retuned = any(e.tune for e in study.ranked.get(problem, []) if e.label in study.design(problem).ablations)
    ablations = " Ablations then tuned only their rate." * are_retuned
    return f"{who} had {trials} trial{'s' * (trials != '1')} to tune {settings}{again}.{ablations}"


def _lost(row: Row) -> str:
    return "diverged" if row["diverged"] >= row["failed"] else "failed"


def _interval(row: Row) -> str:
    ends = [_lost(row) if row[end] is None else number(row[end], 3) for end in ("low", "high")]
    return "–" if ends == [_lost(row)] * 2 or row["seeds"] == 1 else " – ".join(ends)


def _score_columns(rows: list[Row]) -> list[_Column]:
    are_enough = {row["seeds"] >= _SEEDS_FOR_95 for row in rows if row["seeds"]}
    meaning = f"The lowest and highest score; 95% confidence needs {_SEEDS_FOR_95} seeds."
    if True in are_enough:
        few = f"; for under {_SEEDS_FOR_95}, their range" * (False in are_enough)
        meaning = f"The median's 95% confidence interval over seeds{few}."
    return [
        _Column("#", [str(row["rank"]) for row in rows]),
        _Column("optimizer", [row["optimizer"] for row in rows], is_text=True),
        _Column("score", [_lost(row) if row["score"] is None else number(row["score"]) for row in rows]),
        _Column("interval", list(map(_interval, rows)), meaning),
    ]


def _against_leaders(study: Study, problem: str) -> dict[str, str]:
    cells: dict[str, str] = {}
    for entry, leader, verdict in against_leaders(study, problem):
        cells |= {entry.label: verdict.verdict, leader.label: "leader"}
    return cells


def _verdict_column(study: Study, problem: str, rows: list[Row]) -> _Column:
    reference = study.reference(problem)
    cells = {reference.label: "reference"} if reference else _against_leaders(study, problem)
    for row in (row for row in rows if row["verdict"]):
        is_usual = reference and row["against"] == reference.label
        cells[row["optimizer"]] = row["verdict"] if is_usual else f"{row['verdict']}, against {row['against']}"
    standard = reference.label if reference else "the leader" + " of its criterion" * (len(study.leagues(problem)) > 1)
    others = " unless the row names another" * any(", against " in cell for cell in cells.values())
    meaning = f"Against {standard}{others}, seed by seed; equivalent is within {margin_text(study)}."
    return _Column("verdict", [cells.get(row["optimizer"], "–") for row in rows], meaning, is_text=True)


def _speedup_column(study: Study, problem: str, rows: list[Row], faster: dict[str, Speedup]) -> _Column:
    cells = [speedup_text(found) if (found := faster.get(row["optimizer"])) else "–" for row in rows]
    meaning = f"How many times as long {study.design(problem).reference} needs to match it (95% interval)."
    return _Column("speed-up", cells, meaning, is_text=True)


def _telling_axes(race: Race | None) -> list[str]:
    """The measured cost axes, without evaluations where they are the same as steps."""
    times = race.times if race else {}
    return [axis for axis in COSTS if axis in times and (axis != "evaluations" or times[axis] != times["steps"])]


def _target_text(race: Race) -> str:
    costs = " / ".join(_telling_axes(race)).capitalize()
    return f"{costs} to a target of {number(race.target)}{' (derived)' if race.derived else ''}"


def _to_target(row: Row, axes: list[str]) -> str:
    if row["steps_to_target"] is None:
        return "–" if row["target"] is None else "missed"
    return " / ".join(number(row[f"{axis}_to_target"], 2 if axis == "seconds" else 4) for axis in axes)


def _target_column(study: Study, problem: str, rows: list[Row], race: Race | None) -> _Column:
    meaning = target_remark(study, problem, race) if problem in study.ranked else ""
    if race:
        whose = "the reference" if study.reference(problem) else "the middle contestant"
        usual = f"That is {whose}'s median final score, or with an even number of seeds, the worse of the middle two."
        median = "The cost is the median over seeds, where a seed that misses the target counts as infinitely slow"
        if "seconds" in race.times:
            median += ". So it can exceed the median seconds of a whole trial"
        meaning = " ".join(filter(None, [f"{_target_text(race)}.", meaning or usual * race.derived, f"{median}."]))
    return _Column("to target", [_to_target(row, _telling_axes(race)) for row in rows], meaning)


def _seeds(row: Row) -> str:
    finished = max(0, row["seeds"] - row["diverged"] - row["failed"])
    return str(finished) if finished == row["seeds"] else f"{finished} of {row['seeds']}"


def _seeds_column(rows: list[Row], are_uneven: bool) -> _Column:
    uneven = "How many have a score. A verdict uses only those that both ran."
    return _Column(
        "seeds", list(map(_seeds, rows)), uneven if are_uneven else "How many final seeds ended with a score."
    )


def _further_columns(study: Study, problem: str, rows: list[Row], race: Race | None) -> list[_Column]:
    cost = study.design(problem).train_for
    lengths = ["steps", *cost.keys() & {"evaluations"}] if cost and problem in study.ranked else []
    test_metrics = dict.fromkeys(name for row in rows for name in row["metrics"] if _is_test(name))
    chosen = "The tuned settings that its final seeds ran with." + f" {_REPEATS}" * _has_repeats(study, problem)
    is_script = any(entry.final[0].trial.problem == SCRIPT for entry in study.ranked.get(problem, []))
    loading = "loading data, " * (not is_script)
    timed = f"The median time that a seed trained for, without {loading}warming up and evaluating."
    return [
        _Column("tuned", [settings_text(row["setting"]) or "–" for row in rows], chosen, is_text=True),
        _Column("budget", [str(row["tuning_trials"]) for row in rows], "How many trials its tuning had."),
        *(
            _Column(name, [number(row[name], 6) for row in rows], f"The {name} that it trained for.")
            for name in lengths
        ),
        _target_column(study, problem, rows, race),
        _Column("seconds", [number(row["seconds"], 2) for row in rows], timed),
        _Column("memory", [size(row["state_bytes"]) for row in rows], "The size of the optimizer's own state."),
        *(
            _Column(name.replace("_", " "), [number(row["metrics"].get(name)) for row in rows], _TEST_METRIC)
            for name in test_metrics
        ),
    ]


def _add_captions(table: Ranking, study: Study, race: Race | None) -> None:
    problem = table.problem
    scores = f"Median {metric_name(study, problem)} {when_scored(study, problem)}; "
    scores += f"{'higher' if study.maximize[problem] else 'lower'} is better."
    untested = _untested_remark(study, problem)
    table.short_caption = " ".join(filter(None, [scores, _tuning_remark(study, problem), untested]))
    remarks = [scores, "The budget is in tuning trials.", _REPEATS * _has_repeats(study, problem)]
    remarks += [f"{_target_text(race)}." if race else "", target_remark(study, problem, race), untested]
    table.caption = " ".join(filter(None, [*remarks, study.manifest.notes.get(problem)]))


def _fill(table: Ranking, study: Study, rows: list[Row], race: Race | None) -> None:
    # Medians of different seeds can be in another order than their verdicts, so that must show.
    are_uneven = len({row["seeds"] for row in rows if row["seeds"]}) > 1
    problem, columns = table.problem, _score_columns(rows) + [_seeds_column(rows, True)] * are_uneven
    if problem in study.ranked:
        faster = speedups(study, problem)
        judged = _verdict_column(study, problem, rows), _speedup_column(study, problem, rows, faster)
        columns += (column for column in judged if set(column.cells) != {"–"})
        table.findings = findings(study, problem, faster)
        _add_captions(table, study, race)
    table.main_columns = len(columns)
    columns += [_seeds_column(rows, False)] * (not are_uneven) + _further_columns(study, problem, rows, race)
    table.header = [column.header for column in columns]
    table.rows = [list(cells) for cells in zip(*(column.cells for column in columns))]
    table.text_columns = tuple(index for index, column in enumerate(columns) if column.is_text)
    table.glossary = {column.header: column.meaning for column in columns if column.meaning}


def rankings(study: Study, all_races: dict[str, Race] | None = None, only: list[str] | None = None) -> list[Ranking]:
    """`only` leaves out the rows and remarks of other contestants, and changes none of the rest."""
    all_races = races(study) if all_races is None else all_races
    shown = set(only or study.contestants)
    tables = {problem: Ranking(problem, lines) for problem, lines in warning_lines(study, all_races, shown).items()}
    for problem, rows in itertools.groupby(summary_rows(study, all_races), lambda row: row["problem"]):
        _fill(tables[problem], study, list(rows), all_races.get(problem))
    for table in tables.values():
        table.rows = [row for row in table.rows if row[1] in shown]
        table.findings = {label: line for label, line in table.findings.items() if label in shown}
    return list(tables.values())


def common_warnings(tables: list[Ranking]) -> list[str]:
    """Those that hold for every problem, and need saying only once."""
    first, *others = (table.warnings for table in tables)
    return [line for line in first if all(line in each for each in others)]
