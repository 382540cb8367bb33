"""The rule that carries an optimizer's settings from one size of a problem to another. docs/method.md states it."""

from dataclasses import dataclass

from psgd_bench.results.storage.records import OF_GROUP, group_setting
from psgd_bench.runners.optimizers.spaces import meaning

_EMBEDDING, _HEAD = (group_setting("lr_scale", [role]) for role in ("embedding", "head"))
# From Bjorck et al., arXiv:2409.19913.
_DATA_POWER = 0.32


@dataclass(frozen=True)
class Size:
    """Of a training run; or, as ratios, of one against another. `width` is the fan-in of the hidden matrices."""

    width: float = 1.0
    batch: float = 1.0
    steps: float = 1.0

    def __truediv__(self, other: "Size") -> "Size":
        return Size(self.width / other.width, self.batch / other.batch, self.steps / other.steps)


@dataclass(frozen=True)
class Rule:
    """rate ∝ width^−a · batch^b · (batch·steps)^−c, and rate·decay·steps ∝ 1/width for a decoupled decay.

    An L2 penalty stays as it is. Depth changes nothing, so on a ladder of depths the brief search does all the work.
    """

    a: float
    b: float
    c: float = _DATA_POWER
    is_decoupled: bool = True

    def factor(self, name: str, ratio: Size) -> float:
        """On that setting. The embedding's own rate doesn't change with the width, and the head's falls as 1/width."""
        rate = ratio.width**-self.a * ratio.batch**self.b * (ratio.batch * ratio.steps) ** -self.c
        meant = meaning(name.partition(OF_GROUP)[0])
        if meant == "weight decay" and self.is_decoupled:
            return 1 / (rate * ratio.steps * ratio.width)
        of_roles = {_EMBEDDING: ratio.width**self.a, _HEAD: ratio.width ** (self.a - 1)} if self.a else {}
        return rate if meant == "lr" else of_roles.get(name, 1.0)


# Each power of the width keeps an update's spectral norm the same. With entries of a given size, that grows as the
# width for an update of low rank, and as its root for a whitened one.
_ENTRYWISE, _WHITENING = Rule(1, 0.5), Rule(0.5, 0.5)
_OWN_STEP = Rule(0, 0, 0)
_BY_KIND = {"adamw": _ENTRYWISE, "lion": _ENTRYWISE, "sgd": Rule(0, 1, is_decoupled=False)}
_BY_NAME = {"prodigy": _OWN_STEP, "lbfgs": _OWN_STEP, "apollo": Rule(0, 0, 0, is_decoupled=False)}
_BY_NAME |= dict.fromkeys(("adam", "rmsprop"), Rule(1, 0.5, is_decoupled=False)) | {"lra_whiten": _ENTRYWISE}


def rule_of(name: str, kind: str, criterion: str | None) -> Rule:
    """A user's optimizer has the kind of the built-in one that it behaves like."""
    if criterion not in (None, "whitening"):
        return _OWN_STEP
    return _BY_NAME.get(name) or _BY_KIND.get(kind, _WHITENING)
