"""Numbers and labels as text for people. A label must stay text wherever it is put."""

import hashlib
import math
import re
from collections.abc import Collection, Container, Iterable, Sequence
from typing import Any

# A table's row and column, not counting the header.
Cell = tuple[int, int]


def number(value: Any, digits: int = 4) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "–"
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    if min(1000, 10**digits - 0.5) <= abs(value) < 1e6:
        return f"{value:,.0f}"
    return re.sub(r"e\+?(-?)0*", r"e\1", f"{value:.{digits}g}")


def settings_text(setting: dict[str, Any]) -> str:
    """A momentum of 0.9995 must not read as 1."""
    digits = {name: 6 if isinstance(x, float) and 0.99 < x < 1 else 3 for name, x in setting.items()}
    return ", ".join(f"{name}={number(value, digits[name])}" for name, value in setting.items())


def size(count: float | None) -> str:
    if count is None:
        return "–"
    power = min(3, int(math.log10(max(count, 1))) // 3)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB')[power]}"


def listed(items: list[str]) -> str:
    if len(items) > 4:
        return f"{', '.join(items[:3])} and {len(items) - 3} more"
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def span(counts: Collection[int]) -> str:
    """Such as "5", or "5 to 20"."""
    return " to ".join(map(str, sorted({min(counts), max(counts)})))


def file_stem(label: str) -> str:
    """A safe file name. A hash keeps apart labels that differ only in what had to be dropped."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", label):
        return label
    readable = re.sub(r"[^A-Za-z0-9]+", "_", label).strip("_")[:50]
    return f"{readable}-{hashlib.sha256(label.encode()).hexdigest()[:6]}".lstrip("-")


def markdown(text: str) -> str:
    escaped = re.sub(r"([\\`*|$~]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|\](?=[(\[:]))", r"\\\1", text)
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;").replace("\n", " ")


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]], bold: Container[Cell] = ()) -> str:
    body = (
        [f"**{markdown(text)}**" if (row, column) in bold else markdown(text) for column, text in enumerate(cells)]
        for row, cells in enumerate(rows)
    )
    lines = [map(markdown, header), ["---"] * len(header), *body]
    return "\n".join("| " + " | ".join(line) + " |" for line in lines)


def spreadsheet(text: str) -> str:
    """A leading apostrophe keeps spreadsheets from running a cell as a formula."""
    return "'" + text if text.startswith(("=", "+", "-", "@", "\t")) else text
