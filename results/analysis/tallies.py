"""Verdicts counted across problems, for the whole study and within each sweep.

They are corrected within each problem, and not across problems.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from psgd_bench.common.names import family
from psgd_bench.results.analysis.comparison import Labels, contenders, is_crowded, known_verdicts
from psgd_bench.results.analysis.study import Study

_SWEPT_OPTION = re.compile(r"(?:\[|, )([\w@.]+)=")


@dataclass
class Record:
    """One contestant's verdicts, counted by their word."""

    label: str
    verdicts: Counter[str] = field(default_factory=Counter)
    problems: int = 0
    # The problems on which it is better than every rival.
    outright: int = 0

    @property
    def balance(self) -> float:
        """Wins less losses, as a share, since a contestant that is skipped somewhere has fewer comparisons."""
        return (self.verdicts["better"] - self.verdicts["worse"]) / self.verdicts.total()


def counts_every_pair(study: Study) -> bool:
    return not any(is_crowded(study, problem) for problem in study.ranked)


def records(study: Study) -> list[Record]:
    """From the best balance. In a crowded study, only verdicts with the reference, or else with the leader, count."""
    found, every_pair = {label: Record(label) for label in study.contestants}, counts_every_pair(study)
    for problem in study.ranked:
        verdicts, reference = known_verdicts(study, problem), study.design(problem).reference
        for labels in ([entry.label for entry in league] for league in contenders(study, problem)):
            standard = reference if reference in labels else labels[0]
            for label in labels:
                words = {b: verdicts[label, b].verdict for b in labels if (label, b) in verdicts}
                counted = [word for b, word in words.items() if every_pair or standard in (label, b)]
                found[label].verdicts.update(counted)
                found[label].problems += bool(counted)
                found[label].outright += 0 < list(words.values()).count("better") == len(labels) - 1
    return sorted((record for record in found.values() if record.problems), key=lambda record: -record.balance)


@dataclass
class Sweep:
    """The contestants of one sweep, against each other."""

    name: str
    members: list[str]
    # The problems on which some pair differs, on which every pair is equivalent, and the rest.
    differing: list[str] = field(default_factory=list)
    equivalent: list[str] = field(default_factory=list)
    unsettled: list[str] = field(default_factory=list)
    # By label, wins less losses.
    net_wins: Counter[str] = field(default_factory=Counter)
    # By problem, each winner and loser.
    wins: dict[str, list[Labels]] = field(default_factory=dict)

    def at(self, end: Callable[[Iterable[int]], int]) -> list[str]:
        """The members with the `max` or `min` of net wins."""
        nets = [self.net_wins[label] for label in self.members]
        return [label for label, net in zip(self.members, nets) if net == end(nets)]

    @property
    def reversals(self) -> list[str]:
        """The problems on which a member that is ahead overall loses, or one that is behind wins."""
        ahead, behind = self.at(max), self.at(min)
        return [problem for problem, pairs in self.wins.items() if any(b in ahead or a in behind for a, b in pairs)]


def _members(study: Study) -> dict[str, list[str]]:
    """By a name such as kron[dQ=…]. An ablation's label looks the same, but is no member."""
    ablations = {label for design in study.manifest.designs.values() for label in design.ablations}
    found: dict[str, list[str]] = {}
    for label in study.contestants:
        if label not in ablations and (options := _SWEPT_OPTION.findall(label, len(family(label)))):
            found.setdefault(f"{family(label)}[{', '.join(f'{name}=…' for name in options)}]", []).append(label)
    return found


def sweeps(study: Study) -> Iterator[Sweep]:
    """Those with two members that have met."""
    for sweep in itertools.starmap(Sweep, _members(study).items()):
        for problem, entries in study.ranked.items():
            verdicts, present = known_verdicts(study, problem), [e.label for e in entries if e.label in sweep.members]
            pairs = [(a, b) for a in present for b in present if a != b]
            words = {pair: verdicts[pair].verdict for pair in pairs if pair in verdicts}
            if wins := [pair for pair, word in words.items() if word == "better"]:
                sweep.differing.append(problem)
                sweep.wins[problem] = wins
                sweep.net_wins.update(winner for winner, _ in wins)
                sweep.net_wins.subtract(loser for _, loser in wins)
            elif words:
                is_settled = list(words.values()).count("equivalent") == len(pairs)
                (sweep.equivalent if is_settled else sweep.unsettled).append(problem)
        if sweep.differing or sweep.equivalent or sweep.unsettled:
            yield sweep
