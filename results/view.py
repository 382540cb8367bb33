"""A folder of results, for notebooks."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.store import Store

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Results:
    """The suite as last run in `folder`. Each method reads the store afresh."""

    folder: Path

    def _frame(self, table: str) -> "pandas.DataFrame":
        import pandas

        from psgd_bench.results.analysis.tables import COLUMNS, ROWS

        columns = COLUMNS[table]
        with Store(self.folder) as store:
            return pandas.DataFrame([[row[c] for c in columns] for row in ROWS[table](Study(store))], columns=columns)

    def trials(self) -> "pandas.DataFrame":
        return self._frame("trials")

    def curves(self) -> "pandas.DataFrame":
        return self._frame("curves")

    def summary(self) -> "pandas.DataFrame":
        return self._frame("summary")

    def compare(self, a: str, b: str) -> "pandas.DataFrame":
        """The verdict on contestant `a` against `b`, for each problem."""
        import pandas

        from psgd_bench.results.text.compare import compare

        with Store(self.folder) as store:
            return pandas.DataFrame(compare(Study(store), a, b))

    def report(self, only: str | Iterable[str] | None = None) -> Path:
        """Write report.html and the figures, and return its path. `only` names the contestants to show."""
        from psgd_bench.results.report.page import write_report

        with Store(self.folder) as store:
            return write_report(Study(store), only)

    def plot(
        self,
        kind: str,
        *,
        problem: str | None = None,
        only: str | Iterable[str] | None = None,
        metric: str | None = None,
        x: str | None = None,
        size: tuple[float, float] | None = None,
        scale: str | None = None,
        seeds: bool = False,
    ) -> "Figure":
        """The figure that `psgd-bench plot` writes, with its size in inches. Raises StoreError if there is none."""
        from psgd_bench.results.report.plot import plot

        with Store(self.folder) as store:
            return plot(Study(store), kind, problem, only, metric, x, size, scale, seeds)


def load_results(folder: str | os.PathLike[str]) -> Results:
    """Raises StoreError if the folder holds no store that this release can read."""
    with Store(Path(folder)):
        return Results(Path(folder))
