"""Factors on the groups' learning rates that outlast whatever a training loop writes there."""

from typing import Any

# Not `lr_scale`: loops written after timm's multiply by that themselves.
_FACTOR = "lr_factor"


def keep_factors(optimizer: Any, rate: float | None) -> None:
    """Every group shows `rate` from now on. How far it was from that becomes a factor, which acts within a step."""
    groups = [group for group in getattr(optimizer, "param_groups", []) if group.get("lr") is not None]
    if not rate or all(group["lr"] == rate for group in groups):
        return
    for group in groups:
        group.update({_FACTOR: float(group["lr"] / rate), "lr": rate})
    cls = type(optimizer)

    def step(self: Any, *arguments: Any, **options: Any) -> Any:
        scaled = [group for group in self.param_groups if group.get(_FACTOR, 1) != 1]
        rates = [(group, group["lr"], group["lr"] * group[_FACTOR]) for group in scaled]
        for group, _, acting in rates:
            group["lr"] = acting
        try:
            return cls.step(self, *arguments, **options)
        finally:
            for group, shown, acting in rates:  # An optimizer may set its own rate.
                group["lr"] = shown if group["lr"] is acting or not group[_FACTOR] else group["lr"] / group[_FACTOR]

    step.__wrapped__ = cls.step  # type: ignore[attr-defined]
    step.hooked = True  # type: ignore[attr-defined]  # Or torch would wrap it, and run the step's hooks twice.
    # A subclass, as a copy of an optimizer keeps neither hooks nor attributes.
    optimizer.__class__ = type(cls.__name__, (cls,), {"step": step, "__module__": cls.__module__})
