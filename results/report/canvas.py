"""The common look of figures: their fonts and text."""

import textwrap
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import matplotlib.style
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

_FALLBACK_FONTS = ["Noto Sans CJK JP", "Microsoft YaHei", "PingFang SC", "Arial Unicode MS"]
_LABEL_CHARACTERS = 44  # Longer labels wrap.
_LOOK: Any = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#ececec",
    "axes.axisbelow": True,
    "lines.linewidth": 1.3,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "legend.handlelength": 3.0,
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
    "axes.unicode_minus": False,
    "svg.hashsalt": "psgd-bench",
}


@cache
def _fonts() -> list[str]:
    installed = {font.name for font in font_manager.fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in _FALLBACK_FONTS if name in installed)]


@contextmanager
def house_style(**changes: Any) -> Iterator[None]:
    """It starts from matplotlib's defaults, as a user's `savefig.bbox` or `text.usetex` would spoil the figures."""
    with matplotlib.style.context(["default", _LOOK | {"font.family": _fonts()} | changes]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def undrawable(figure: Figure) -> str:
    """The characters of its text that none of the fonts has."""
    characters = {c for each in figure.findobj(Text) for c in each.get_text() if not c.isspace()}
    fonts = [font_manager.get_font(font_manager.findfont(name)) for name in _fonts()]
    return "".join(sorted(c for c in characters if not any(font.get_char_index(ord(c)) for font in fonts)))


def text(label: str, width: int = _LABEL_CHARACTERS) -> str:
    """A label as literal text, which matplotlib would otherwise read as mathematics between dollar signs."""
    return textwrap.fill(label, width).replace("$", r"\$")


def text_inches(words: str) -> float:
    """The width of the longest line of what `text` gave, in the present font."""
    font, lines = font_manager.FontProperties(), words.replace(r"\$", "$").split("\n")
    return max(text_to_path.get_text_width_height_descent(line, font, False)[0] for line in lines) / 72
