"""Names that all parts know, and finding the name that was meant."""

import difflib
import re
from collections.abc import Iterable

# The name of every problem that is a script, and of the contestant that is a script's own optimizer.
SCRIPT, OWN = "script", "own"
# Limits on how much of the input a message repeats.
_MAX_LENGTH = 100
_MAX_LISTED = 40
# difflib's ratio. Its default of 0.6 is a little too strict for a slip in a short name.
_MIN_LIKENESS = 0.55


def family(label: str) -> str:
    """What the labels of a sweep have in common."""
    return label.partition("[")[0]


def _folded(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def match(name: str, valid: Iterable[str]) -> str | None:
    """The valid name that differs at most in case and separators."""
    valid = list(valid)
    return name if name in valid else next((other for other in valid if _folded(other) == _folded(name)), None)


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    """A message for a name that isn't valid, with the nearest that is."""
    valid = list(dict.fromkeys(valid))
    by_fold = {_folded(other): other for other in valid}
    nearest = difflib.get_close_matches(_folded(name)[:_MAX_LENGTH], by_fold, n=1, cutoff=_MIN_LIKENESS)
    hint = f" Did you mean {by_fold[nearest[0]]!r}?" if nearest else ""
    return f"unknown {kind} {name[:_MAX_LENGTH]!r}.{hint} Valid: {', '.join(valid[:_MAX_LISTED]) or 'none'}"


def chosen_label(kind: str, label: str, valid: Iterable[str], error: type[Exception]) -> str:
    """The label itself, or the only one that differs from it just in case."""
    valid = list(valid)
    alike = [other for other in valid if other.lower() == label.lower()]
    if label in valid or len(alike) == 1:
        return label if label in valid else alike[0]
    raise error(unknown(kind, label, valid))
