"""What a budget tunes of an optimizer. A user's class gets the space of its base, of its arguments, or its own."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from psgd_bench.runners.optimizers import spaces, traits
from psgd_bench.runners.optimizers.axes import Axis, magnitude
from psgd_bench.runners.optimizers.calling import Call, leaving_no_trace
from psgd_bench.runners.optimizers.conventions import (
    constructor_parameters,
    convention,
    default_lr,
    for_model,
    lr_name,
    rate_name,
    reads_from_groups,
    takes_model,
)
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.optimizers.routing import name_beside_muon, needs_use_muon
from psgd_bench.runners.optimizers.spaces import ROLE_RATES, Space, counterpart, meaning
from psgd_bench.runners.optimizers.starts import whole_space
from psgd_bench.runners.planning.options import Known, element_options, read_axis
from psgd_bench.runners.planning.plan import with_elements
from psgd_bench.runners.training.building import optimizer_arguments
from psgd_bench.suites.errors import Place, SuiteError
from psgd_bench.suites.format.document import parse, respelled
from psgd_bench.suites.format.options import Option, as_json
from psgd_bench.suites.format.schema import NonNegative

_USUAL_AXES = {"momentum": spaces.MOMENTUM, "second moment": spaces.SECOND_MOMENT, "slow average": spaces.SLOW_AVERAGE}
_OTHER_AVERAGES = re.compile(r".*(beta|momentum|(^|_)ema($|_)).*")
_ROLE = r"(emb\w*|(lm_)?head|scalars?|vectors?|bias|norm)"
_RATE_OF_A_ROLE = re.compile(rf"{_ROLE}_lr(_\w+)?|lr_{_ROLE}")
# Defaults are for long runs, so they lie well below the best rates of most trials.
_FAR_BELOW = 100


@dataclass
class Profile:
    # The built-in optimizer whose list of settings its search begins with.
    kind: str = "adamw"
    space: Space = field(default_factory=dict)
    # What its options are when none is given, which a signature with `**kwargs` doesn't tell.
    defaults: dict[str, Any] = field(default_factory=dict)
    # The names of all its numeric options.
    numbers: list[str] = field(default_factory=list)
    multiplies_in_bfloat16: bool = False
    # The settings whose ranges its class gives.
    declared: list[str] = field(default_factory=list)


def _built_in_base(cls: Any) -> tuple[str | None, Any]:
    """The name and class of the nearest built-in optimizer that it is or derives from. No other library is imported."""
    references = {ref: name for name, record in OPTIMIZERS.items() for ref in (record.reference, record.base) if ref}
    names = {(re.split(r"[.:]", ref)[0], ref.rpartition(":")[2]): name for ref, name in references.items()}
    found = ((names.get((x.__module__.partition(".")[0], x.__name__)), x) for x in getattr(cls, "__mro__", ()))
    return next((each for each in found if each[0]), (None, None))


def _around(own: float | None, like: str) -> tuple[float, float]:
    """The rates of that built-in optimizer, unless a class's own default shows that its rate means something else."""
    low, high = OPTIMIZERS[like].lr_range
    return (low, high) if not own or low / _FAR_BELOW <= own < high else (own / 10, own * 10)


def rate_range(name: str, cls: Any) -> tuple[float, float]:
    """Of a grid."""
    if name in OPTIMIZERS:
        return OPTIMIZERS[name].lr_range
    return _around(default_lr(cls), _built_in_base(cls)[0] or "adamw")


def _numbers(defaults: dict[str, Any]) -> dict[str, float]:
    return {name: x for name, x in with_elements(defaults).items() if type(x) in (int, float) and name != "lr"}


def _another(value: Any) -> Any:
    """A value that is valid wherever that one is likely to be."""
    return type(value)(map(_another, value)) if isinstance(value, tuple | list) else 0.9 * value or 0.01


class _Guest:
    """A class that isn't built in, with the options that a suite fixes."""

    def __init__(self, cls: Any, known: Known, options: dict[str, Any]) -> None:
        self._cls, self._known = cls, known
        self._arguments = optimizer_arguments(cls, options, seed=0)
        self._rate = "lr" if lr_name(cls) else rate_name(cls)
        self.defaults = self._inherited_defaults(options) | options
        self.numbers = {name: x for name, x in _numbers(self.defaults).items() if name != self._rate}
        # For the tries: a rate at which anything is stable, and no decay.
        self._quiet = self._arguments | {name: 0.0 for name in self.numbers if meaning(name) == "weight decay"}
        self._quiet |= {rate: 1e-3} if (rate := rate_name(cls)) else {}
        self._base, base_class = _built_in_base(cls)
        self._of_base = constructor_parameters(base_class) if base_class else {}
        self.like = self._base or self._nearest_kind()
        self._lr_range = _around(self.defaults.get(self._rate or ""), self.like)

    def _built(self, **more: Any) -> Any:
        with leaving_no_trace():
            return for_model(self._cls, torch.nn.Linear(3, 3, bias=False), self._arguments | more)

    def _inherited_defaults(self, options: dict[str, Any]) -> dict[str, Any]:
        """Those of a base class, as far as it passes them on, and doesn't set them itself."""
        found: dict[str, Any] = {self._rate or "lr": rate} if (rate := default_lr(self._cls)) is not None else {}
        for name in [name for name in self._known if name not in options | found]:
            with suppress(Exception):
                value = self._built().defaults[name]
                other = _another(value)
                if _numbers({"": as_json(value)}) and self._built(**{name: other}).defaults[name] == other:
                    found[name] = as_json(value)
        return found

    def has(self, trait: Callable[..., bool], *more: str) -> bool:
        """One that can't step on a small matrix counts as AdamW does. Its trials will show any fault."""
        try:
            return trait(self._cls, self._quiet, *more)
        except Exception:
            return False

    def _nearest_kind(self) -> str:
        if "lr_preconditioner" in self._known:
            return "kron"
        if needs_use_muon(self._cls):
            return "muon"
        if self.has(traits.follows_the_gradients_size):
            return "sgd"
        if self.has(traits.takes_signs):
            return "lion"
        if self.has(traits.mixes_entries):
            has_betas_alone = "second moment" in map(meaning, self.numbers) and "momentum" not in self.numbers
            return "soap" if has_betas_alone else "muon"
        return "adamw"

    def _axis(self, name: str, default: float) -> Axis | None:
        meant, usual = meaning(name), OPTIMIZERS[self.like].space
        alike = usual[other] if (other := counterpart(name, usual)) else None
        if name == name_beside_muon("lr", [name]):
            return OPTIMIZERS["adamw"].lr_axis
        if meant == "lr":  # Beside the learning rate, it is something else.
            return None
        if _RATE_OF_A_ROLE.fullmatch(name) and default > 0 and name not in self._of_base:
            return Axis.spanning(default / 30, default * 30, 2, "log")
        if meant == "weight decay":
            if OPTIMIZERS[self.like].kind == "sgd" or self.has(traits.adds_decay_to_the_gradient, name):
                return spaces.L2_PENALTY
            decay = alike if alike and alike != spaces.L2_PENALTY else spaces.DECOUPLED_DECAY
            factor = self._lr_range[1] / OPTIMIZERS[self.like].lr_range[1]
            is_moved = factor != 1 and self.has(traits.decays_by_the_rate, name)
            return spaces.beside_rates(decay, factor) if is_moved else decay
        if name.partition(".")[0] in self._of_base:
            return usual.get(name)
        if meant in _USUAL_AXES:
            is_average = (0.9 if name in spaces.AMBIGUOUS else 0) <= default < 1
            return (alike or _USUAL_AXES[meant]) if is_average else None
        return spaces.SECOND_MOMENT if _OTHER_AVERAGES.fullmatch(name) and 0.5 <= default < 1 else alike

    def _takes_role_rates(self) -> bool:
        """Where it takes no groups, it is built once for each, but only one optimizer can have the closure."""
        if not self._rate or takes_model(self._cls) or OPTIMIZERS[self.like].has_one_rate:
            return False
        try:
            needs_closure = convention(self._built(**self._quiet)).call is not Call.GRADIENT
        except Exception:
            return True
        return not needs_closure or reads_from_groups(self._cls, self._quiet, {rate_name(self._cls) or "lr": 2e-3})

    def space(self, declared: Space) -> Space:
        """What it declares replaces what its arguments suggest, but not what it inherits."""
        record = OPTIMIZERS[self.like]
        inherited = record.space if self._base else {}
        found = {name: axis for name, axis in record.space.items() if axis.scale is None and name in self.defaults}
        found |= {name: axis for name, default in self.numbers.items() if (axis := self._axis(name, default))}
        names = [name for name in found if name in inherited or not declared]
        order = [*record.space, None]  # Its kind's, so that a copy of that gets the very same search.
        names.sort(key=lambda name: order.index(counterpart(name, record.space)))
        rates = replace(record, lr_range=self._lr_range).lr_axis
        space = {self._rate: rates} if self._rate else {}
        space |= {name: found[name] for name in names if name.partition(".")[0] not in declared}
        return space | (ROLE_RATES if self._takes_role_rates() else {}) | declared


def _declared_space(cls: Any, known: Known, place: Place) -> Space:
    """Its `search_space`, read as a suite's `tune` is. A fraction stays one when its range is widened."""
    declared, place = getattr(cls, "search_space", None) or {}, replace(place, key="its search_space")
    try:
        text = json.dumps(declared).replace("Infinity", "inf")
    except (TypeError, ValueError):
        text = ""
    if not text.startswith("{"):
        raise place.error('expected a dict in the form of `tune`, such as {"momentum": {"linear": [0.5, 0.99]}}')
    for name, pair in declared.items():
        if isinstance(pair, tuple) and len(pair) == 2 and any(isinstance(end, float) for end in pair):
            ways = f'{{"linear": {list(pair)}}} or "log" for a range, or {list(pair)} for just those two values'
            raise place.error(f"{name}: {pair} could mean two things; write {ways}")
    tunable = known | element_options(known) | dict.fromkeys(ROLE_RATES, Option(NonNegative, ...))
    try:
        nodes = respelled(parse(text, place.file)[0].mapping(), list(tunable), "option")
        axes = {name: read_axis(name, node, tunable) for name, node in nodes.items()}
    except SuiteError as error:
        raise place.error(str(error).removeprefix(f"{place.file}:1: ")) from None
    fractions = [name for name, axis in axes.items() if axis.scale and (magnitude(axis.values[-1]) or 0) <= 1]
    return axes | {name: replace(axes[name], limits=(1.0,)) for name in fractions if meaning(name) != "lr"}


def profile_of(name: str, cls: Any, known: Known, options: dict[str, Any], place: Place) -> Profile:
    """`options` are the fixed ones, with the constructor's plain defaults."""
    if name in OPTIMIZERS:
        defaults = ({"lr": rate} if (rate := default_lr(cls)) else {}) | dict.fromkeys(ROLE_RATES, 1.0)
        return Profile(OPTIMIZERS[name].kind, whole_space(name), defaults, list(_numbers(options)))
    declared, guest = _declared_space(cls, known, place), _Guest(cls, known, options)
    defaults = guest.defaults | dict.fromkeys(ROLE_RATES, 1.0)
    kind, space = OPTIMIZERS[guest.like].kind, guest.space(declared)
    numbers = list(_numbers({name: as_json(option.declared) for name, option in known.items()} | guest.defaults))
    return Profile(kind, space, defaults, numbers, guest.has(traits.multiplies_in_bfloat16), list(declared))
