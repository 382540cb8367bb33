"""Which evaluation gives a trial's score, where the best one is selected.

The trial still runs to its end, and costs the whole run. Its other metrics, the test's too, are from that evaluation.
More evaluations give a better best, so runs compare only at the same `eval_every`.
"""

import math

from psgd_bench.results.storage.records import Outcome, Trial, blew_up


def is_better(select: str, step: int, score: float | None, best: float | None) -> bool:
    """Step 0 is no optimizer's work, and would tie all settings that fail to learn. Of equals, the first wins."""
    if not step or score is None or not math.isfinite(score):
        return False
    return best is None or (score > best if select == "highest" else score < best)


def conclude(trial: Trial, outcome: Outcome, chosen: float, last: float) -> None:
    """For a trial that has come to its end. Later, only the chosen score is known, which would hide a blow-up."""
    if trial.select == "lowest" and blew_up("ok", last, outcome.initial_score, maximize=False):
        outcome.diverge("blew_up")
    else:
        outcome.status, outcome.score = "ok", chosen
