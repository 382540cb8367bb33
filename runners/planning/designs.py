"""How a problem's contestants are tuned and compared, from its own keys and the suite's."""

from psgd_bench.common.names import match, unknown
from psgd_bench.results.analysis.sequential import looks_between
from psgd_bench.results.storage.records import Design
from psgd_bench.runners.planning.plan import PlannedEntry
from psgd_bench.suites.errors import Place
from psgd_bench.suites.format.document import Node
from psgd_bench.suites.format.options import read_block
from psgd_bench.suites.format.schema import MAX_STEPS, Suite, Tuning, YieldingProblemSettings, seed_range

# Its own defaults, and two more.
_FEWEST_SETTINGS = 3


def read_tuning(suite: Suite, node: Node | None, places: dict[str, Place]) -> Tuning:
    """A problem's `budget` or `trials` replaces either of the suite's."""
    outer, inner = (block.model_dump(exclude_unset=True) for block in (suite.tuning, read_block(Tuning, node)))
    if "budget" in inner or "trials" in inner:
        replaced = ("budget", "trials") if inner.get("budget") else ("budget", "trials", "repeats")
        outer = {name: value for name, value in outer.items() if name not in replaced}
    written = outer | inner
    # A search compares settings on one seed, so more settings tell it more than more seeds do.
    tuning = Tuning.model_validate(({"seeds": 1} if written.get("budget") else {}) | written)
    budget, seeds = tuning.budget, tuning.seeds
    if budget and tuning.trials:
        raise places["tuning"].error("give `budget` or `trials`, not both")
    if tuning.repeats > 1 and not budget:
        raise places["tuning"].error("`repeats` needs a `budget`")
    if budget and budget < _FEWEST_SETTINGS * seeds:
        raise places["tuning"].error(
            f"a budget of {budget} is too small to search: it takes at least {_FEWEST_SETTINGS * seeds} trials"
            + f", with {seeds} seeds for each setting" * (seeds > 1)
        )
    if budget and budget % seeds:
        raise places["tuning"].error(f"a budget of {budget} can't be spent exactly with {seeds} seeds for each setting")
    return tuning


def read_design(
    suite: Suite, inner: YieldingProblemSettings, own_steps: int | None, tuning: Tuning, places: dict[str, Place]
) -> Design:
    """Its reference is still as written."""
    outer = suite.settings
    if (inner.train_for and own_steps) or (outer.train_for and "steps" in outer.model_fields_set):
        raise places["train_for"].error("give `steps` or `train_for`, not both")
    fewest, most = seed_range(inner.seeds or outer.seeds)
    if fewest < tuning.repeats:
        raise places["tuning"].error(
            f"{tuning.repeats} repeats need as many final seeds to share, but there are {fewest}"
        )
    design = Design(
        reference=inner.reference or outer.reference,
        looks=looks_between(fewest, most),
        speedup=outer.speedup if inner.speedup is None else inner.speedup,
        train_for=inner.train_for or (None if own_steps else outer.train_for) or {},
    )
    if design.speedup and not design.reference:
        raise places["speedup"].error("a speed-up needs a `reference`, the label of the contestant to measure against")
    return design


def resolve_reference(design: Design, entries: list[PlannedEntry], places: dict[str, Place]) -> None:
    if design.reference is None:
        return
    by_label = {entry.label: entry for entry in entries}
    label = match(design.reference, by_label)
    if label is None:
        raise places["reference"].error(unknown("label", design.reference, by_label))
    if label in design.ablations:
        raise places["reference"].error(f"an ablation is compared with {design.ablations[label].full} alone")
    design.reference, entry = label, by_label[label]
    for multiple in design.speedup if not entry.unmeasured else []:
        steps = round(multiple * entry.steps)
        if not 1 <= steps <= MAX_STEPS:
            raise places["speedup"].error(f"{multiple:g} times {entry.steps:,} steps can't be run")
