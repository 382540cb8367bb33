"""The error rates of the verdicts, by seeded simulation: python -m benchmarks.verdicts"""

import itertools
import math

import numpy as np

from psgd_bench.results.analysis.statistics import Paired, verdicts

KINDS = ("normal", "skewed", "decades", "partly diverged")
CONTESTANTS = 7


def _scores(kind: str, seeds: int, gap: float, generator: np.random.Generator) -> np.ndarray:
    """(contestant, seed). The first is better by `gap` standard deviations of a paired difference."""
    shape = (CONTESTANTS, seeds)
    noise = generator.exponential(size=shape) if kind == "skewed" else generator.normal(size=shape)
    noise[0] -= gap * math.sqrt(2)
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
        sum(bool({"better", "worse"} & set(_words(_scores(kind, seeds, 0, generator)))) for _ in range(repeats))
        / repeats
    )


def power(kind: str, seeds: int, repeats: int) -> float:
    """How often a gap of three paired deviations is found, within the same 7-way comparison."""
    generator = np.random.default_rng(1)
    return sum(_words(_scores(kind, seeds, 3, generator))[0] == "better" for _ in range(repeats)) / repeats


if __name__ == "__main__":
    print("| Scores | False calls, 3 seeds | 5 seeds | 8 seeds | Gap found, 8 seeds |\n|---|---|---|---|---|")
    for name in KINDS:
        rates = [false_call_rate(name, seeds, 10_000) for seeds in (3, 5, 8)] + [power(name, 8, 4000)]
        print(f"| {name} | " + " | ".join(f"{rate:.1%}" for rate in rates) + " |", flush=True)
