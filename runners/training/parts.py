"""From the names in a trial to the classes that they stand for, and to the parts that provenance watches."""

import json
from typing import Any

from psgd_bench.results.storage.records import Trial
from psgd_bench.runners.optimizers.registry import OPTIMIZERS, record_of
from psgd_bench.runners.provenance.watch import Part
from psgd_bench.suites.registry import PROBLEMS


def problem_reference(name: str) -> str:
    return PROBLEMS.get(name, name)


def _part(cause: str, reference: str, options: dict[str, Any], built_in: bool) -> Part:
    source, _, member = reference.rpartition(":")
    return Part(cause, source, member, options, built_in)


def problem_part(name: str, options: dict[str, Any]) -> Part:
    return _part("problem source", problem_reference(name), options, name in PROBLEMS)


def optimizer_part(name: str, options: dict[str, Any]) -> Part:
    return _part("optimizer source", record_of(name).reference, options, name in OPTIMIZERS)


def import_parts(imports: list[str]) -> list[Part]:
    return [Part("imported source", source) for source in imports]


def parts_of(trial: Trial, stacked: bool) -> list[Part]:
    parts = [problem_part(trial.problem, trial.problem_options), optimizer_part(trial.optimizer, trial.options)]
    if stacked and (reference := record_of(trial.optimizer).stacked):
        parts.append(_part("optimizer source", reference, {}, built_in=True))
    return parts + import_parts(json.loads(trial.context.get("imports", "[]")))
