"""Keeping what is slow to work out, for as long as its study lives."""

from collections.abc import Callable
from functools import wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

from psgd_bench.results.analysis.study import Study

Found = TypeVar("Found")


def once_per_problem(function: Callable[[Study, str], Found]) -> Callable[[Study, str], Found]:
    """Callers share the result, so none may change it."""
    known: WeakKeyDictionary[Study, dict[str, Found]] = WeakKeyDictionary()

    @wraps(function)
    def remembering(study: Study, problem: str) -> Found:
        found = known.setdefault(study, {})
        if problem not in found:
            found[problem] = function(study, problem)
        return found[problem]

    return remembering
