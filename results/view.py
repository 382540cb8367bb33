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
    """The suite as last run in `folder`. Each method reads the store afresh.

    The tables are those of `psgd-bench export`. A number that isn't finite or wasn't measured is missing.
    """

    folder: Path

    def _frame(self, table: str) -> "pandas.DataFrame":
        import pandas

        from psgd_bench.results.analysis.tables import COLUMNS, ROWS

        columns = COLUMNS[table]
        with Store(self.folder) as store:
            return pandas.DataFrame([[row[c] for c in columns] for row in ROWS[table](Study(store))], columns=columns)

    def trials(self) -> "pandas.DataFrame":
        """A row for each trial of each contestant. Contestants that share a trial each have a row for it.

        trial: Its id, for `curves` and for `psgd-bench trial --id`.
        phase: "tune", "final", or "speedup" for the reference's other lengths.
        seed: Those from 10,000 up are for tuning, also in the phase "speedup".
        params: The optimizer's options, with those of its constructor's defaults that are plain values.
        problem_params: The problem's options, with the steps, the schedule and the recipe. That holds the tuned
            factors on the rates of the embedding and the head, as `lr_scales`.
        status: "ok", "diverged", "failed" or "timeout". Only a trial that is "ok" has a `score`.
        gradients, hvps: The gradients and Hessian-vector products that it took. Their sum is its evaluations.
        seconds: The time of training, without warming up and evaluating. It counts the loading of data only in a
            script. A stacked trial has none.
        state_bytes: The size of the optimizer's own state at the end.
        skipped_steps: The steps that the optimizer skipped, as their gradients weren't finite.
        machine: The processor or GPU that ran it, and its threads.
        divergence: "loss_not_finite", "parameters_not_finite" or "score_not_finite"; "blew_up" for a minimised,
            positive score that ended over ten times its first value; or "ran_away" for a tuning trial that was
            stopped as its loss kept rising. A trial of an earlier release may lack it.
        """
        return self._frame("trials")

    def curves(self) -> "pandas.DataFrame":
        """A row for each metric at each evaluation of each trial, with the costs up to there.

        `train_loss` is the mean since the evaluation before. Test metrics stand at the evaluation that gave the score.
        Tuning trials are evaluated only at their start and end, unless the suite has `eval_every` or `select: best`.
        """
        return self._frame("curves")

    def summary(self) -> "pandas.DataFrame":
        """A row for each contestant on each problem.

        score, low, high: The median over the final seeds, and its 95% interval. A seed without a score counts as the
            worst. Up to 8 seeds the interval is their range, and under 6 its confidence is less than 95%.
        seeds, diverged, failed: Counts of final seeds, where a timeout has failed. If the search gave no setting,
            `failed` counts its tuning trials.
        params, tuned, setting: The optimizer's options, the names that were tuned, and their values. With `repeats`,
            these are of the first search's winner.
        evaluations, seconds, state_bytes: Medians over the final seeds that ended with a score.
        target, reached: The score that is raced to, and how many seeds reached it. A seed that diverged never has.
        steps_to_target, evaluations_to_target, seconds_to_target: Median costs, with a miss as never. So they are
            missing unless most seeds arrive.
        metrics: The median of each metric at the evaluation that gave the score. It is empty if a seed has no score.
        verdict, against: The verdict against the reference, or for an ablation against its full optimizer. Without a
            reference only ablations have one, and `compare` gives the others.
        difference, difference_low, difference_high, scale: The mean over seeds of its score minus that of `against`,
            with the verdict's interval. If `scale` is "log10 ratio", it is of log10(its score / the other's).
        speedup, speedup_low, speedup_high: The speed-up by steps, with its 95% interval, whose open end is missing.
            The columns `speedup_seconds` and its ends are the same by seconds.
        speedup_over, speedup_under: Past the lengths that ran, `speedup` is missing and one of these has the bound.
            "Over 4×" is a `speedup_over` of 4.
        """
        return self._frame("summary")

    def compare(self, a: str, b: str) -> "pandas.DataFrame":
        """The verdict on contestant `a` against `b`, for each problem.

        `difference`, `low`, `high` and `scale` are as the difference in `summary`, and each ratio is a's over b's.
        A pair that the suite didn't plan to compare is corrected as if all pairs had been planned.
        """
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
        """The figure that `psgd-bench plot` writes, with its size in inches. Raises StoreError if there is none.

        Its footnote, which explains the marks, is `figure.texts[0]`. Your matplotlibrc doesn't affect it.
        """
        from psgd_bench.results.report.plot import plot

        with Store(self.folder) as store:
            return plot(Study(store), kind, problem, only, metric, x, size, scale, seeds)


def load_results(folder: str | os.PathLike[str]) -> Results:
    """Raises StoreError if the folder holds no store that this release can read."""
    with Store(Path(folder)):
        return Results(Path(folder))
