"""Tables as LaTeX that needs only booktabs, and fits the page of the class `article`.

Sizes are estimates: widths in characters, and heights in lines, both at \\footnotesize.
"""

import math
import re
import textwrap
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import TextIO

from psgd_bench.results.formatting import Cell
from psgd_bench.results.text.latex_text import latex
from psgd_bench.results.text.ranking import Ranking

_EM_PER_CHARACTER = 0.5
_PAGE_WIDTH, _PAGE_LINES, _GAP = 80, 55, 1.6
# By size of type, the page's width. A table takes a smaller one only if that keeps it in one piece.
_SIZES = {"": _PAGE_WIDTH, r"\scriptsize": 86, r"\fontsize{6}{7}\selectfont": 94}
_WIDEST_LABEL, _BOLD_WIDTH = 30, 1.15
_WIDTHS = dict.fromkeys(" .,:;'[]|ijl", 0.6) | dict.fromkeys("()-_frst", 0.8) | dict.fromkeys("mw%&@#+=×<>", 1.65)
# A caption is in the text's own size. A longer one would crowd out its table.
_CAPTION_WIDTH, _CAPTION_LINE, _LONGEST_CAPTION = 72, 1.3, 1100
_RULE_LINES = 2
# LaTeX holds only so many floats that wait for a page.
_FLOATS_AT_ONCE = 16
# A line may end within a name: after one of these marks, or anywhere in a long run without one.
_BREAK = re.compile(r"(?<=[_/@\[])(?=\S)|(?<=,)(?=[^\s\d])")
_LONGEST_RUN = 16


@cache
def _character_width(character: str) -> float:
    """What the fonts lack is printed as its code point."""
    if "U+" in latex(character):
        return 10
    return _WIDTHS.get(character, 1.65 if character.isupper() else 1 if character.isascii() else 1.3)


def _width(text: str) -> float:
    return sum(map(_character_width, text))


def _pieces(word: str) -> list[str]:
    return [piece for run in _BREAK.split(word) for piece in (run if _width(run) > _LONGEST_RUN else [run])]


def _flowing(text: str, width: int) -> str:
    """Words that are wider than that get places to break."""
    words = (_pieces(word) if _width(word) > width else [word] for word in text.split())
    return " ".join(r"\allowbreak{}".join(map(latex, pieces)) for pieces in words)


def _lines(text: str, width: int) -> int:
    """Ragged lines are seldom full."""
    return 1 if _width(text) <= width else math.ceil(1.1 * _width(text) / width)


@dataclass
class _Column:
    """Its cells begin with the header."""

    cells: list[str]
    is_text: bool
    bold: set[int]
    width: int

    def cell(self, row: int) -> str:
        text = self.cells[row] if self.is_text or not row else re.sub(r"(?<![\w.])-(?=\d)", "−", self.cells[row])
        wraps = _width(text) > self.width
        code = _flowing(text, self.width) if wraps else latex(text)
        if row in self.bold:
            code = r"\textbf{" + r"\boldmath " * ("$" in code) + code + "}"
        if not wraps:
            return code
        box = rf"\parbox[{'t' if row else 'b'}]{{{self.width * _EM_PER_CHARACTER:g}em}}"
        return rf"{box}{{\ragged{'right' if self.is_text else 'left'}\strut {code}\strut}}"


def _columns(table: Ranking, bold: Collection[Cell], names: int) -> list[_Column]:
    columns: list[_Column] = []
    for index, (header, *cells) in enumerate(zip(table.header, *table.rows)):
        of_header = max((_width(piece) for word in header.split() for piece in _pieces(word)), default=1)
        rows = {row + 1 for row, column in bold if column == index}
        of_cells = (_width(cell) * (_BOLD_WIDTH if row in rows else 1) for row, cell in enumerate(cells, 1))
        width = math.ceil(max(of_header, min(_width(header), _LONGEST_RUN / 2), *of_cells))
        room = _WIDEST_LABEL if index < names else _PAGE_WIDTH - sum(each.width + _GAP for each in columns[:names])
        columns.append(_Column([header, *cells], index in table.text_columns, rows, min(width, int(room))))
    return columns


def _side_by_side(columns: list[_Column], names: int, page_width: int) -> list[list[_Column]]:
    """Sets of columns that fit the width. Each repeats those that name the rows."""
    parts = [columns[:names]]
    for column in columns[names:]:
        if sum(each.width + _GAP for each in parts[-1]) + column.width > page_width:
            parts.append(columns[:names])
        parts[-1].append(column)
    return parts


@dataclass
class _Float:
    caption: str
    body: list[str]
    room: float

    @classmethod
    def under(cls, caption: str) -> "_Float":
        return cls(caption, [], _PAGE_LINES - _CAPTION_LINE * (1 + _lines(caption, _CAPTION_WIDTH)))


class _Layout:
    """One float, and further ones for what a page can't hold."""

    def __init__(self, caption: str, continued: str) -> None:
        self.floats, self._continued = [_Float.under(caption)], continued

    def add(self, code: str, lines: float) -> None:
        if lines > self.floats[-1].room and self.floats[-1].body:
            self.floats.append(_Float.under(self._continued))
        self.floats[-1].body.append(code)
        self.floats[-1].room -= lines

    def add_tabular(self, columns: list[_Column], size: str) -> None:
        heights = [max(_lines(c.cells[row], c.width) for c in columns) for row in range(len(columns[0].cells))]
        header, *rows = (" & ".join(c.cell(row) for c in columns) + r" \\" for row in range(len(heights)))
        alignment, frame = "".join("l" if c.is_text else "r" for c in columns), heights[0] + _RULE_LINES
        spacing = rf"{{{size}\setlength{{\tabcolsep}}{{{_GAP / 2 * _EM_PER_CHARACTER:g}em}}%"
        opening = [spacing, rf"\begin{{tabular}}{{@{{}}{alignment}@{{}}}}", r"\toprule", header, r"\midrule"]
        batches: list[tuple[list[str], int]] = [([], frame)]
        for row, height in zip(rows, heights[1:]):
            is_first = len(batches) == 1 and not self.floats[-1].body
            room = (self.floats[-1] if is_first else _Float.under(self._continued)).room
            if batches[-1][0] and batches[-1][1] + height > room:
                batches.append(([], frame))
            batches[-1] = [*batches[-1][0], row], batches[-1][1] + height
        for some, height in batches:
            self.add("\n".join([*opening, *some, r"\bottomrule", r"\end{tabular}}"]), height)

    def add_note(self, text: str) -> None:
        for part in textwrap.wrap(text, _LONGEST_CAPTION, break_on_hyphens=False):
            code = rf"\parbox{{\linewidth}}{{\raggedright {_flowing(part, _PAGE_WIDTH)}}}"
            self.add(code, _lines(part, _PAGE_WIDTH) + 0.5)


def _floats(table: Ranking, bold: Collection[Cell]) -> list[_Float]:
    caption, notes = f"{table.problem}. {table.caption}", " ".join(f"Warning: {line}." for line in table.warnings)
    if len(caption) + len(notes) <= _LONGEST_CAPTION:
        caption, notes = f"{caption} {notes}", ""
    else:
        caption, *rest = textwrap.wrap(caption, _LONGEST_CAPTION, break_on_hyphens=False)
        caption += " (continued below)" if rest else " Mind the warnings below." * bool(notes)
        notes = " ".join([*rest, notes])
    layout, names = _Layout(caption, f"{table.problem[:_CAPTION_WIDTH]}, continued."), table.text_columns[0] + 1
    columns = _columns(table, bold, names)
    parts = {size: _side_by_side(columns, names, width) for size, width in _SIZES.items()}
    size = next((size for size in parts if len(parts[size]) == 1), "")
    for part in parts[size]:
        layout.add_tabular(part, size)
    layout.add_note(notes)
    return layout.floats


def _code(floats: Iterable[_Float]) -> Iterator[str]:
    for count, each in enumerate(floats):
        yield from [r"\clearpage"] * (count > 0 and count % _FLOATS_AT_ONCE == 0)
        yield from (r"\begin{table}", r"\centering\footnotesize")
        yield rf"\caption{{{_flowing(each.caption, _WIDEST_LABEL)}}}"
        yield from (f"\\smallskip\n{code}\\par" for code in each.body)
        yield from (r"\end{table}", "")


def write_latex(tables: Iterable[Ranking], out: TextIO, bold: Collection[Cell]) -> None:
    """`bold` has cells, by row and column."""
    out.write("% Needs \\usepackage{booktabs}\n")
    out.writelines(f"{line}\n" for line in _code(each for table in tables for each in _floats(table, bold)))
