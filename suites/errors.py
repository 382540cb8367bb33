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
        where = f"{self.file}:{self.line}" if self.line else self.file  # The command line has no lines.
        return SuiteError(f"{where}: {self.key + ': ' if self.key else ''}{cause}")


def needs_extra(feature: str, extra: str) -> str:
    return f'{feature} needs an extra: pip install "psgd-bench[{extra}]"'
