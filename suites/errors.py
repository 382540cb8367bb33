"""Errors in what the user wrote."""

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


def needs_extra(feature: str, extra: str) -> str:
    return f'{feature} needs an extra: pip install "psgd-bench[{extra}]"'
