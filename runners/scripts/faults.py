"""Why a run of a script can't be trusted, with the line to add."""

from itertools import pairwise

from psgd_bench.results.formatting import listed
from psgd_bench.results.storage.records import ScriptFacts
from psgd_bench.runners.scripts import rates
from psgd_bench.runners.scripts.journal import News
from psgd_bench.runners.scripts.running import Run
from psgd_bench.suites.errors import SuiteError
from psgd_bench.suites.format.script import FOLDER, Script

SEED = (
    "Add `torch.manual_seed(trial.seed(1337))` before it makes its model, and pass every other seed through that call"
)
OWN_FOLDER = f'Keep its checkpoints in `trial.folder("out")`, or put "{FOLDER}" in the argument that names their folder'
_FIRST_LINES = "`from psgd_bench.runners import this_trial` and `trial = this_trial()` at its top"
# The share of a run that may follow its last score, and by which a stretched run may miss its length.
_UNSCORED, _LENGTH_GAP = 0.02, 0.1


class Untrusted(SuiteError):
    def __init__(self, *parts: str) -> None:
        super().__init__(": ".join(parts))


def ranks_fault(script: Script, ranks: int) -> str | None:
    if ranks == (script.ranks or 1):
        return None
    if script.ranks and ranks == 1:
        return "its ranks each train alone. Add `torch.distributed.init_process_group()`, or leave `launcher` out"
    return (
        f"it trains on {ranks} processes, for which no devices are reserved. Give the problem "
        f"`launcher: torchrun --nproc-per-node {ranks}`, and let that start them"
    )


def missing_steps(run: Run) -> str | None:
    """Of a run that has come to its end."""
    if not run.first("asked"):
        return (
            "it never asks for the optimizer, so every contestant would be its own. Add `optimizer = "
            "trial.optimizer(model, optimizer)` after it makes that, or `trial.attach(trainer)` for a Trainer; with "
            + _FIRST_LINES
        )
    if not run.first("began"):
        return (
            "it never steps the optimizer that it gave to `trial.optimizer`. Add `optimizer.step()`, or move that call "
            "to the optimizer that it does step. If it resumes a run that has ended, switch that off"
        )
    return None


def shared_files(read: list[str], unseen: list[str]) -> str | None:
    """Of files outside its own folder that have changed as it ran: those that it has read, and may have."""
    if read:
        cause = f"it reads {listed(read)}, which changed during the run, so one trial may get another's weights"
    elif unseen:
        cause = f"it writes {listed(unseen)}, and if it also loads that, one trial gets another's weights unnoticed"
    return f"{cause}. {OWN_FOLDER}" if read or unseen else None


def report_line(score: str) -> str:
    return f"`trial.report(step, {score}=value)`" if score.isidentifier() else f"a report of {score}"


def late_score(score: str, scored_at: int | None, steps: int) -> str | None:
    line = report_line(score)
    if scored_at is None:
        return f"it never reports {score}. Add {line} after each evaluation, on rank 0 at least"
    if steps - scored_at <= max(1, _UNSCORED * steps):
        return None
    return (
        f"it last reports {score} after step {scored_at:,} of {steps:,}, so that is no final score. Have it evaluate "
        f"at its end too, with {line} after its loop, or a Trainer's `validate()` or `evaluate()`"
    )


def unstretched(script: Script, facts: ScriptFacts, wanted: int, steps: int, history: News) -> str | None:
    """Of a run at another length than the script's own. `history` is that of its rates."""
    names = " and ".join(script.length)
    if abs(steps - wanted) > max(1, _LENGTH_GAP * wanted):
        return f"with {names} set for {wanted:,} steps, it took {steps:,}. `length` must name what sets its length"
    shared = [(own, factor) for (_, own), (_, factor) in zip(facts.factors, history["samples"])]
    has_fallen = any(later < earlier for (earlier, _), (later, _) in pairwise(shared))
    is_off_course = has_fallen if wanted > facts.steps else not history["has_decayed"]
    if facts.decays and is_off_course and all(rates.are_alike(*both) for both in shared):
        return (
            f"its schedule doesn't stretch with {names}, which would flatter the speed-ups. Compute the schedule's "
            "length from that, or give it an argument of its own under `args` and `length`"
        )
    return None
