"""The text of --dry-run."""

from collections.abc import Iterator

from psgd_bench.results.formatting import listed
from psgd_bench.results.storage.records import COUNTED_UNITS, Outcome
from psgd_bench.runners.rounds.contest import Contest
from psgd_bench.runners.rounds.entries import RunningEntry
from psgd_bench.runners.rounds.pacing import MAX_PILOTS
from psgd_bench.runners.rounds.reuse import Reuse, changed_inputs, describe


def _between(least: int, most: int) -> str:
    return f"{least:,}" if least == most else f"{least:,} to {most:,}"


def _finals_to_come(entry: RunningEntry) -> tuple[int, int]:
    looks = entry.planned.problem.design.looks
    return (0, 0) if entry.final else (looks[0], looks[-1])


def _particulars(entry: RunningEntry) -> Iterator[str]:
    planned, tuning = entry.planned, entry.planned.problem.tuning
    for unit, amount in planned.problem.design.train_for.items():
        steps = "as many steps as a measurement gives" if planned.unmeasured else f"{planned.steps:,} steps"
        yield f"  trains for {amount:g} {unit}: {steps}"
    if planned.source:
        search, (problem, label) = entry.tuners[0].search, planned.source
        again = f"tunes {listed(list(search.axes))} again in {_between(*search.trials())} trials"
        yield f"  starts from the winner of {label} on {problem}, and {again if search.axes else 'tunes nothing'}"
    elif any(axis.size > 1 for axis in planned.axes.values()):
        repeats = f", {tuning.repeats} times" * (tuning.repeats > 1)
        plainly = f"at {tuning.trials} points" if tuning.trials else "on a grid, as the suite gives no `budget`"
        how = f"in {tuning.budget} trials{repeats}" if tuning.budget else plainly
        yield f"  tunes {', '.join(planned.axes)} {how}"
        yield from (f"    {name}: {axis}" for name, axis in planned.axes.items())
        yield from [f"    left as they are: {', '.join(planned.untuned)}"] * bool(planned.untuned)
    for group, names in zip(planned.recipe.get("groups", []), planned.members):
        yield f"  {', '.join(group['params'])}: {listed(names) or 'no parameters'}"
    yield from (f"  {owner}: {listed(names)}" for owner, names in planned.routing.items())
    notes = dict.fromkeys(note for tuner in entry.tuners for note in tuner.search.cautions())
    yield from (f"  warning: {remark}" for remark in dict.fromkeys([*entry.remarks(), *notes]))


def cost_line(entries: list[RunningEntry]) -> str:
    least, most = map(sum, zip(*(entry.cost() for entry in entries)))
    count = f"{least:,}" if least == most else f"at least {least:,} and at most {most:,}"
    line = f"from start to end, the suite costs {count} trial{'s' * (most != 1)}"
    paced = sum(bool(entry.planned.problem.design.train_for.keys() - COUNTED_UNITS) for entry in entries)
    return line + f", and up to {MAX_PILOTS * paced:,} short ones that measure a step" * bool(paced)


def preview(contest: Contest, reuse: Reuse) -> list[str]:
    """What would run, following the rounds as far as stored results take them."""
    outcomes: dict[str, Outcome] = {}
    for round_ in contest.rounds(outcomes):
        decisions = reuse.decide(trial for _, trial in round_.wanted)
        outcomes.update((key, decision.outcome) for key, decision in decisions.items() if decision.outcome)
    decisions = reuse.decide(trial for entry in contest.entries for trial in entry.trials)
    lines = []
    for entry in contest.entries:
        line = describe(str(entry.planned), (decisions[trial.key] for trial in entry.trials))
        if not (entry.trials or entry.has_failed):  # Its trials are still unknown, which is not to say none.
            line = f"{entry.planned}: waits for {'a winner' if entry.awaits_source else 'its measurement'}"
        lines.append(line if entry.final else f"{line}, then {_between(*_finals_to_come(entry))} final")
        lines += _particulars(entry)
    later = [sum(ends) for ends in zip(*map(_finals_to_come, contest.entries))]
    more = (
        "any later rounds of the searches"
        if any(e.planned.problem.tuning.budget for e in contest.entries)
        else "any grid extensions"
    )
    tail = f", then {_between(*later)} final trial{'s' * (later[1] != 1)} and {more}" if later[0] else ""
    return [
        *lines,
        cost_line(contest.entries),
        describe("in all", decisions.values()) + tail,
        *changed_inputs(decisions.values(), in_full=True),
    ]
