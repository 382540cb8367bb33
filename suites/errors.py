"""Errors in what the user wrote, and finding the name that was meant."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass


class SuiteError(ValueError):
    """Bad input. Nothing has run."""


@dataclass(frozen=True)
class Place:
    file: str
    line: int
    key: str = ""

    def error(self, cause: str) -> SuiteError:
        return SuiteError(f"{self.file}:{self.line}: {self.key + ': ' if self.key else ''}{cause}")


def _folded(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).lower()


def match(name: str, valid: Iterable[str]) -> str | None:
    """The valid name that differs at most in case and separators."""
    valid = list(valid)
    return name if name in valid else next((other for other in valid if _folded(other) == _folded(name)), None)


def unknown(kind: str, name: str, valid: Iterable[str]) -> str:
    by_fold = {_folded(other): other for other in valid}
    nearest = difflib.get_close_matches(_folded(name)[:100], by_fold, n=1, cutoff=0.55)
    hint = f" Did you mean {by_fold[nearest[0]]!r}?" if nearest else ""
    return f"unknown {kind} {name[:100]!r}.{hint} Valid: {', '.join(list(by_fold.values())[:40]) or 'none'}"


def needs_extra(feature: str, extra: str) -> str:
    return f'{feature} needs an extra: pip install "psgd-bench[{extra}]"'
