"""`merge_dims` and `block_size`: a parameter is cut into tiles, which the rest of the step takes for parameters."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from psgd._algorithm import dense_axes
from psgd._execution.saving import State

# Under block_size="auto", no dense factor is longer than this. The factors then hold about twice a matrix's entries.
LONGEST_FACTOR = 1024


def embedding_flags(group: State) -> Sequence[bool]:
    """For each of the group's parameters, whether it is an embedding."""
    return group.get("is_embedding") or (False,) * len(group["params"])


def _tile_sides(shape: tuple[int, ...], group: State, is_embedding: bool) -> list[int]:
    if group.get("block_size") != "auto":
        return [group.get("block_size") or n for n in shape]
    dense = dense_axes(shape, group, is_embedding)
    return [math.ceil(n / math.ceil(n / LONGEST_FACTOR)) if is_dense else n for n, is_dense in zip(shape, dense)]


@dataclass(frozen=True)
class Cut:
    """A parameter's shape after merging, and the place of each tile in that. Both include an axis of trials."""

    shape: tuple[int, ...]
    places: list[tuple[slice, ...]]

    @classmethod
    def of(cls, shape: Sequence[int], group: State, lead: tuple[int, ...], is_embedding: bool) -> "Cut":
        own, merges = tuple(shape[len(lead) :]), group.get("merge_dims")
        # Three axes may be a stack of experts, each of which must keep its own rows and columns.
        if merges and len(own) > (3 if merges == "auto" else 2):
            own = (own[0], math.prod(own[1:]))  # Fan-out and fan-in
        sides = _tile_sides(own, group, is_embedding)
        ranges = [[slice(i, min(i + side, n)) for i in range(0, n or 1, side or 1)] for n, side in zip(own, sides)]
        return cls((*lead, *own), list(itertools.product(*([slice(0, n)] for n in lead), *ranges)))

    @property
    def tile_shapes(self) -> list[tuple[int, ...]]:
        return [tuple(axis.stop - axis.start for axis in place) for place in self.places]

    def tiles(self, x: Tensor) -> list[Tensor]:
        whole = x.reshape(self.shape)
        return [whole] if len(self.places) == 1 else [whole[place] for place in self.places]


class Tiling:
    """Turns lists over the parameters into lists over their tiles. A parameter that isn't cut is one tile."""

    def __init__(self, groups: list[State], params: Sequence[Tensor], lead: tuple[int, ...]) -> None:
        self.cuts: dict[int, Cut] = {}
        # The positions of each group's tiles.
        self.ranges: list[range] = []
        # The parameter of each tile.
        self.sources: list[int] = []
        self.is_embedding: list[bool] = []
        numbered = enumerate(params)
        for group in groups:
            start = len(self.sources)
            for is_embedding, (index, param) in zip(embedding_flags(group), numbered):
                cut = Cut.of(param.shape, group, lead, is_embedding)
                if len(cut.places) > 1 or cut.shape != param.shape:
                    self.cuts[index] = cut
                self.sources += [index] * len(cut.places)
                self.is_embedding += [is_embedding] * len(cut.places)
            self.ranges.append(range(start, len(self.sources)))

    def cut(self, tensors: list[Any]) -> list[Any]:
        """None stands for a tensor that is absent."""
        if not self.cuts:
            return tensors
        tiles: list[Any] = []
        for index, x in enumerate(tensors):
            cut = self.cuts.get(index)
            tiles += [x] if cut is None else [None] * len(cut.places) if x is None else cut.tiles(x)
        return tiles

    def writing(self, tensors: list[Any]) -> AbstractContextManager[list[Any]]:
        """Tiles whose changes reach the tensors, even where merging needs a copy, as in channels-last order."""
        return self._written_back(tensors) if self.cuts else nullcontext(tensors)

    @contextmanager
    def _written_back(self, tensors: list[Any]) -> Iterator[list[Any]]:
        wholes = list(tensors)
        for index in self.cuts:
            if tensors[index] is not None:
                wholes[index] = tensors[index].detach().contiguous()
        yield self.cut(wholes)
        for index in self.cuts:
            if tensors[index] is not None and not tensors[index].is_contiguous():
                tensors[index].copy_(wholes[index])

    def states(self, states: list[State], active: Sequence[bool]) -> list[State]:
        """A parameter with several tiles keeps their states in the list "blocks"."""
        tiles: list[State] = []
        for index, state in enumerate(states):
            count = len(self.cuts[index].places) if index in self.cuts else 1
            kept = len(state.get("blocks") or ()) or ("Q" in state)
            if active[index] and kept and kept != count:
                raise misfit(index)
            if count == 1:
                tiles.append(state)
            else:
                blank: list[State] = [{} for _ in range(count)]
                tiles += state.setdefault("blocks", blank) if active[index] else blank
        return tiles


def misfit(index: int) -> ValueError:
    return ValueError(
        f"the state of parameter {index} was made for another shape, or for other options that shape the "
        "preconditioner; undo the change, or start it afresh with `del optimizer.state[parameter]`"
    )
