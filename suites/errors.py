"""Errors in what the user wrote."""

import importlib.metadata
import shlex
import sys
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
    """The project is on no index, so the command names the extra's own packages."""
    lines = importlib.metadata.requires("psgd-bench") or []
    packages = [line.partition(";")[0].strip() for line in lines if line.endswith(f'extra == "{extra}"')]
    return f"{feature} needs the {extra} extra: {shlex.join([sys.executable, '-m', 'pip', 'install', *packages])}"
