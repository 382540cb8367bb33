"""Whether a higher or a lower score is better."""

import re
from collections.abc import Iterable

from psgd_bench.results.storage.records import Outcome

_NEVER_NEGATIVE = {
    "accuracy",
    "acc",
    "auc",
    "auroc",
    "auprc",
    "aupr",
    "f",
    "fscore",
    "precision",
    "recall",
    "iou",
    "miou",
}
_NEVER_NEGATIVE |= {
    "dice",
    "jaccard",
    "bleu",
    "rouge",
    "ndcg",
    "mrr",
    "ap",
    "top",
    "match",
    "sensitivity",
    "specificity",
}
_HIGHER = _NEVER_NEGATIVE | {"r", "reward", "psnr", "ssim", "mcc", "kappa", "pearson", "spearman", "correlation"}
_LOWER = {
    "loss",
    "losses",
    "error",
    "err",
    "cost",
    "nll",
    "perplexity",
    "ppl",
    "bpc",
    "mse",
    "rmse",
    "mae",
    "wer",
    "cer",
}
_NEGATING = {"neg", "negative", "negated", "minus", "inv", "inverse", "not"}
# Words that may follow the measure's own.
_QUALIFIERS = {
    "val",
    "valid",
    "validation",
    "eval",
    "test",
    "train",
    "dev",
    "mean",
    "avg",
    "macro",
    "micro",
    "weighted",
}
_QUALIFIERS |= {"score", "at", "k", "l", "pct", "percent", "roc", "pr"}
# These are measures only with a number, as in f1, r2 and top5.
_NUMBERED = {"f": ["1", "2"], "r": ["2"], "top": ["1", "3", "5", "10"]}
# A score that moves the wrong way in more than this share of the trials that learned best is in doubt.
_MOSTLY = 0.75


def _words(name: str) -> list[str]:
    name = name.replace("IoU", "_iou").replace("nDCG", "_ndcg")  # Their capitals start no words.
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", name)]


def _measure(name: str) -> str | None:
    """The word that says what is measured: the last that is no qualifier."""
    words = _words(name)
    for word, following in reversed(list(zip(words, [*words[1:], ""]))):
        if not (word in _QUALIFIERS or word.isdigit()):
            return word if following in _NUMBERED.get(word, [following]) else None
    return None


def by_name(name: str) -> bool | None:
    """True for plain names such as accuracy, val_acc and f1, False for those of losses, and None for any other."""
    words = set(_words(name))
    if words & _NEGATING or re.match(r"1\s*-", name):
        return None
    return False if words & _LOWER else True if _measure(name) in _HIGHER else None


def is_maximised(declared: bool | None, outcomes: Iterable[Outcome]) -> bool:
    """As declared, or else by the metric's name. An accuracy below zero has been negated to be minimised."""
    if declared is not None:
        return bool(declared)
    named = [outcome for outcome in outcomes if outcome.metric]
    if not (named and by_name(name := named[0].metric or "")):
        return False
    is_negative = any((x or 0) < 0 for outcome in named for x in (outcome.score, outcome.initial_score))
    return not (is_negative and _measure(name) in _NEVER_NEGATIVE)


def sign(maximize: bool) -> int:
    """Times this, a lower score is better."""
    return -1 if maximize else 1


def direction_doubt(declared: bool | None, outcomes: list[Outcome]) -> str | None:
    """A warning, if an undeclared score gets worse where the training loss falls most."""
    name = next((outcome.metric for outcome in outcomes if outcome.metric), None)
    if declared is not None or name is None or by_name(name) is False:
        return None
    changes = sorted(
        (o.last_loss - o.first_loss, o.score - o.initial_score)
        for o in outcomes
        if o.last_loss is not None and o.first_loss is not None and o.score is not None and o.initial_score is not None
    )
    learned = [change for loss_change, change in changes if loss_change < 0 and change != 0]
    best, maximize = learned[: max(3, len(learned) // 2)], is_maximised(None, outcomes)
    if sum(sign(maximize) * change > 0 for change in best) <= _MOSTLY * len(best):
        return None
    moves, treated, fix, keep = (
        ("falls", "maximised", "false", "true") if maximize else ("rises", "minimised", "true", "false")
    )
    return (
        f"{name} {moves} as the training loss falls, yet it was {treated}, so the tuning and ranks may be upside down. "
        f"Set `maximize: {fix}` on the problem, or `maximize: {keep}` if this is right"
    )
