"""The store's tables, and the way from each older format to the present one.

An older store is read as it is, and is migrated only when a run has to add to it.
"""

import re
from collections.abc import Callable
from typing import Any

from psgd_bench.results.storage.records import Manifest, Outcome

VERSION = 2
APPLICATION_ID = int.from_bytes(b"PSGD")

# The script at index n takes a store from format n to n + 1; format 0 is an empty file.
_SCRIPTS = [
    f"""
    CREATE TABLE trials (key TEXT PRIMARY KEY, identity TEXT NOT NULL, trial TEXT NOT NULL, outcome TEXT NOT NULL);
    CREATE INDEX trials_by_identity ON trials (identity);
    CREATE TABLE curves (key TEXT PRIMARY KEY, points TEXT NOT NULL);
    CREATE TABLE manifest (id INTEGER PRIMARY KEY CHECK (id = 1), manifest TEXT NOT NULL);
    CREATE TABLE checks (id INTEGER PRIMARY KEY, record TEXT NOT NULL);
    CREATE TABLE uploads (destination TEXT, run TEXT, PRIMARY KEY (destination, run));
    PRAGMA application_id = {APPLICATION_ID};
    """,
    # Many trials have the same inputs, so those are stored once, under their digest.
    # Memos are what takes seconds to work out: probes, and the proposals of searches.
    """
    CREATE TABLE inputs (digest TEXT PRIMARY KEY, inputs TEXT NOT NULL);
    ALTER TABLE trials ADD COLUMN inputs TEXT;
    CREATE TABLE memos (key TEXT PRIMARY KEY, record TEXT NOT NULL);
    """,
]


def script_from(version: int) -> str:
    """One transaction, so that a kill leaves the store in the old format or the new."""
    return f"BEGIN IMMEDIATE; {''.join(_SCRIPTS[version:])} PRAGMA user_version = {VERSION}; COMMIT;"


def _entry_from_format_1(old: dict[str, Any]) -> dict[str, Any]:
    renamed = {"optimizer": "label", "tune": "tune_ids", "final": "final_ids"}
    entry = {renamed.get(name, name): value for name, value in old.items()}
    # Format 1 knew the criterion only by an option that one of the two has.
    for option, criterion in (("whiten_grad", "whitening"), ("exact_hessian_vector_product", "newton")):
        if option in [*old["params"], *old["tuned"]]:
            entry["criterion"] = criterion
    return entry


def current_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields of a manifest of any format, as the present one has them."""
    if "pairings" in fields:
        return fields | {"entries": [_entry_from_format_1(old) for old in fields["pairings"]]}
    return fields


# Format 2 left a direction open, and went by these words whenever the store was read.
_NEVER_NEGATIVE = (
    "accuracy|acc|auc|auroc|auprc|aupr|f [12]|fscore|precision|recall|iou|miou|dice|jaccard|bleu|rouge|ndcg|mrr|ap"
    "|top (1|3|5|10)|match|sensitivity|specificity"
)
_SIGNED = "r 2|reward|psnr|ssim|mcc|kappa|pearson|spearman|correlation"
_QUALIFIERS = "val|valid|validation|eval|test|train|dev|mean|avg|macro|micro|weighted|score|at|k|l|pct|percent|roc|pr"
_LOWER = (
    "loss|losses|error|err|cost|nll|perplexity|ppl|bpc|mse|rmse|mae|wer|cer|neg|negative|negated|minus|inv|inverse|not"
)


def _was_maximised(name: str, outcomes: list[Outcome]) -> bool:
    parts = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", name.replace("IoU", "_iou").replace("nDCG", "_ndcg"))
    words, is_negative = (
        " ".join(parts).lower(),
        any((x or 0) < 0 for o in outcomes for x in (o.score, o.initial_score)),
    )
    if re.search(rf"\b({_LOWER})\b", words) or re.match(r"1\s*-", name):
        return False
    measures = _SIGNED if is_negative else f"{_SIGNED}|{_NEVER_NEGATIVE}"
    return bool(re.search(rf"\b({measures})( ({_QUALIFIERS}|[0-9]+))*$", words))


def add_directions(manifest: Manifest, outcomes: dict[str, list[Outcome]], plain: Callable[[str], bool | None]) -> None:
    """Give each problem the direction that an earlier release showed it in. `plain` is what a name surely means."""
    for problem in (problem for problem in outcomes if manifest.maximize.get(problem) is None):
        name = next((outcome.metric for outcome in outcomes[problem] if outcome.metric), "loss")
        maximize, warning = _was_maximised(name, outcomes[problem]), None
        if maximize and problem not in manifest.maximize:  # Format 1 minimised every score.
            warning = f"an earlier release tuned for the lowest {name}, where higher is better; run it again"
        elif not maximize and plain(name) is None:
            warning = (
                f"an earlier release took a lower {name} for better; if not, set `maximize: true` and run it again"
            )
        manifest.maximize[problem] = maximize
        manifest.warnings.setdefault(problem, []).extend(filter(None, [warning]))
