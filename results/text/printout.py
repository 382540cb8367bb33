"""What a run prints when it ends: the tables, and then the answer, which is what stays on the screen."""

from collections.abc import Iterable

from psgd_bench.results.analysis.caveats import UNFINISHED
from psgd_bench.results.analysis.comparison import against_leaders
from psgd_bench.results.analysis.contents import Contents
from psgd_bench.results.analysis.selection import Selection
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.text import answer
from psgd_bench.results.text.overviews import overviews
from psgd_bench.results.text.ranking import Ranking, common_warnings, rankings
from psgd_bench.results.text.tally import sweep_sentences, tally_table
from psgd_bench.results.text.terminal import print_heading, print_prose, print_table
from psgd_bench.results.text.verdicts import sentence

_HANGING = "  "


def _print_items(lines: Iterable[str], style: str = "") -> None:
    for line in lines:
        print_prose(line, style, _HANGING)


def _print_warnings(lines: Iterable[str]) -> None:
    _print_items((f"warning: {line}" for line in lines), "yellow")


class Printout:
    """`details` adds the columns of settings and costs, and a sentence on each verdict."""

    def __init__(self, study: Study, details: bool = False) -> None:
        self._contents, self._details = Contents(Selection(study)), details
        self._rankings, self._overviews = rankings(study, self._contents.races), overviews(study)
        unfinished = [UNFINISHED] * (not study.manifest.complete)
        self._common = [*dict.fromkeys(unfinished + common_warnings(self._rankings))]
        self._explained: set[str] = set()

    def _own_warnings(self, table: Ranking) -> list[str]:
        return [] if table.repeats_warnings else [line for line in table.warnings if line not in self._common]

    def _print(self, table: Ranking) -> None:
        shown = slice(None if self._details else table.main_columns)
        header = table.header[shown] if table.rows else []
        print_heading(table.problem, table.short_caption or table.caption)
        print_table(header, (row[shown] for row in table.rows), table.text_columns, names=2 + ("problem" in header))
        meanings = [f"{name}: {table.glossary[name]}" for name in header if name in table.glossary]
        _print_items((line for line in meanings if line not in self._explained), "dim")
        self._explained.update(meanings)
        _print_warnings(self._own_warnings(table))

    def print_tables(self) -> None:
        study = self._contents.study
        for table in self._rankings:
            self._print(table)
            if self._details and table.problem in study.ranked:
                print()
                with_leaders = (sentence(*each) for each in against_leaders(study, table.problem))
                _print_items(table.findings.values() or with_leaders)
            if len(self._rankings) > 1 and table.problem in study.ranked:
                self._print_answer_of(table.problem)
        for table in filter(None, [tally_table(self._contents), *self._overviews]):
            self._print(table)

    def _print_answer_of(self, problem: str) -> None:
        print()
        for paragraph in answer.of_problem(self._contents, problem):
            print_prose(paragraph)

    def _print_warnings_of_all(self) -> None:
        if self._common:
            print()
        _print_warnings(line if line == UNFINISHED else f"on every problem, {line}" for line in self._common)
        if count := sum(len(self._own_warnings(table)) for table in [*self._rankings, *self._overviews]):
            _print_warnings([f"see the {f'{count} warnings' if count > 1 else 'warning'} under the tables above"])

    def print_answer(self) -> None:
        contents, problems = self._contents, [table.problem for table in self._rankings]
        if len(problems) == 1:
            _print_warnings(self._common)
            self._print_answer_of(*problems)
        else:
            print_heading("The answer")
            _print_items(f"{problem}: {answer.briefly(contents, problem)}" for problem in problems)
            self._print_warnings_of_all()
        trends = [line for table in self._overviews for line in table.findings.values()]
        if lines := [*sweep_sentences(contents), *trends]:
            print()
            _print_items(lines)
        if overall := answer.overall(contents):
            print()
            print_prose(overall)
