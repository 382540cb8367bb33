"""Settings that did well on other problems, with which a budgeted search begins.

`python -m benchmarks.starts` learns them, and writes starts.json.
"""

import json
from functools import cache
from pathlib import Path

from psgd_bench.runners.optimizers.axes import Axis, Setting
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.optimizers.spaces import AMBIGUOUS, ROLE_RATES, Space, counterpart

STARTS_FILE = Path(__file__).with_name("starts.json")


@cache
def _learned() -> dict[str, list[Setting]]:
    return json.loads(STARTS_FILE.read_text("utf-8"))


def whole_space(name: str) -> Space:
    """All that a budget may tune of a built-in optimizer."""
    record = OPTIMIZERS[name]
    return {"lr": record.lr_axis} | record.space | ({} if record.has_one_rate else ROLE_RATES)


def _carried(value: object, source: Axis, target: Axis) -> object:
    """To the same place along the other axis, as the same number may mean much more there, or much less."""
    if source.scale is None:
        return value if value in target.values else target.values[0]
    return target.near(source.position(value))


def starts_of(kind: str, axes: Space) -> list[Setting]:
    """The list of that kind of optimizer, for those of the axes that have a counterpart in its space."""
    space = whole_space(kind)
    names = [name for name, axis in axes.items() if name not in AMBIGUOUS or axis.origin == 1]
    sources = {name: source for name in names if (source := counterpart(name, space))}
    return [
        {name: _carried(start[source], space[source], axes[name]) for name, source in sources.items()}
        for start in _learned().get(kind, [])
    ]
