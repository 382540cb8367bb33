"""How contestants look. Each keeps one colour, line and marker in every figure."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from psgd_bench.common.names import family

# Okabe and Ito's palette for colour-blind readers, with grey for their yellow, which is too faint for lines.
_COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#888888"]
_OWN_SYMBOLS = {
    "o": "circle",
    "s": "square",
    "D": "diamond",
    "^": "triangle-up",
    "v": "triangle-down",
    "P": "cross",
    "h": "hexagon",  # A cross on its side stands for a divergence.
    "*": "star",
}
_MARKERS = list(_OWN_SYMBOLS)
# Those of the other marks, in matplotlib's words and in Plotly's.
SYMBOLS = {"x": ("x", "x-thin"), "|": ("|", "line-ns"), "ring": ("o", "circle-open")}
SYMBOLS |= {side: (marker, f"triangle-{side}") for marker, side in zip("^v<>", ("up", "down", "left", "right"))}
_LINES: list[Any] = ["-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2)), (0, (8, 2)), (0, (4, 1, 1, 1, 1, 1))]
_ONE_PANEL = 10


@dataclass
class Styles:
    """`panels` divides many contestants into sets that are few enough to be told apart."""

    line: dict[str, dict[str, Any]]
    panels: list[list[str]]


def styles_for(labels: list[str]) -> Styles:
    """Contestants of one sweep share a line style, so a geometry has the same colour in every sweep."""
    sizes = Counter(map(family, labels))
    families: dict[str, list[str]] = {}
    for label in labels:
        stem = family(label)
        families.setdefault(stem if sizes[stem] > 3 and len(labels) > len(_COLOURS) else "", []).append(label)
    groups = [each[i : i + len(_COLOURS)] for each in families.values() for i in range(0, len(each), len(_COLOURS))]
    line = {
        label: {"color": _COLOURS[i], "linestyle": _LINES[g % len(_LINES)], "marker": _MARKERS[(i + g) % len(_MARKERS)]}
        for g, group in enumerate(groups)
        for i, label in enumerate(group)
    }
    return Styles(line, groups if len(labels) > _ONE_PANEL else [labels])


def for_page(style: dict[str, Any]) -> dict[str, Any]:
    """The same style in Plotly's words. `dashes` are in pixels."""
    dashes = () if style["linestyle"] == "-" else style["linestyle"][1]
    return {"colour": style["color"], "dashes": [2 * x for x in dashes], "symbol": _OWN_SYMBOLS[style["marker"]]}
