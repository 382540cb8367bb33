"""The contestants that a page or a figure shows. Statistics are always those of the whole study."""

from collections.abc import Iterable

from psgd_bench.common.names import chosen_label, family
from psgd_bench.results.analysis.study import ScoredEntry, Study
from psgd_bench.results.storage.errors import StoreError

# Labels, or names of sweeps. None stands for all.
Only = str | Iterable[str] | None


def _named(name: str, labels: list[str]) -> list[str]:
    """A contestant, or all those of a sweep."""
    swept = [label for label in labels if family(label) == name]
    return swept if swept and name not in labels else [chosen_label("contestant", name, labels, StoreError)]


class Selection:
    def __init__(self, study: Study, only: Only = None) -> None:
        names = [only] if isinstance(only, str) else list(only or [])
        chosen = {label for name in names for label in _named(name, study.contestants)}
        self.study = study
        self.labels = [label for label in study.contestants if label in chosen or not names]
        self._shown = set(self.labels)
        self.is_narrowed = len(self.labels) < len(study.contestants)

    def __contains__(self, label: object) -> bool:
        return label in self._shown

    def ranked(self, problem: str) -> list[ScoredEntry]:
        return [entry for entry in self.study.ranked.get(problem, []) if entry.label in self]

    def leagues(self, problem: str) -> list[list[ScoredEntry]]:
        return [shown for league in self.study.leagues(problem) if (shown := [e for e in league if e.label in self])]
