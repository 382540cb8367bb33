"""The drawings of diagnostics: each role over the steps, and the layers side by side."""

import statistics
from collections.abc import Callable, Iterator

import numpy as np

from psgd_bench.results.analysis.curves import Curve
from psgd_bench.results.analysis.diagnostics import QUANTITIES, ROLES, named, parsed
from psgd_bench.results.report.drawings.finals import Curves
from psgd_bench.results.report.drawings.model import Axis, Drawing, Trace, outline


def _measured(curve: Curve, name: str) -> dict[float, float]:
    """By step. A trial that diverged has the steps up to there."""
    values = curve.diagnostics.get(name, np.empty(0))
    return {float(step): float(x) for step, x in zip(curve.costs["steps"], values) if np.isfinite(x)}


def _over_seeds(label: str, seeds_at: dict[float, list[float]], is_across: bool) -> Iterator[Trace]:
    """The range and the median at each place."""
    if places := list(seeds_at):
        low, middle, high = np.transpose([(min(x), statistics.median(x), max(x)) for x in seeds_at.values()])
        yield outline(label, places, low, high, is_across)
        yield Trace(label, "line", *((middle, places) if is_across else (places, middle)))


def _over_steps(curves: list[Curve], name: str) -> dict[float, list[float]]:
    """It ends where the first seed does, as a median of the survivors would flatter it."""
    seeds = [found for curve in curves if (found := _measured(curve, name))]
    steps = [step for step in (seeds[0] if seeds else []) if all(step in each for each in seeds)]
    return {step: [each[step] for each in seeds] for step in steps}


def _over_layers(curves: list[Curve], names: list[str]) -> dict[float, list[float]]:
    rows = ([statistics.median(found.values()) for c in curves if (found := _measured(c, name))] for name in names)
    return {row: medians for row, medians in enumerate(rows) if medians}


def _value_axis(quantity: str, lines: list[np.ndarray], usual: Callable[[np.ndarray], float]) -> Axis:
    """A log scale needs a decade above a line's `usual` value. The end of a schedule alone would stretch over many."""
    is_positive = bool(lines) and min(map(np.min, lines)) > 0
    is_log = quantity.endswith("_rms") and is_positive and max(map(np.max, lines)) > 10 * min(map(usual, lines))
    return Axis(QUANTITIES[quantity], "value", "log" if is_log else "linear")


def distinct(seeds: Curves) -> Curves:
    """Of contestants with the very same trials, as an ablation's standard often has, a line would hide the first."""
    firsts = {curves[0].run.id: label for label, curves in reversed(list(seeds.items()))}
    return {label: curves for label, curves in seeds.items() if label in firsts.values()}


def diagnostic_names(seeds: Curves) -> list[str]:
    return list(dict.fromkeys(name for curves in seeds.values() for curve in curves for name in curve.diagnostics))


def by_steps(problem: str, seeds: Curves, name: str) -> Drawing:
    traces = [trace for label, own in seeds.items() for trace in _over_seeds(label, _over_steps(own, name), False)]
    y = _value_axis(parsed(name)[0], [trace.y for trace in traces if trace.mark == "line"], np.median)
    key = {"": f"{name}: the median over the seeds", "band": "shaded: their range"}
    return Drawing("diagnostics", {"problem": problem, "metric": name}, name, Axis("steps", "cost"), y, traces, key)


def of_roles(problem: str, seeds: Curves) -> list[list[Drawing]]:
    """A row for each quantity. A drawing's title is its curve's name."""
    known = diagnostic_names(seeds)
    rows = [[named(quantity, role, True) for role in ("", *ROLES)] for quantity in QUANTITIES]
    drawings = [[by_steps(problem, seeds, name) for name in row if name in known] for row in rows]
    return [drawn for row in drawings if (drawn := [drawing for drawing in row if drawing.traces])]


def of_layers(problem: str, seeds: Curves) -> Iterator[Drawing]:
    """One for each quantity."""
    layers = [(name, *parsed(name)[:2]) for name in diagnostic_names(seeds) if not parsed(name)[2]]
    key = {"": "Each layer's median over the run, as a median over the seeds", "band": "shaded: their range"}
    for quantity in QUANTITIES:
        own = {name: layer for name, its_quantity, layer in layers if its_quantity == quantity}
        found = {label: _over_layers(curves, list(own)) for label, curves in seeds.items()}
        if traces := [trace for label, seeds_at in found.items() for trace in _over_seeds(label, seeds_at, True)]:
            x = _value_axis(quantity, [trace.x for trace in traces if trace.mark == "line"], np.min)
            y, options = Axis("", names=list(own.values())), {"problem": problem, "metric": quantity}
            yield Drawing("diagnostics", options, f"{quantity}, by layer", x, y, traces, key)
