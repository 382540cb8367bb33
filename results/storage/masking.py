"""An earlier release stored secrets plainly. They are masked as they are read, and the files stay as they are.

So a secret that was shared in a store or a baseline of release 0.1.0 has to be replaced.
"""

from typing import Any

from ruamel.yaml import YAMLError

from psgd_bench.common.references import mapped, with_references
from psgd_bench.common.secrets import Secrets, concealed
from psgd_bench.common.suite_text import shareable

# The fields of stored records that hold options.
_OPTIONS = ("problem_options", "options", "recipe", "params", "suite")


class Masker:
    """For the records of one file. It remembers their secrets, to find those in later labels and messages too."""

    def __init__(self) -> None:
        self._secrets: Secrets = {}

    def _in_options(self, record: dict[str, Any]) -> dict[str, Any]:
        record = record | {name: concealed(record[name], self._secrets) for name in _OPTIONS if name in record}
        lists = [name for name in ("entries", "pairings") if name in record]
        return record | {name: list(map(self._in_options, record[name])) for name in lists}

    def _in_text(self, text: str) -> str:
        """A single word is a field's name or the like, even if a password happens to be that word."""
        return text if text.isidentifier() else with_references(text, self._secrets)

    def masked(self, record: Any) -> Any:
        if not isinstance(record, dict):
            return record
        record, suite = self._in_options(record), {}
        if "text" in record:
            try:
                shared = shareable(record["text"])
            except YAMLError as error:
                raise ValueError(error) from None
            self._secrets |= shared.secrets
            suite = {"text": shared.text}
        return (mapped(record, self._in_text, keys=True) if self._secrets else record) | suite
