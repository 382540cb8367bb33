"""Verdicts that are tried again as seeds are added, at one error rate over all the looks."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from psgd_bench.results.analysis.statistics import ALPHA, Paired, Verdict, verdicts

Key = TypeVar("Key", bound=Hashable)
# Each look takes a share of the error rate. With more of them, that costs more seeds than stopping sooner saves.
_GROWTH = 1.5


def looks_between(fewest: int, most: int) -> list[int]:
    """The numbers of seeds at which to look: for 4 to 32, they are 4, 6, 9, 14, 21 and 32."""
    steps = max(1, round(math.log(most / fewest, _GROWTH)))
    return sorted({round(fewest * (most / fewest) ** (step / steps)) for step in range(steps + 1)})


def sequential_verdicts(
    keys: Sequence[Key], pair_at: Callable[[Key, int], Paired | None], looks: Sequence[int], margin: float
) -> dict[Key, Verdict]:
    """Each comparison's verdict at the first look that settles it, or else at the last that it has the seeds for.

    `pair_at` gives a comparison on its first so many seeds, or None if it doesn't have them. Every look gets an equal
    share of the error rate, and a difference that is found passes its shares on (Holm).
    """
    found: dict[Key, Verdict] = {}
    unsettled, in_family = list(keys), len(keys)
    for look in looks:
        pairs = {key: pair for key in unsettled if (pair := pair_at(key, look))}
        new = verdicts(list(pairs.values()), margin, ALPHA / len(looks), in_family - len(pairs), look == looks[-1])
        found |= zip(pairs, new)
        unsettled = [key for key in pairs if found[key].verdict == "inconclusive"]
        in_family -= sum(verdict.verdict != "inconclusive" and verdict.rules_out_zero for verdict in new)
    return found
