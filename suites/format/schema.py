"""The suite format. Options of problems and optimizers stay nodes here: the planner knows their types."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import webencodings
from pydantic import AfterValidator, BaseModel, Field, PlainValidator

from psgd_bench.common.names import SCRIPT, match, unknown
from psgd_bench.suites.errors import Place, SuiteError
from psgd_bench.suites.format.document import MAX_BYTES, Node, parse
from psgd_bench.suites.format.options import read, read_block, read_model

SHIPPED = Path(__file__).parents[1] / "shipped"
TEMPLATE = Path(__file__).parents[1] / "template.yaml"
MAX_TRIALS = 100_000
MAX_SEEDS = 10_000
MAX_ACCUMULATED = 10_000
MAX_BUDGET = 1000
DEFAULT_BUDGET = 16
MAX_STEPS = 10**9

Count = Annotated[int, Field(ge=1, le=MAX_STEPS)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Label = Annotated[str, Field(max_length=200)]
Seeds = Annotated[int, Field(ge=1, le=MAX_SEEDS)]
Select = Literal["last", "best"]
_MAX_LENGTHS = 16
SCHEDULES = ("constant", "cosine", "linear", "wsd")
# A suite's keys besides those of `Settings`.
BLOCKS = ("problems", "optimizers", "tuning", "wandb", "tolerances", "imports", "recipe", "power_law")


def _schedule(text: str) -> str:
    if name := text if ":" in text else match(text, SCHEDULES):
        return name
    raise ValueError(f"{unknown('value', text, SCHEDULES)}; or your own, as file.py:function")


def _warmup(value: Any) -> int | str:
    if isinstance(value, int | float) and 0 <= value <= 10**9 and value == int(value):
        return int(value)
    percent = re.fullmatch(r"([0-9]*\.?[0-9]+) ?%", str(value).strip())
    if not percent or float(percent[1]) > 100:
        raise ValueError(f"expected a whole number of steps, or a share of them such as 5%, got {str(value)[:80]!r}")
    return f"{float(percent[1]):g}%"


def warmup_steps(warmup: int | str, steps: int) -> int:
    return warmup if isinstance(warmup, int) else round(float(warmup[:-1]) * steps / 100)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _keyed(value: dict[Any, Any], valid: Sequence[str]) -> dict[str, Any]:
    for key in (key for key in value if not match(str(key), valid)):
        raise ValueError(unknown("key", str(key), valid))
    return {match(str(key), valid) or "": item for key, item in value.items()}


def _seeds(value: Any) -> int | dict[str, int]:
    ends = _keyed(value, ("min", "max")) if isinstance(value, dict) else {"min": value, "max": value}
    if len(ends) != 2:
        raise ValueError("a range of seeds needs both ends, as in {min: 4, max: 32}")
    for end in (end for end in ends.values() if not (_is_number(end) and end == int(end) and end <= MAX_SEEDS)):
        raise ValueError(f"expected a whole number from 1 to {MAX_SEEDS:,}, got {str(end)[:80]!r}")
    if ends["min"] > ends["max"]:
        raise ValueError(f"min is {ends['min']}, which is above the max of {ends['max']}")
    return {name: int(end) for name, end in ends.items()} if isinstance(value, dict) else int(value)


def seed_range(seeds: int | dict[str, int]) -> tuple[int, int]:
    return (seeds, seeds) if isinstance(seeds, int) else (seeds["min"], seeds["max"])


def _train_for(value: Any) -> dict[str, float]:
    units = ("seconds", "evaluations", "epochs", "tokens", "tokens_per_parameter")
    costs = _keyed(value, units) if isinstance(value, dict) else {}
    if len(costs) != 1:
        raise ValueError(f"expected one of {', '.join(units[:-1])} and {units[-1]}, as in {{seconds: 20}}")
    for unit, amount in costs.items():
        if not _is_number(amount):
            raise ValueError(f"expected a number of {unit} above 0, got {str(amount)[:80]!r}")
    return costs


def _multiples(value: Any) -> list[float]:
    if not (isinstance(value, list) and all(map(_is_number, value)) and len(value) <= _MAX_LENGTHS):
        raise ValueError(f"expected up to {_MAX_LENGTHS} multiples of the reference's length, as in [0.5, 1, 2, 4]")
    if value and set(value) == {1}:
        raise ValueError("a speed-up needs another length than 1, as in [0.5, 1, 2, 4]")
    return sorted({1.0, *map(float, value)}) if value else []


FinalSeeds = Annotated[int | dict[str, int], PlainValidator(_seeds)]
TrainFor = Annotated[dict[str, float], PlainValidator(_train_for)]
Multiples = Annotated[list[float], PlainValidator(_multiples)]
Schedule = Annotated[str, AfterValidator(_schedule)]
Warmup = Annotated[int | str, PlainValidator(_warmup)]


class Settings(BaseModel):
    name: Label | None = None
    steps: Count = 300
    train_for: TrainFor | None = None
    seeds: FinalSeeds = {"min": 5, "max": 20}
    reference: Label | None = None
    speedup: Multiples = []
    schedule: Schedule = "constant"
    warmup: Warmup = 0
    timed: bool = True
    diagnostics: bool = False
    select: Select = "last"
    margin: Annotated[float, Field(ge=0, lt=1)] = 0.01
    checkpoint_every: Positive = 60.0


class Tuning(BaseModel):
    seeds: Seeds = 2
    extend: bool = True
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    budget: Annotated[int, Field(ge=1, le=MAX_BUDGET)] | None = None
    repeats: Annotated[int, Field(ge=1, le=100)] = 1


class Wandb(BaseModel):
    project: Annotated[str, Field(max_length=128, pattern=r"^[^/\\#?%:]+$")] = "psgd-bench"
    entity: Label | None = None
    mode: Literal["online", "offline", "disabled", "off"] | None = None
    timeout: Positive = 30.0


class Tolerances(BaseModel):
    """How much worse than its baseline a contestant may get, as fractions."""

    score: NonNegative = 0.02
    evaluations: NonNegative = 0.1
    memory: NonNegative = 0.1
    speed: Annotated[float, Field(ge=0)] = 0.5


class ProblemSettings(BaseModel):
    label: Label | None = None
    steps: Count | None = None
    dtype: Literal["float32", "float64", "bfloat16", "float16"] = "float32"
    target: Annotated[float, Field(allow_inf_nan=False)] | None = None
    eval_every: Count | None = None
    timeout: Annotated[float, Field(gt=0)] | None = None
    note: Annotated[str, Field(max_length=500)] | None = None


class YieldingProblemSettings(BaseModel):
    """These, with `tuning` and `recipe`, give way to a constructor's option of the same name."""

    score: Label | None = None
    maximize: bool | None = None
    train_for: TrainFor | None = None
    seeds: FinalSeeds | None = None
    reference: Label | None = None
    speedup: Multiples | None = None
    schedule: Schedule | None = None
    warmup: Warmup | None = None
    diagnostics: bool | None = None
    select: Select | None = None


class OptimizerSettings(BaseModel):
    label: Label | None = None
    schedule: Schedule | None = None


class YieldingOptimizerSettings(BaseModel):
    """These, with `recipe`, give way to a constructor's option of the same name."""

    steps: Count | None = None
    warmup: Warmup | None = None


class RecipeSettings(BaseModel):
    """A recipe without its `groups`."""

    clip: Annotated[float, Field(gt=0)] | None = None
    accumulate: Annotated[int, Field(ge=1, le=MAX_ACCUMULATED)] = 1
    autocast: Literal["bfloat16", "float16"] | None = None
    average: Annotated[float, Field(ge=0, lt=1)] | None = None


@dataclass
class Item:
    """One item of `problems` or `optimizers`, or a problem's override of an optimizer."""

    name: str
    place: Place
    options: dict[str, Node] = field(default_factory=dict)
    sweep: dict[str, Node] = field(default_factory=dict)
    tune: dict[str, Node] = field(default_factory=dict)
    overrides: list["Item"] = field(default_factory=list)
    # What `tune` says, where it is true or false.
    tunes: bool | None = None


@dataclass
class Suite:
    """A suite file that has been read. Get one from `load_suite`; of its fields, `name` and `path` are public."""

    name: str
    path: Path
    text: str
    settings: Settings
    tuning: Tuning
    wandb: Wandb | None
    tolerances: Tolerances
    problems: list[Item]
    optimizers: list[Item]
    imports: list[Node]
    recipe: Node | None = None
    power_law: Node | None = None
    # Of each top-level key that the file has.
    places: dict[str, Place] = field(default_factory=dict)

    @property
    def leaves_tuning_open(self) -> bool:
        """Whether it has no `tuning` of its own, and no `tune` with ranges anywhere."""
        items = [*self.optimizers, *self.problems, *(override for item in self.problems for override in item.overrides)]
        recipes = [self.recipe, *(node for item in items for node in _under("recipe", item.options))]
        lists = [node for recipe in recipes if recipe for node in _under("groups", recipe.value)]
        groups = [group for node in lists for group in (node.value if isinstance(node.value, list) else [node])]
        has_tune = any(item.tune for item in items) or any(_under("tune", group.value) for group in groups)
        return "tuning" not in self.places and not has_tune


def _under(key: str, entries: Any) -> list[Node]:
    """Its node, however the key is spelled, if the entries are a mapping that has it."""
    return [node for name, node in entries.items() if match(name, [key])] if isinstance(entries, dict) else []


def _item(node: Node, blocks: tuple[str, ...], name: str | None = None) -> Item:
    if isinstance(node.value, str) and name is None:
        return Item(node.text(), node.place)
    options = node.mapping()
    found = {known: options.pop(key) for key in list(options) if (known := match(key, blocks))}
    if name is None and "name" not in found:
        raise node.error("this entry needs a `name`, in braces with its options: {name: …, option: value}")
    item = Item(name, node.place, options) if name else Item(found["name"].text(), found["name"].place, options)

    def block(key: str) -> dict[str, Node]:
        return found[key].mapping() if key in found else {}

    if "tune" in found and isinstance(found["tune"].plain(), bool):
        item.tunes = found.pop("tune").plain()
    item.sweep, item.tune = block("sweep"), block("tune")
    item.overrides = [_item(node, ("tune",), key or "?") for key, node in block("optimizers").items()]
    return item


def _problem_item(node: Node) -> Item:
    """One with a `script` and no `name` is a script."""
    is_script = _under(SCRIPT, node.value) and not _under("name", node.value)
    return _item(node, ("name", "sweep", "optimizers"), SCRIPT if is_script else None)


def shipped_suites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(SHIPPED.glob("*.yaml"))}


def _locate(source: str) -> Path:
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return path
    shipped = shipped_suites()
    if name := match(source, shipped):
        return shipped[name]
    raise SuiteError(f"{source}: no such file, and {unknown('shipped suite', source, shipped)}")


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise ValueError(f"larger than the limit of {MAX_BYTES // 1024} KiB")
        text, _ = webencodings.decode(raw, "utf-8", errors="strict")
        if "\0" in text:  # UTF-32, and UTF-16 without a mark, decode to this.
            raise UnicodeError
    except UnicodeError:
        raise Place(str(path), 1).error("this file is in another encoding, or damaged; save it as UTF-8") from None
    except (OSError, ValueError) as error:
        raise Place(str(path), 1).error(str(error)) from None
    return re.sub(r"\r\n?", "\n", text).replace("\u00a0", " ")  # Pasting from a web page brings no-break spaces.


def load_suite(source: str | os.PathLike[str]) -> Suite:
    """Read a suite from a path, or by the name of a shipped one. Raises SuiteError.

    The file is YAML or JSON, in UTF-8 or in UTF-16 with a byte-order mark. Anchors and merge keys work. Keys and
    built-in names ignore case, `-` and `_`.

    A value is read as the type that its option has, by its annotation or else its default. So `1e-3` and `10_000` are
    numbers for `lr`, while `007`, `no` and `null` stay text for a `str`. Where an option may be None, both `null` and
    `none` mean that. An option of no known type gets what its value looks like, and quotes keep that as text.
    """
    path = _locate(os.fspath(source))
    root, text = parse(_text_of(path), str(path))
    # Keys that start with "x-" or "." only hold anchors.
    root.value = {key: node for key, node in root.mapping().items() if not key.startswith(("x-", "."))}
    for name, owner in (("transfer", "a problem"), ("ablate", "an optimizer")):
        for node in _under(name, root.value):
            raise node.error(f"this key belongs on {owner}")
    entries = root.mapping([*Settings.model_fields, *BLOCKS])
    places = {key: node.place for key, node in entries.items()}
    settings = read_model(Settings, entries)
    for key in ("problems", "optimizers"):
        if key not in entries:
            raise root.error(f"the suite has no `{key}`")
    wandb, tracking = entries.get("wandb"), None
    if wandb and isinstance(wandb.value, str) and wandb.value:
        tracking = Wandb(mode=read(wandb, Wandb.model_fields["mode"].annotation))
    elif wandb:
        tracking = read_block(Wandb, wandb)
    return Suite(
        name=settings.name or path.stem,
        path=path.absolute(),
        text=text,
        settings=settings,
        tuning=read_block(Tuning, entries.get("tuning")),
        wandb=tracking,
        tolerances=read_block(Tolerances, entries.get("tolerances")),
        problems=[_problem_item(node) for node in entries["problems"].items()],
        optimizers=[_item(node, ("name", "sweep", "tune")) for node in entries["optimizers"].items()],
        imports=entries["imports"].items() if "imports" in entries else [],
        recipe=entries.get("recipe"),
        power_law=entries.get("power_law"),
        places=places,
    )
