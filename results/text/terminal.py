"""Tables on standard output."""

from collections.abc import Collection, Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_table(
    title: str, caption: str, header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: Collection[int]
) -> None:
    """At its natural width: a narrow terminal wraps lines, but no label or number is cut."""
    console = Console(markup=False, highlight=False, emoji=False, width=10_000)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        table.add_column(Text(name), justify="left" if index in text_columns else "right", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    console.print(Text.assemble("\n", (title, "bold"), f"\n{caption}" if caption else ""))
    if table.rows:
        console.print(table)
