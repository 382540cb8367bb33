"""What a training script calls. Outside a suite it changes nothing, and imports nothing heavy."""

import os
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

# Names the folder with a run's orders and journal.
VARIABLE = "PSGD_BENCH_TRIAL"
Optimizer = TypeVar("Optimizer")
Folder = TypeVar("Folder", str, Path)


class ScriptTrial:
    """A script's link to the suite that runs it. Each method says what it does there; alone, it does nothing."""

    def seed(self, own: int = 0) -> int:
        """The seed to use in place of the script's own. Different ones stay different, as for `1337 + rank`.

        Seed 0 of a suite gives the script's own back, so `own` on that seed is the script as it runs alone.
        """
        return own

    def optimizer(self, model: Any, optimizer: Optimizer) -> Optimizer:
        """The same optimizer, whose steps are from now on the contestant's.

        Its `param_groups` keep the script's rates. What is written there acts as a factor on the contestant's. If
        the script's rate peaks over three times above or below the one that the optimizer was made with, that one
        counts as a placeholder, and the contestant peaks at its own `lr`. Nothing else carries over: not the weight
        decay, the momentum, a schedule of either, or the ratios between the groups' rates.
        """
        return optimizer

    def report(self, step: float, **metrics: Any) -> None:
        """Record numbers, such as `val_loss=loss`, right after they are measured. The score's last value ranks.

        The suite may leave out `score` if just one name starts with neither `train` nor `test`. Curves count the
        optimizer's steps, whatever `step` is, and `train_loss` is averaged between reports of the score.

        The time from the previous step to a report of the score counts as evaluation, unless the score is `train_loss`.
        So a score of every step must be reported after `optimizer.step()`, or the seconds leave out the model's passes.

        With `select: best`, the test metrics are those of the best score's step, so report them with every score.
        """

    def folder(self, own: Folder) -> Folder:
        """A folder for this trial alone, to use in place of the script's own.

        It starts empty, as `trials/ID/files/NAME` in the results, where NAME is the last part of `own`. The script
        writes to any other place in every trial, so point it away from checkpoints that you want to keep.
        """
        return own

    def attach(self, trainer: Any) -> None:
        """Call `optimizer` and `report` for a Trainer of Lightning or of Hugging Face, before it trains.

        The metrics of each validation and test keep their names. Hugging Face's `output_dir` and `seed` become the
        trial's. Lightning's Trainer needs `default_root_dir=trial.folder(".")`.
        """


@cache
def this_trial() -> ScriptTrial:
    """The script's link to the suite that runs it. `help(this_trial())` explains its calls.

    A stored trial is reused while the script's code, packages, variables and files are unchanged, and its first three
    steps repeat. Libraries such as safetensors read files unseen, so a path also counts if it is named in `args`, in
    the code's strings, or in a text file that the script reads. If it finds data in another way, put that in `args`.

    The script keeps its own settings for TF32 and for deterministic kernels, so its trials on a GPU need not repeat.
    """
    if VARIABLE not in os.environ:
        return ScriptTrial()
    from psgd_bench.runners.scripts.inside import SuiteTrial

    return SuiteTrial()
