"""The error rates of the verdicts, by seeded simulation: python -m benchmarks.verdicts"""

import bisect
import itertools
import math
from collections.abc import Sequence

import numpy as np

from psgd_bench.results.analysis.sequential import looks_between, sequential_verdicts
from psgd_bench.results.analysis.statistics import Paired, verdicts

KINDS = ("normal", "skewed", "decades", "partly diverged")
CONTESTANTS = 7
LOOKS = looks_between(4, 32)
# Of the six contestants to the reference: some near and some far, and all alike.
GAPS = [(0.75, 1.5, 2, 3, 4, 6), (1,) * 6]


def _scores(kind: str, seeds: int, gaps: Sequence[float], generator: np.random.Generator) -> np.ndarray:
    """(contestant, seed). The first ones are better by `gaps`, in standard deviations of a paired difference."""
    shape = (CONTESTANTS, seeds)
    noise = generator.exponential(size=shape) if kind == "skewed" else generator.normal(size=shape)
    noise[: len(gaps)] -= np.array(gaps)[:, None] * math.sqrt(2)
    noise += generator.normal(size=seeds)  # What a seed does to every contestant.
    scores = 1e-4 * 10 ** (noise / 2) if kind == "decades" else 1 + 0.05 * noise
    return np.where(generator.random(shape) < 0.1, np.inf, scores) if kind == "partly diverged" else scores


def _words(scores: np.ndarray) -> list[str]:
    pairs = [Paired.of(a, b, floor=1e-14) for a, b in itertools.combinations(scores, 2)]
    return [found.verdict for found in verdicts(pairs, margin=0.01)]


def false_call_rate(kind: str, seeds: int, repeats: int) -> float:
    """How often any of the 21 pairs of equal contestants is called different."""
    generator = np.random.default_rng(0)
    return (
        sum(bool({"better", "worse"} & set(_words(_scores(kind, seeds, [], generator)))) for _ in range(repeats))
        / repeats
    )


def power(kind: str, seeds: int, repeats: int) -> float:
    """How often a gap of three paired deviations is found, within the same 7-way comparison."""
    generator = np.random.default_rng(1)
    return sum(_words(_scores(kind, seeds, [3], generator))[0] == "better" for _ in range(repeats)) / repeats


def _against_reference(scores: np.ndarray, looks: list[int]) -> tuple[list[str], float]:
    """The verdicts on all the others against the last, and the seeds that a contestant took on average."""

    def pair_at(index: int, seeds: int) -> Paired:
        return Paired.of(scores[index, :seeds], scores[-1, :seeds], floor=1e-14)

    found = list(sequential_verdicts(range(len(scores) - 1), pair_at, looks, margin=0.01).values())
    seeds = [verdict.seeds for verdict in found]
    return [verdict.verdict for verdict in found], (sum(seeds) + max(seeds)) / len(scores)


def sequential_false_call_rate(kind: str, repeats: int) -> float:
    """How often any of six contestants is called different from an equal reference, at any look."""
    generator = np.random.default_rng(2)
    words = (_against_reference(_scores(kind, LOOKS[-1], [], generator), LOOKS)[0] for _ in range(repeats))
    return sum(bool({"better", "worse"} & set(each)) for each in words) / repeats


def power_and_seeds(kind: str, gaps: Sequence[float], looks: list[int], repeats: int) -> tuple[float, float]:
    """The share of the gaps that is found, and the mean seeds of a contestant."""
    generator = np.random.default_rng(3)
    runs = [_against_reference(_scores(kind, LOOKS[-1], gaps, generator), looks) for _ in range(repeats)]
    return float(np.mean([word == "better" for words, _ in runs for word in words])), float(
        np.mean([n for _, n in runs])
    )


def _saving(kind: str, gaps: Sequence[float], repeats: int) -> str:
    """Against the fewest fixed seeds that find as many of the gaps, on the same scores."""
    found, seeds = power_and_seeds(kind, gaps, LOOKS, repeats)
    candidates = range(LOOKS[0], LOOKS[-1])
    fixed = LOOKS[0] + bisect.bisect(
        candidates, False, key=lambda n: power_and_seeds(kind, gaps, [n], repeats)[0] >= found
    )
    return f"{found:.1%} with {seeds:.1f} seeds, for {fixed} ({seeds / fixed:.2f}×)"


def main() -> None:
    print("| Scores | False calls, 3 seeds | 5 seeds | 8 seeds | Gap found, 8 seeds |\n|---|---|---|---|---|")
    for kind in KINDS:
        rates = [false_call_rate(kind, seeds, 10_000) for seeds in (3, 5, 8)] + [power(kind, 8, 4000)]
        print(f"| {kind} | " + " | ".join(f"{rate:.1%}" for rate in rates) + " |", flush=True)
    print(
        f"\n| Scores | False calls | {' | '.join(f'Gaps of {gaps}' for gaps in GAPS)} |\n|---|---|{'---|' * len(GAPS)}"
    )
    for kind in KINDS:
        cells = [f"{sequential_false_call_rate(kind, 10_000):.1%}", *(_saving(kind, gaps, 1000) for gaps in GAPS)]
        print(f"| {kind} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
