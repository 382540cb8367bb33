"""Prints the tables of README.md from results/. It trains nothing."""

from collections.abc import Iterable, Iterator
from typing import Any

import pandas

from psgd_bench.results.formatting import size
from study.record import RESULTS

RIVALS = {"rivals_llama": "Llama", "rivals_resnet": "ResNet"}
LADDERS = {"ladder": "Width", "length": "Steps"}


def read(suite: str, table: str) -> pandas.DataFrame:
    return pandas.read_csv(RESULTS / suite / f"{table}.csv")


def recorded(suites: Iterable[str]) -> list[str]:
    """The study runs in pieces, so some may have no results yet."""
    return [suite for suite in suites if (RESULTS / suite).exists()]


def with_verdicts(suite: str) -> pandas.DataFrame:
    """A row for each contestant on each problem, best first, with its one planned verdict if it has any."""
    scores = read(suite, "contestants").drop(columns=["low", "high", "seeds"])
    return scores.merge(read(suite, "verdicts"), how="left", on=["problem", "optimizer"])


def with_sizes(suite: str) -> pandas.DataFrame:
    """A ladder's rows from the smallest size, where `at` is the 96 of llama[width=96]."""
    found = with_verdicts(suite)
    return found.assign(at=found.problem.str.extract(r"=(.*)\]")[0].astype(int)).sort_values("at", kind="stable")


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def _signed(*values: float) -> list[str]:
    return [f"{value:+.3f}".replace("-", "−") for value in values]


def _word(row: Any) -> str:
    return row.verdict + "†" * (row.verdict != "inconclusive" and not row.confirmed)


def _verdict(row: Any) -> str:
    if pandas.isna(row.verdict):
        return "–"
    return "{}, {} ({} to {})".format(_word(row), *_signed(row.difference, row.low, row.high))


def _searches(row: Any) -> str:
    return "–" if pandas.isna(row.verdict) else ", ".join(_signed(row.first_search, row.second_search))


def _speedup(row: Any, column: str) -> str:
    if pandas.isna(row.verdict):
        return "–"
    value, low, high = (getattr(row, column + end) for end in ("", "_low", "_high"))
    if pandas.isna([value, low, high]).any():
        raise ValueError(f"the speed-up of {row.optimizer} is past the lengths that ran")
    return f"{value:.2f}× ({low:.2f} to {high:.2f})"


def _standing(row: Any) -> list[str]:
    return [f"`{row.optimizer}`", f"{row.score:.3f}", _verdict(row), _searches(row)]


def _costs(row: Any) -> list[str]:
    return [f"{1000 * row.seconds / row.steps:.0f} ms", size(row.state_bytes)]


def _rivals(suite: str) -> str:
    header = [RIVALS[suite], "Loss", "Against `kron`", "Each search", "By steps", "By seconds", "A step", "State"]
    rows = [
        [*_standing(row), _speedup(row, "speedup"), _speedup(row, "speedup_seconds"), *_costs(row)]
        for row in with_verdicts(suite).itertuples()
    ]
    return _markdown(header, rows)


def _ladder(suite: str) -> str:
    """Without its first size, which is in the table of the rivals."""
    found = with_sizes(suite)
    larger = found[found["at"] > found["at"].min()]
    rows = [[f"{row.at:,}", *_standing(row), *_costs(row)] for row in larger.itertuples()]
    return _markdown([LADDERS[suite], "", "Loss", "Against `kron`", "Each search", "A step", "State"], rows)


def tables() -> Iterator[str]:
    yield from map(_rivals, recorded(RIVALS))
    yield from map(_ladder, recorded(LADDERS))


if __name__ == "__main__":
    print("\n\n".join(tables()))
