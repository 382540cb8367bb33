"""Planning a problem's `transfer`: which sizes make a ladder, and where each contestant's settings come from."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from psgd_bench.results.analysis.tuning import is_number
from psgd_bench.results.storage.records import Ladder, Rung
from psgd_bench.runners.optimizers.grouping import Parameters
from psgd_bench.runners.optimizers.scaling import Size
from psgd_bench.runners.planning.options import Known, Nodes, label_of, read_option, shown, spelled, swept
from psgd_bench.runners.planning.plan import PlannedEntry, PlannedProblem
from psgd_bench.runners.planning.problems import MAX_PROBLEMS
from psgd_bench.suites.format.document import Node, respelled
from psgd_bench.suites.format.schema import Item


@dataclass
class Measured:
    """A problem of a ladder, with its entries."""

    problem: PlannedProblem
    entries: list[PlannedEntry]
    parameters: int

    @classmethod
    def of(cls, entries: list[PlannedEntry], parameters: Parameters) -> "Measured":
        """It also gives the problem its size. The width is read off the model, so the option may have any name.

        The batch is read off the option `batch_size` alone. A problem without it, such as a script, counts as having
        the same batch at every size.
        """
        problem, shapes = entries[0].problem, {name: p.shape for name, p in parameters.trainable.items()}
        matrices = [shape for name, shape in shapes.items() if len(shape) > 1 and parameters.roles[name] == "hidden"]
        width = statistics.median_high([math.prod(shape[1:]) for shape in matrices] or [1])
        problem.size = Size(width, _number(problem.options.get("batch_size")) or 1)
        return cls(problem, entries, sum(map(math.prod, shapes.values())))


def _number(value: Any) -> float | None:
    """Also the amount of a `train_for`."""
    (only,) = value.values() if isinstance(value, dict) and len(value) == 1 else [value]
    return only if is_number(only) and only > 0 else None


class Transfer:
    """That of one item of `problems`. Its other swept options make a ladder for each of their values."""

    def __init__(self, node: Node, item: Item, known: Known) -> None:
        self._node = node
        _, sweep, _ = spelled(item, known, ["transfer"])
        if not isinstance(self._node.value, dict) or len(self._node.value) != 1:
            raise self._node.error("name one swept option and the value to search on, as in {width: 64}")
        ((self._option, start),) = respelled(self._node.value, list(known), "option").items()
        if self._option not in sweep:
            raise start.error(
                f"{self._option} isn't swept; add, for instance, sweep: {{{self._option}: [64, 128, 256]}}"
            )
        self._start = shown(read_option(self._option, start, known))
        self._variations: list[tuple[Nodes, dict[str, str]]] = list(swept(sweep, known, MAX_PROBLEMS))
        self._values = [read_option(self._option, nodes[self._option], known) for nodes, _ in self._variations]
        if len(texts := list(dict.fromkeys(map(shown, self._values)))) < 2:
            raise start.error(f"a ladder needs two or more values of {self._option}")
        if self._start not in texts:
            raise start.error(f"{self._start} is not among the swept values, {', '.join(texts)}")

    def _sizes(self, places: list[int], measured: Sequence[Measured]) -> tuple[str, Sequence[float]]:
        """What the ladder is in. An option that is no number, such as a script's `args`, goes by what it changes."""
        values = [self._values[place] for place in places]
        names = {next(iter(value), "") if isinstance(value, dict) else self._option for value in values}
        ways: dict[str, Sequence[Any]] = {names.pop(): list(map(_number, values))} if len(names) == 1 else {}
        ways.setdefault("parameters", [measured[place].parameters for place in places])
        ways.setdefault("steps", [measured[place].problem.steps for place in places])
        for name, sizes in ways.items():
            if None not in sizes and len(set(sizes)) == len(sizes):
                return name, sizes
        raise self._node.error(
            f"the values of {self._option} have no order of size: they are no positive numbers, and don't each give "
            "another number of parameters or steps"
        )

    def ladders(self, measured: Sequence[Measured]) -> list[Ladder]:
        """`measured` has the item's problems in their order. Each entry but the first size's is given its source."""
        others: dict[tuple[tuple[str, str], ...], list[int]] = {}
        for place, (_, variation) in enumerate(self._variations):
            others.setdefault(tuple(each for each in variation.items() if each[0] != self._option), []).append(place)
        ladders = []
        for rest, places in others.items():
            option, sizes = self._sizes(places, measured)
            ordered = sorted(zip(sizes, places))
            start = [shown(self._values[place]) for _, place in ordered].index(self._start)
            line = [measured[place] for _, place in ordered]
            for nearer, farther in [*itertools.pairwise(line[start:]), *itertools.pairwise(line[start::-1])]:
                _carry(nearer, farther, self._node)
            name = label_of(line[0].problem.label.rpartition("[")[0], "", dict(rest))
            rungs = [Rung(each.problem.label, size, each.parameters) for (size, _), each in zip(ordered, line)]
            ladders.append(Ladder(name, option, rungs, line[start].problem.label))
        return ladders


def _carry(source: Measured, target: Measured, node: Node) -> None:
    """An ablation keeps its source, which is the full optimizer on its own problem."""
    if (source.problem.score, source.problem.design.reference) != (
        target.problem.score,
        target.problem.design.reference,
    ):
        raise node.error("all the sizes of a ladder need the same `score` and `reference`")
    for earlier, entry in zip(source.entries, target.entries, strict=True):
        if not entry.source and entry.axes:
            entry.source = earlier.problem.label, earlier.label
        if "lr" in entry.options and not entry.is_ablation:
            entry.remarks.append("its learning rate is fixed, so it stays the same at every size")
