"""Prints the tables of README.md from results/. It trains nothing."""

import math
from collections.abc import Iterable
from typing import Any

import pandas

from psgd_bench.results.formatting import size
from study.record import RESULTS

RIVALS = {"rivals_llama": "Llama", "rivals_resnet": "ResNet"}
LADDERS = {"ladder": "Width", "length": "Steps"}
ABLATIONS = {"ablation_llama": "Llama", "ablation_resnet": "ResNet"}


def read(suite: str, table: str) -> pandas.DataFrame:
    return pandas.read_csv(RESULTS / suite / f"{table}.csv")


def with_verdicts(suite: str) -> pandas.DataFrame:
    """A row for each contestant on each problem, best first, with its verdict against the suite's plain Kron."""
    scores = read(suite, "contestants").drop(columns=["low", "high", "seeds"])
    verdicts = read(suite, "verdicts")
    against_kron = verdicts[verdicts.against.str.partition("[")[0] == "kron"]
    return scores.merge(against_kron, how="left", on=["problem", "optimizer"], validate="one_to_one")


def diagnostics(suite: str, metric: str) -> pandas.DataFrame:
    """Its values by step, with a column for each contestant."""
    found = read(suite, "diagnostics")
    return found[found.metric == metric].pivot(index="step", columns="optimizer", values="value")


def change(label: str) -> str:
    """The dQ=QEQ of kron[dQ=QEQ]."""
    return label.partition("[")[2].removesuffix("]")


def geometry(label: str) -> str:
    return change(label).removeprefix("dQ=")


def with_sizes(suite: str) -> pandas.DataFrame:
    """A ladder's rows from the smallest size, where `at` is the 96 of llama[width=96]."""
    found = with_verdicts(suite)
    return found.assign(at=found.problem.str.extract(r"=(.*)\]")[0].astype(int)).sort_values("at", kind="stable")


def _markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def _gap(value: float, scale: str) -> str:
    if scale == "difference":
        return f"{value:+z.3f}".replace("-", "−")
    return f"{float(f'{10**value:.2g}'):g}×" if math.isfinite(value) else "diverged"


def _verdict(row: Any) -> str:
    if pandas.isna(row.verdict):
        return "–"
    word = row.verdict + "†" * (row.verdict != "inconclusive" and not row.confirmed)
    return "{}, {} ({} to {})".format(word, *(_gap(value, row.scale) for value in (row.difference, row.low, row.high)))


def _searches(row: Any) -> str:
    if pandas.isna(row.verdict):
        return "–"
    return ", ".join(_gap(value, row.scale) for value in (row.first_search, row.second_search))


def _speedup(row: Any, column: str) -> str:
    if pandas.isna(row.verdict):
        return "–"
    value, low, high = (getattr(row, column + end) for end in ("", "_low", "_high"))
    if pandas.isna([value, low, high]).any():
        raise ValueError(f"the speed-up of {row.optimizer} is past the lengths that ran")
    return f"{value:.2f}× ({low:.2f} to {high:.2f})"


def _standing(row: Any, name: str = "") -> list[str]:
    return [name or f"`{row.optimizer}`", f"{row.score:#.4g}", _verdict(row), _searches(row)]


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


def _geometries() -> str:
    whiteness = diagnostics("geometries", "whiteness/hidden").mean()
    rows = [
        [*_standing(row, geometry(row.optimizer)), f"{whiteness[row.optimizer]:.2f}", *_costs(row)]
        for row in with_verdicts("geometries").itertuples()
    ]
    return _markdown(["`dQ`", "Loss", "Against QUAD", "Each search", "Whiteness", "A step", "State"], rows)


def _pinn() -> str:
    rows = [[row.problem, *_standing(row), f"{row.steps:,}"] for row in with_verdicts("pinn").itertuples()]
    return _markdown(["Equation", "", "Error", "Against `kron`", "Each search", "Steps"], rows)


def _ablations() -> str:
    """Without `kron` itself, as the changes are judged against its copy that was tuned again."""
    rows = [
        [model, *_standing(row, change(row.optimizer).replace("retuned", "none")), *_costs(row)]
        for suite, model in ABLATIONS.items()
        for row in with_verdicts(suite).query("optimizer != 'kron'").itertuples()
    ]
    return _markdown(["Model", "Change", "Loss", "Against the defaults", "Each search", "A step", "State"], rows)


def tables() -> list[str]:
    return [*map(_rivals, RIVALS), *map(_ladder, LADDERS), _geometries(), _pinn(), _ablations()]


if __name__ == "__main__":
    print("\n\n".join(tables()))
