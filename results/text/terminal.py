"""Prose and tables that fit the terminal. Nothing is ever cut, and a user's label stays harmless text."""

import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len, chop_cells
from rich.console import Console
from rich.table import Table
from rich.text import Text

_NARROWEST, _WIDEST_PROSE = 40, 120
_GAP = 2
# Text is folded no narrower than this, as a table of tall rows is harder to read than two tables.
_NARROWEST_FOLD = 24
# A command or a suite's line in backticks counts as one word.
_WORD = re.compile(r"(?:`psgd-bench [^`]*`|`[^`]{1,30}`|\S)+")


def _width() -> int:
    """COLUMNS overrides the terminal's width, and the 80 of a pipe or a file."""
    return max(_NARROWEST, shutil.get_terminal_size((80, 24)).columns)


def _console() -> Console:
    """What it gets is already folded, as rich would break a command or a path."""
    return Console(markup=False, highlight=False, emoji=False, width=10_000)


def harmless(text: str) -> str:
    """One line, with each control character shown as its escape."""
    return "".join(c if c.isprintable() else " " if c.isspace() else ascii(c)[1:-1] for c in text)


def _filled(pieces: Iterable[str], width: int, indent: str = "") -> list[str]:
    """Like textwrap, which can't count wide characters or keep a piece with spaces whole."""
    lines: list[str] = []
    for piece in pieces:
        if lines and cell_len(f"{lines[-1]} {piece}") <= width:
            lines[-1] += f" {piece}"
        else:
            lines.append(indent + piece if lines else piece)
    return lines


def wrapped(text: str, indent: str = "", margin: str = "") -> str:
    """`margin` starts every line, and `indent` each but the first. A long path or command is left to the terminal."""
    width = min(_width(), _WIDEST_PROSE) - len(margin)
    pieces: list[str] = []
    for word in _WORD.findall(harmless(text)):
        pieces += [word] if "/" in word or "`psgd-bench " in word else chop_cells(word, width - len(indent))
    return "\n".join(margin + line for line in _filled(pieces, width, indent))


def print_prose(text: str, style: str = "", indent: str = "") -> None:
    _console().print(Text(wrapped(text, indent), style))


def _clauses(cell: str) -> list[str]:
    return re.split("(?<=,) ", cell)


def _folded(cell: str, width: int) -> str:
    """After commas where that is enough, so that a number stays beside its name or interval."""
    if cell_len(cell) <= width:
        return cell
    words = (word for clause in _clauses(cell) for word in ([clause] if cell_len(clause) <= width else clause.split()))
    return "\n".join(_filled((piece for word in words for piece in chop_cells(word, width)), width))


@dataclass
class _Column:
    header: str
    cells: list[str]
    is_text: bool

    @property
    def natural(self) -> int:
        return max(map(cell_len, [self.header, *self.cells]))

    @property
    def least(self) -> int:
        """The narrowest that folds it well."""
        pieces = [clause for cell in self.cells for clause in (_clauses(cell) if self.is_text else [cell])]
        return min(self.natural, max(_NARROWEST_FOLD * self.is_text, *map(cell_len, [self.header, *pieces])))


def _span(widths: Iterable[int]) -> int:
    return sum(width + _GAP for width in widths) - _GAP


def _narrowed(widths: list[int], room: int) -> list[int]:
    """The widest give way first."""
    cap = next((cap for cap in range(max(widths), 1, -1) if _span(min(w, cap) for w in widths) <= room), 2)
    return [min(width, cap) for width in widths]


def _parts(columns: list[_Column], names: int, room: int) -> Iterator[tuple[list[_Column], list[int]]]:
    """Sets of columns that fit, with their widths. Each starts with the columns that name the rows."""
    widths = [column.least for column in columns]
    if _span(widths) > room:
        widths[:names] = _narrowed(widths[:names], room // 2)
        widths[names:] = (min(width, room - _span(widths[:names]) - _GAP) for width in widths[names:])
    parts = [list(range(names))]
    for index in range(names, len(columns)):
        if _span(widths[i] for i in [*parts[-1], index]) > room:
            parts.append(list(range(names)))
        parts[-1].append(index)
    for part in parts:
        own = {index: widths[index] for index in part}
        for index in part:
            widest = min(columns[index].natural, own[index] + room - _span(own.values()))
            if index >= names or len(parts) == 1 or widest == columns[index].natural:  # A name folds alike in all.
                own[index] = widest
        yield [columns[index] for index in part], list(own.values())


def print_heading(title: str, caption: str = "") -> None:
    text = Text(wrapped(f"{title}: {caption}" if caption else title))
    text.stylize("bold", 0, len(harmless(title)))
    _console().print(Text("\n") + text)


def print_table(
    header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: Collection[int], names: int = 2
) -> None:
    """Text is folded to fit. If that isn't enough, the table is split, and each part repeats `names` columns."""
    console, cells = _console(), zip(*([*map(harmless, row)] for row in rows))
    columns = [_Column(harmless(name), [*own], i in text_columns) for i, (name, own) in enumerate(zip(header, cells))]
    for index, (part, widths) in enumerate(_parts(columns, names, _width()) if columns else []):
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for column, width in zip(part, widths):
            table.add_column(Text(_folded(column.header, width)), justify="left" if column.is_text else "right")
        for row in zip(*(column.cells for column in part)):
            table.add_row(*(Text(_folded(cell, width)) for cell, width in zip(row, widths)))
        console.line(min(index, 1))
        console.print(table)
