"""Why a trial didn't end well, in words."""

from psgd_bench.results.formatting import number
from psgd_bench.results.storage.records import BLOW_UP, Divergence, Outcome, Point
from psgd_bench.results.storage.store import StoredTrial

_LONGEST_ERROR = 300


def _evident_cause(outcome: Outcome, curve: list[Point]) -> Divergence | None:
    """For a trial of an earlier release, which recorded no cause."""
    has_no_score = curve[-1]["step"] == outcome.steps and curve[-1].get(outcome.metric or "", 0) is None
    return "score_not_finite" if has_no_score else None


def cause_text(cause: Divergence | None, outcome: Outcome, metric: str) -> str:
    return {
        "loss_not_finite": "the training loss was not finite",
        "parameters_not_finite": "the parameters were no longer finite",
        "score_not_finite": f"the {metric} was not finite",
        "ran_away": "the training loss was far over its start and still rising, so this tuning trial was stopped",
        "blew_up": f"the {metric} ended over {BLOW_UP} times its first value, {number(outcome.initial_score, 3)}",
        None: "the release that ran it did not record why",
    }[cause]


def _divergence(run: StoredTrial, step: str) -> list[str]:
    outcome, curve, metric = run.outcome, run.curve(), run.outcome.metric or "score"
    cause = outcome.divergence or _evident_cause(outcome, curve)
    # Parameters and scores are looked at only now and then.
    when = "at" if cause in ("loss_not_finite", "ran_away") else "by"
    sentences = [f"Diverged {when} {step}: {cause_text(cause, outcome, metric)}."]
    if last := next((point for point in reversed(curve) if point.get(metric) is not None), None):
        sentences.append(f"Its last finite {metric} was {number(last[metric], 3)}, at step {last['step']:,}.")
    return sentences


def _failure(outcome: Outcome, step: str) -> str:
    """The outcome has the last step that was heard of, and the trial may have gone further."""
    verb = "Timed out" if outcome.status == "timeout" else "Failed"
    when = f"after {step}" if outcome.steps else "before any step was recorded"
    line = (outcome.error or "").strip().rpartition("\n")[2].strip() or "no error was recorded"
    if len(line) > _LONGEST_ERROR:
        line = line[: _LONGEST_ERROR - 1] + "…"
    return f"{verb} {when}: {line}{'' if line.endswith(tuple('.!?…')) else '.'}"


def ending(run: StoredTrial) -> list[str]:
    """Sentences, or none for a trial that ended well. A blow-up shows only in a judged trial, as a Study's are."""
    if run.outcome.status == "ok":
        return []
    step = f"step {run.outcome.steps:,} of {run.trial.steps:,}"
    return _divergence(run, step) if run.outcome.status == "diverged" else [_failure(run.outcome, step)]
