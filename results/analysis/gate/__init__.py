"""Deciding whether fresh results are worse than their baseline, and which need a second look first."""

from collections.abc import Mapping
from dataclasses import dataclass

from psgd_bench.results.analysis.gate import costs, scores, seeds
from psgd_bench.results.analysis.gate.finding import Finding

# Twins are run for this many of a result's suspect seeds.
_SUSPECTS = 3


@dataclass
class SecondLook:
    reserve: bool = False
    twins: tuple[int, ...] = ()
    timing: bool = False


def _judge_quality(findings: list[Finding], tolerance: float, share: float = 1.0) -> None:
    for finding in findings:
        seeds.judge_errors(finding)
    seeds.judge_divergences(findings, share)
    scores.judge_means([finding for finding in findings if finding.now], tolerance, share)
    for finding in findings:
        if not finding.regressions:
            seeds.judge_single_seeds(finding, tolerance)


def second_looks(findings: list[Finding], tolerances: Mapping[str, float]) -> list[SecondLook]:
    """For each finding, what else to run: nothing where the suite's seeds leave no doubt, either way."""
    tolerance, looks = tolerances["score"], []
    tried = [Finding(f.before, f.now, f.error, f.maximize) for f in findings]
    _judge_quality(tried, tolerance, scores.EARLY_SHARE)
    for finding in tried:
        look = SecondLook(timing=costs.needs_retiming(finding, tolerances["speed"]))
        if not finding.regressions:
            look.twins = tuple(seeds.suspects(finding, tolerance)[:_SUSPECTS])
            is_suspect = look.twins or seeds.newly_lost(finding) or seeds.has_changed(finding, tolerance)
            look.reserve = bool(is_suspect) or scores.leans_worse(finding, tolerance)
        looks.append(look)
    return looks


def judge(findings: list[Finding], tolerances: Mapping[str, float], threads: int = 1) -> None:
    """Fill in the findings' regressions, improvements and notes. `threads` are those of the timed trials."""
    _judge_quality(findings, tolerances["score"])
    for finding in findings:
        costs.judge_counts(finding, tolerances)
        costs.judge_speed(finding, tolerances["speed"], threads)
        finding.culprits = list(dict.fromkeys(finding.culprits))
