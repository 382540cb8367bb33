"""The records that are stored. Their fields are a file format: add new ones with defaults, and remove none."""

import hashlib
import json
import math
from collections.abc import Collection, Iterable
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

AXES = ("step", "gradients", "hvps", "seconds")
STATUSES = ("ok", "diverged", "failed", "timeout")
# Why a trial has diverged. It "ran_away" if it was stopped while tuning, and "blew_up" if it ended far over its start.
Divergence = Literal["loss_not_finite", "parameters_not_finite", "score_not_finite", "ran_away", "blew_up"]

# Final seeds count from 0 and stay below this, so the two never meet.
FIRST_TUNING_SEED = 10_000
_SEEDS_BETWEEN_TWINS = 100_003
# A minimised, positive score that ends over this many times its first value has diverged.
BLOW_UP = 10

# In the context of a trial whose problem changes as it is used.
MADE_ANEW = {"problem instance": "new for each trial"}

# The units of `train_for` that give their steps without a measurement.
COUNTED_UNITS = ("epochs", "tokens", "tokens_per_parameter")

# In the name of a setting, this stands between an option and the role or group that it is for.
OF_GROUP = "@"

# Raise this only to make every stored trial run again.
KEY_VERSION = 2
# The fields of a trial that its key is made from. One with a default counts only where it has another value,
# so adding it changes no earlier key.
KEYED_FIELDS = (
    "problem",
    "problem_options",
    "optimizer",
    "options",
    "seed",
    "phase",
    "steps",
    "dtype",
    "eval_every",
    "schedule",
    "warmup",
    "recipe",
    "score",
    "twin",
    "select",
    "diagnostics",
)
_DIGEST_LENGTH = 20  # hexadecimal digits: 80 bits


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGEST_LENGTH]


def finite_or_none(value: Any) -> Any:
    """For strict JSON: the same value, with None for every number in it that isn't finite."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: finite_or_none(item) for key, item in value.items()}
    return [finite_or_none(item) for item in value] if isinstance(value, list | tuple) else value


def rank_score(status: str, score: float | None, maximize: bool) -> float:
    """The score, or for a trial that has none, the infinity that ranks last."""
    if status == "ok" and score is not None:
        return score
    return -math.inf if maximize else math.inf


def blew_up(status: str, score: float | None, initial: float | None, maximize: bool) -> bool:
    return status == "ok" and not maximize and 0 < BLOW_UP * (initial or 0) < (score or 0)


def group_setting(option: str, patterns: Iterable[str]) -> str:
    """Such as `lr_scale@embedding` or `weight_decay@norm+bias`."""
    return f"{option}{OF_GROUP}{'+'.join(patterns)}"


def _value_in(options: dict[str, Any], name: str) -> Any:
    option, _, index = name.rpartition(".")
    return options[name] if name in options or not option else options[option][int(index)]


@dataclass(frozen=True)
class Trial:
    """What is known of one training run before it starts.

    `context` is the part that the suite doesn't spell out: the device type, versions and the data's fingerprint.
    """

    problem: str
    problem_options: dict[str, Any]
    optimizer: str
    options: dict[str, Any]
    seed: int
    phase: str
    steps: int
    dtype: str
    eval_every: int
    schedule: str
    warmup: int
    context: dict[str, str]
    # Any of clip, accumulate, autocast, average, groups and lr_scales. A group has params and options, and may have
    # optimizer and lr_scale.
    recipe: dict[str, Any] = field(default_factory=dict)
    # The metric that ranks it, where the suite chooses one.
    score: str | None = None
    # The gate runs a seed again with other noise in the optimizer. This counts those runs.
    twin: int = 0
    # Which evaluation gives its score: the "last", the "lowest" or the "highest".
    select: str = "last"
    # Whether its curve also tells what the optimizer does to each layer.
    diagnostics: bool = False

    @property
    def optimizer_seed(self) -> int:
        return self.seed + self.twin * _SEEDS_BETWEEN_TWINS

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self.recipe.get("groups", [])

    @property
    def lr_scales(self) -> dict[str, float]:
        """By role, the factors on the learning rate that aren't 1."""
        return self.recipe.get("lr_scales", {})

    @property
    def optimizers(self) -> list[str]:
        """Its own, and those of its groups."""
        return list(dict.fromkeys([self.optimizer, *(g["optimizer"] for g in self.groups if "optimizer" in g)]))

    @property
    def is_tuning(self) -> bool:
        """Whether it serves to choose a setting. The phase "speedup" has both kinds."""
        return self.seed >= FIRST_TUNING_SEED

    def setting(self, name: str) -> Any:
        """A tuned value: of an option, an element such as `betas.0`, a role or a group, or the steps of warm-up."""
        option, _, role = name.partition(OF_GROUP)
        if not role:
            return self.warmup if name == "warmup" and name not in self.options else _value_in(self.options, name)
        group = next((group for group in self.groups if group_setting(option, group["params"]) == name), {})
        if option == "lr_scale":
            return self.lr_scales.get(role, group.get("lr_scale", 1.0))
        return _value_in(self.options | group.get("options", {}), option)

    def _is_default(self, name: str) -> bool:
        declared = self.__dataclass_fields__[name]
        factory = declared.default_factory
        return getattr(self, name) == (declared.default if factory is MISSING else factory())

    @cached_property
    def identity(self) -> str:
        """A hash of the settings alone, which finds earlier runs of them in another context or release."""
        return digest({name: getattr(self, name) for name in KEYED_FIELDS if not self._is_default(name)})

    @cached_property
    def key(self) -> str:
        """Trials with one key have the same outcome, for as long as their inputs stay the same."""
        return digest([KEY_VERSION, self.identity, self.context])

    def as_dict(self) -> dict[str, Any]:
        return {declared.name: getattr(self, declared.name) for declared in fields(self)}


def trial_id(key: str, earlier: int) -> str:
    """The name of a stored trial, where `earlier` trials with its key are stored already, from other inputs."""
    return f"{key}-{earlier + 1}" if earlier else key


def key_of(trial_id: str) -> str:
    return trial_id.partition("-")[0]


@dataclass
class Outcome:
    """How a trial ended. `metric` names the score; `seconds` is None for a trial that ran in a stack."""

    status: str
    score: float | None = None
    initial_score: float | None = None
    metric: str | None = None
    steps: int = 0
    gradients: int = 0
    hvps: int = 0
    seconds: float | None = None
    state_bytes: int | None = None
    skipped_steps: int = 0
    relative_time: float | None = None
    error: str | None = None
    # The processor or GPU, and the threads.
    machine: str | None = None
    # How much of `seconds` went on waiting for a core, where the system tells.
    seconds_waiting: float | None = None
    # A digest of the inputs that were known at its start. It tells versions of the code apart across folders.
    revision: str | None = None
    # The training loss of the first step, and its mean since the last evaluation but one.
    first_loss: float | None = None
    last_loss: float | None = None
    # In the gate's timed trials: the mean step where `relative_time` has the median, and the yardstick's own mean
    # over its median.
    relative_mean_time: float | None = None
    unsteadiness: float | None = None
    # Earlier releases recorded none.
    divergence: Divergence | None = None

    def diverge(self, cause: Divergence) -> None:
        self.status, self.divergence = "diverged", cause

    @property
    def finished(self) -> bool:
        return self.status in ("ok", "diverged")

    def rank_score(self, maximize: bool) -> float:
        return rank_score(self.status, self.score, maximize)

    def spent(self, unit: str) -> float | None:
        """Its cost in seconds or evaluations."""
        return self.seconds if unit == "seconds" else self.gradients + self.hvps

    def judged(self, maximize: bool) -> "Outcome":
        """With a finite blow-up as a divergence. That depends on the score's direction, so it is not stored."""
        if blew_up(self.status, self.score, self.initial_score, maximize):
            return replace(self, status="diverged", divergence="blew_up")
        return self


# One evaluation: the AXES, and the metrics by name.
Point = dict[str, Any]
# What a trial used: by cause, such as "data", the name of each input and a stamp of its content.
Inputs = dict[str, dict[str, str]]


@dataclass
class Result:
    trial: Trial
    outcome: Outcome
    curve: list[Point] = field(default_factory=list)
    inputs: Inputs = field(default_factory=dict)


def searched_rate(tuned: Collection[str]) -> str | None:
    """Which tuned option is the learning rate: `lr`, or where that is fixed, the preconditioner's."""
    return next((name for name in ("lr", "learning_rate", "lr_preconditioner") if name in tuned), None)


@dataclass
class Origin:
    """The entry whose winner another starts from, on a ladder or in an ablation."""

    problem: str
    label: str
    # The settings of which it has tried other values. It keeps the rest.
    retuned: list[str]
    # By setting, the factors of the rule for another size that aren't 1.
    factors: dict[str, float] = field(default_factory=dict)


@dataclass
class Entry:
    """One contestant on one problem, by their labels, in the suite as last run."""

    problem: str
    label: str
    tune_ids: list[str] = field(default_factory=list)
    final_ids: list[str] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    tuned: list[str] = field(default_factory=list)
    edge: str | None = None
    skipped: str | None = None
    # What a PSGD optimizer fits its preconditioner to.
    criterion: str | None = None
    # Inputs that weren't the same throughout the run.
    unsteady: list[str] = field(default_factory=list)
    # Where it doesn't run as the suite seems to say.
    remarks: list[str] = field(default_factory=list)
    # Of a budgeted search and its repeats, how many of the tuning trials each had. Final seeds take turns among them.
    searches: list[int] = field(default_factory=list)
    # The reference's trials at other lengths.
    speedup_ids: list[str] = field(default_factory=list)
    # Whether its search has ended without a setting, as no trial finished.
    failed: bool = False
    # Where its parameters are shared out, the names that each optimizer or role has.
    routing: dict[str, list[str]] = field(default_factory=dict)
    origin: Origin | None = None


@dataclass
class Ablation:
    """The labels of the full optimizer and of the contestant to compare with, and the change, as "momentum=0".

    The standard is the full optimizer with its rate tuned again. That counts as an ablation too, and is its own.
    """

    full: str
    standard: str
    change: str


@dataclass
class Design:
    """How a problem's contestants are to be compared."""

    reference: str | None = None
    # The numbers of final seeds at which verdicts are tried. One at most is a fixed design.
    looks: list[int] = field(default_factory=list)
    # Multiples of the reference's length.
    speedup: list[float] = field(default_factory=list)
    # The unit of equal cost, with its amount.
    train_for: dict[str, float] = field(default_factory=dict)
    # By their labels.
    ablations: dict[str, Ablation] = field(default_factory=dict)


@dataclass
class Rung:
    problem: str
    size: float
    parameters: int


@dataclass
class Ladder:
    """Problems that differ in `option`, from the smallest. The full search is on the problem `start`."""

    name: str
    option: str
    rungs: list[Rung]
    start: str


@dataclass
class AskedPowerLaw:
    """The option of the problems that it is in, and by label, exponents to show beside ours."""

    option: str
    published: dict[str, float] = field(default_factory=dict)
    # By schedule, the shares of it that have one, two and three quarters of its summed learning rate.
    marks: dict[str, list[float]] = field(default_factory=dict)


@dataclass
class Probe:
    """What a brief try of a problem has shown. An incomplete one is not stored."""

    warnings: list[str] = field(default_factory=list)
    # Why its trials must run alone, though it says that it is stackable.
    unstackable: str | None = None
    complete: bool = True
    needs_new_instances: bool = False
    # The score's name, and its direction if the class or that name tells.
    metric: str | None = None
    maximize: bool | None = None

    def cut_short(self, cause: str) -> "Probe":
        self.warnings.append(f"the problem couldn't be checked before the run: {cause}")
        self.unstackable, self.complete = self.unstackable or "it couldn't be checked", False
        return self


@dataclass
class Outline:
    """A script's model, by the names of its layers and parameters."""

    # The kind of each layer.
    layers: dict[str, str]
    # For each name of a parameter, its first one. The rest go by first names.
    parameters: dict[str, str]
    shapes: dict[str, list[int]]
    # Those that the script's optimizers train.
    trainable: list[str]
    # How a forward pass uses them.
    usage: dict[str, list[str]]


@dataclass
class ScriptFacts:
    """What the check of a script has found. Until it has run to its end, `steps` is 0 and all below it is unknown."""

    # A stamp of its first steps.
    look: str
    outline: Outline
    # Whether its ranks each hold the whole model, as under DDP; and whether they hold shards, as under FSDP2.
    has_replicas: bool = False
    has_shards: bool = False
    warnings: list[str] = field(default_factory=list)
    steps: int = 0
    metric: str | None = None
    inputs: Inputs = field(default_factory=dict)
    # The longest that it went without a sign of progress, in seconds.
    longest_pause: float = 0.0
    # For each of its optimizers and each group of that, the first group with the same schedule.
    leaders: list[list[int]] = field(default_factory=list)
    # Of the factors that its schedule puts on its rates: the one that stands for a contestant's whole rate, whether
    # they end well below their peak, and those of some steps.
    unit_factor: float = 1.0
    decays: bool = False
    factors: list[tuple[int, float]] = field(default_factory=list)


@dataclass
class Manifest:
    """The suite as last run in a folder."""

    name: str
    text: str
    environment: dict[str, Any]
    margin: float
    targets: dict[str, float | None]
    entries: list[Entry]
    notes: dict[str, str] = field(default_factory=dict)
    wandb: dict[str, Any] = field(default_factory=dict)
    complete: bool = False
    # By problem, whether a higher score is better. Earlier releases may have left it open: see `add_directions`.
    maximize: dict[str, bool | None] = field(default_factory=dict)
    # By problem, the warnings of its probe.
    warnings: dict[str, list[str]] = field(default_factory=dict)
    # By problem, the roles that differ from the default ones.
    roles: dict[str, dict[str, str]] = field(default_factory=dict)
    # The way from the results to the suite's folder, and the suite's `imports`.
    folder: str | None = None
    imports: list[str] = field(default_factory=list)
    designs: dict[str, Design] = field(default_factory=dict)
    # The name of the suite's file in that folder, and whether it is one of those that psgd-bench ships.
    file: str = "suite.yaml"
    is_shipped: bool = False
    power_law: AskedPowerLaw | None = None
    ladders: list[Ladder] = field(default_factory=list)
