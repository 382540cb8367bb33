"""Which trials can be taken from a store, and why each of the others has to run.

A trial is taken if its key matches and its inputs are unchanged. Labels, order, `target` and `timeout` are in neither.
Nor are the machine and the number of threads, which change a score only by rounding.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from psgd_bench.results.formatting import listed
from psgd_bench.results.storage.errors import DamagedStore
from psgd_bench.results.storage.records import Inputs, Outcome, Result, Trial, key_of, trial_id
from psgd_bench.results.storage.store import Store, StoredTrial
from psgd_bench.runners.progress import say
from psgd_bench.runners.provenance import names
from psgd_bench.runners.provenance.names import BEHAVIOUR

# By cause, the names of the inputs that have changed.
Changes = dict[str, list[str]]
NEW = "new"
# This bounds the curves that are in memory.
_COPIED_AT_ONCE = 200
UNPROVABLE = "stored by an earlier release, which didn't record what they used"
UNCHECKED = "behaviour couldn't be checked, or doesn't repeat"


@dataclass
class Decision:
    """`outcome` is the stored one if that can be reused. If not, the trial runs, and is stored under `id`."""

    id: str
    outcome: Outcome | None = None
    reason: str = NEW
    changed: list[str] = field(default_factory=list)
    # Whether the outcome is from another folder.
    is_borrowed: bool = False


def describe(title: str, decisions: Iterable[Decision]) -> str:
    decisions = list(decisions)
    reasons = Counter(decision.reason for decision in decisions if decision.outcome is None)
    causes = ", ".join(f"{count:,}{'' if why == NEW else ':'} {why}" for why, count in reasons.most_common())
    to_run = reasons.total()
    borrowed = sum(decision.is_borrowed for decision in decisions)
    line = f"{title}: {to_run:,} to run{f' ({causes})' if causes else ''}, {len(decisions) - to_run:,} stored"
    return line + f" ({borrowed:,} from --reuse)" * bool(borrowed)


def reasons_to_repeat(decisions: Iterable[Decision]) -> list[str]:
    reasons = dict.fromkeys(decision.reason for decision in decisions if decision.outcome is None)
    return [f"stored trials run again: {reason}" for reason in reasons if reason != NEW]


def changed_inputs(decisions: Iterable[Decision], in_full: bool = False) -> list[str]:
    """A line that names what changed, if anything did."""
    changed = list(dict.fromkeys(names.in_words(name) for decision in decisions for name in decision.changed))
    return [f"  changed: {', '.join(changed) if in_full else listed(changed)}"] if changed else []


class Freshness:
    """Compares stored inputs with the present ones. Both functions ask a worker, as that is where trials look.

    `find_behaviour` gives the present looks of each trial, or None if they can't be taken.
    """

    def __init__(
        self,
        find_changes: Callable[[list[Inputs]], list[Changes]],
        find_behaviour: Callable[[list[Trial], list[Inputs]], list[dict[str, str] | None]],
    ) -> None:
        self._find_changes, self._find_behaviour = find_changes, find_behaviour
        # Both are by the digest of a stored trial's inputs.
        self.inputs: dict[str | None, Inputs] = {}
        self._changes: dict[str | None, Changes] = {}
        self._behaviour: dict[str, dict[str, str] | None] = {}

    def look_at(self, store: Store, runs: list[tuple[Trial, str]], rerun: bool) -> None:
        """At the inputs of stored runs, given by their digests, and at the behaviour where those are unchanged."""
        new = {}
        for name in {name for _, name in runs} - self.inputs.keys():
            try:
                new[name] = store.inputs(name)
            except DamagedStore:
                if not rerun:
                    raise
        if new:
            self._changes.update(zip(new, self._find_changes(list(new.values()))))
            self.inputs.update(new.items())
        by_problem: dict[str, list[tuple[Trial, str]]] = defaultdict(list)
        for trial, name in runs:
            if trial.key not in self._behaviour and BEHAVIOUR in self.inputs.get(name, {}) and not self._changes[name]:
                by_problem[trial.problem].append((trial, name))
        for some in by_problem.values():
            trials, records = [trial for trial, _ in some], [self.inputs[name] for name in {name for _, name in some}]
            self._behaviour.update(zip((trial.key for trial in trials), self._find_behaviour(trials, records)))

    def changes(self, trial: Trial, run: StoredTrial) -> Changes:
        """A failed trial has no inputs, and under --rerun a damaged record counts as none."""
        changes, stored = self._changes.get(run.inputs_digest), self.inputs.get(run.inputs_digest, {}).get(BEHAVIOUR)
        if changes or not stored:
            return changes or {}
        present = self._behaviour.get(trial.key)
        if not present or names.UNKNOWN in (*present.values(), *stored.values()):
            return {UNCHECKED: []}
        changed = [name for name, stamp in present.items() if not names.agree(stamp, stored.get(name, ""))]
        return {BEHAVIOUR: changed} if changed else {}


class Reuse:
    """The decisions of one run. Without a store, every trial is new.

    What its own store lacks, it takes from the first of `others` that has it. With `keep`, it stores a copy.
    One that proves damaged is removed from that list.
    """

    def __init__(
        self,
        store: Store | None,
        freshness: Freshness,
        timed_finals: bool,
        rerun: bool,
        others: list[Store] | None = None,
        keep: bool = False,
        stack: bool = True,
    ) -> None:
        self._others, self._keep, self._stack = others or [], keep, stack
        self._store, self._freshness, self._timed_finals, self._rerun = store, freshness, timed_finals, rerun
        self._decisions: dict[str, Decision] = {}
        self._stamps: dict[str, str] = {}
        self._unsteady: dict[str, None] = {}
        # By trial key, the names of its inputs. Trials with the same ones share a set.
        self._used: dict[str, frozenset[str]] = {}
        self._sets: dict[frozenset[str], frozenset[str]] = {}
        self._last: tuple[Inputs | None, frozenset[str]] = (None, frozenset())

    def hear(self, trial: Trial, inputs: Inputs) -> None:
        if inputs is not self._last[0]:  # The trials of a stack or a stored entry have one record.
            stamps = names.flattened(inputs)
            self._last = inputs, self._sets.setdefault(frozenset(stamps), frozenset(stamps))
            for name, stamp in stamps.items():
                if stamp != names.UNKNOWN and not names.agree(self._stamps.setdefault(name, stamp), stamp):
                    self._unsteady[name] = None
        self._used[trial.key] = self._last[1]

    def unsteady(self, trials: Iterable[Trial]) -> list[str]:
        """In words, those of the trials' inputs that weren't the same throughout the run."""
        if not self._unsteady:
            return []
        used = {name for trial in trials for name in self._used.get(trial.key, ())}
        return list(dict.fromkeys(names.in_words(name) for name in self._unsteady if name in used))

    def decide(self, trials: Iterable[Trial]) -> dict[str, Decision]:
        """By key. A decision holds for the whole run."""
        by_key = {trial.key: trial for trial in trials}
        undecided = [trial for key, trial in by_key.items() if key not in self._decisions]
        earlier = self._earlier(self._store, undecided)
        for trial in undecided:
            self._decisions[trial.key] = self._decision(trial, earlier[trial.identity])
        for other in list(self._others):
            try:
                self._borrow(other, [trial for trial in undecided if self._decisions[trial.key].outcome is None])
            except DamagedStore:
                self._others.remove(other)
                say(f"warning: {other.path} is damaged, so no more is taken from it")
        return {key: self._decisions[key] for key in by_key}

    def _earlier(self, store: Store | None, trials: list[Trial]) -> dict[str, list[StoredTrial]]:
        """By identity, with their inputs looked at."""
        earlier: dict[str, list[StoredTrial]] = defaultdict(list)
        if store and trials:
            by_key, runs = {trial.key: trial for trial in trials}, []
            for stored in store.with_identities(trial.identity for trial in trials):
                earlier[stored.identity].append(stored)
                if stored.inputs_digest and (trial := by_key.get(key_of(stored.id))):
                    runs.append((trial, stored.inputs_digest))
            self._freshness.look_at(store, runs, self._rerun)
        return earlier

    def _borrow(self, other: Store, trials: list[Trial]) -> None:
        earlier = self._earlier(other, trials)
        for some in (trials[start : start + _COPIED_AT_ONCE] for start in range(0, len(trials), _COPIED_AT_ONCE)):
            decisions, copies = {}, []
            for trial in some:
                own, theirs = self._decisions[trial.key], self._decision(trial, earlier[trial.identity])
                if theirs.outcome:
                    stored = next(each for each in earlier[trial.identity] if each.id == theirs.id)
                    inputs = self._freshness.inputs[stored.inputs_digest]
                    copies.append((own.id, Result(trial, theirs.outcome, stored.curve(), inputs)))
                if theirs.outcome or own.reason == NEW:
                    decisions[trial.key] = replace(theirs, id=own.id, is_borrowed=theirs.outcome is not None)
            if copies and self._store and self._keep:
                self._store.add(copies)
            self._decisions |= decisions

    def _decision(self, trial: Trial, earlier: list[StoredTrial]) -> Decision:
        """A trial whose inputs have changed stays in the store, and serves again if they change back."""
        same_key = [stored for stored in reversed(earlier) if key_of(stored.id) == trial.key]
        unchanged = [stored for stored in same_key if not self._freshness.changes(trial, stored)]
        new_id = trial_id(trial.key, len(same_key))
        if self._rerun:
            return Decision(unchanged[0].id if unchanged else new_id, reason="asked for by --rerun")
        for stored in unchanged:
            if stored.outcome.finished:
                return self._reused(trial, stored)
        if unchanged:
            return Decision(unchanged[0].id, reason="failed before")
        if same_key:
            changes = self._freshness.changes(trial, same_key[0])
            changed = [name for found in changes.values() for name in found]
            if UNCHECKED in changes:
                return Decision(new_id, reason=UNCHECKED)
            if any(names.split(name)[0] not in tuple(names.Kind) for name in changed):
                return Decision(new_id, reason="stored by an earlier release, which checked other inputs")
            return Decision(new_id, reason=f"{' and '.join(changes)} changed", changed=changed)
        return Decision(new_id, reason=_other_context(trial, earlier[-1]) if earlier else NEW)

    def _reused(self, trial: Trial, stored: StoredTrial) -> Decision:
        if self._timed_finals and trial.phase == "final" and stored.outcome.seconds is None:
            return Decision(stored.id, reason="stored without seconds")
        if not self._stack and stored.outcome.seconds is None:
            return Decision(stored.id, reason="stored from a stack, and --no-stack is given")
        if stored.inputs_digest:
            self.hear(trial, self._freshness.inputs[stored.inputs_digest])
        return Decision(stored.id, stored.outcome)


def _other_context(trial: Trial, latest: StoredTrial) -> str:
    before, now = latest.trial.context, trial.context
    changed = [name for name in now | before if before.get(name) != now.get(name)]
    return f"{' and '.join(changed)} changed" if changed and latest.inputs_digest else UNPROVABLE
