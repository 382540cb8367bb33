"""Several optimizers, each for its own parameters, as one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from psgd_bench.runners.optimizers.calling import Call
from psgd_bench.runners.optimizers.conventions import convention


def rate_places(optimizer: Any) -> list[tuple[dict[str, Any], str]]:
    """Where a schedule writes."""
    in_groups = [(group, "lr") for group in getattr(optimizer, "param_groups", [])]
    places = in_groups or [(vars(optimizer), name) for name in ("lr_params", "lr", "learning_rate")]
    return [(holder, key) for holder, key in places if holder.get(key) is not None]


class Combined(torch.optim.Optimizer):
    """Its `param_groups` are those of its parts, so a scheduler reaches them all.

    At most one part, the `leader`, needs a closure. The others step on the step's first gradient, which costs a
    second backward pass if the leader takes its own gradient from the loss.
    """

    def __init__(self, parts: Sequence[tuple[Any, list[Tensor]]]) -> None:
        self.parts = [part for part, _ in parts]
        leaders = [part for part in self.parts if convention(part).call is not Call.GRADIENT]
        if len(leaders) > 1:
            names = " and ".join(type(part).__name__ for part in leaders[:2])
            cause = f"its groups or rates by role would need both {names}"
            raise ValueError(f"{cause}, and only one optimizer of a trial can use a closure")
        self.leader = leaders[0] if leaders else None
        self._params = [p for _, params in parts for p in params]
        self.followers_params = [p for part, params in parts if part is not self.leader for p in params]
        self._params_of_parts = [params for _, params in parts]
        # A group, for each part that keeps its rate in an attribute; and that part and attribute.
        self._stand_ins: list[tuple[dict[str, Any], Any, str]] = []
        super().__init__(self._params, {})
        self._share_groups()

    def __getstate__(self) -> dict[str, Any]:
        """torch's own would leave the parts out of a copy."""
        own = ("parts", "leader", "_params", "followers_params", "_params_of_parts", "_stand_ins")
        return super().__getstate__() | {name: getattr(self, name) for name in own}

    def _share_groups(self) -> None:
        self.param_groups = [group for part in self.parts for group in getattr(part, "param_groups", [])]
        self.param_groups += [group for group, _, _ in self._stand_ins]

    def give_every_part_a_group(self) -> None:
        """For a user's loop, whose schedule would otherwise miss the parts that have no groups."""
        for part, params in zip(self.parts, self._params_of_parts):
            for holder, key in rate_places(part) if not getattr(part, "param_groups", None) else []:
                self._stand_ins.append(({"params": params, "lr": holder[key]}, part, key))
        self._share_groups()

    def _also_for_followers(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        params = self.followers_params
        has_gradient = convention(self.leader).call is Call.GRADIENT_AND_CLOSURE
        first = [p.grad for p in params] if has_gradient else []

        def evaluate() -> Any:
            for p in params:
                p.grad = None
            with torch.enable_grad():
                returned = closure()
            if not first:
                loss = returned[0] if isinstance(returned, tuple | list) else returned
                if loss.requires_grad and all(p.grad is None for p in self._params):
                    loss.backward(inputs=params, retain_graph=True)
                first.extend(p.grad for p in params)
            for p, gradient in zip(params, first):
                p.grad = gradient
            return returned

        if not has_gradient:
            self.zero_grad()
        return evaluate

    def step(self, closure: Callable[[], Any] | None = None, **given: Any) -> Any:
        returned = None
        for group, part, key in self._stand_ins:
            setattr(part, key, group["lr"])
        if self.leader is not None:
            returned = self.leader.step(self._also_for_followers(closure)) if closure else self.leader.step(**given)
        elif closure is not None:
            with torch.enable_grad():
                returned = closure()
        for part in self.parts:
            if part is not self.leader:
                part.step()
        return returned

    def zero_grad(self, set_to_none: bool = True) -> None:
        for p in self._params:
            p.grad = None if set_to_none or p.grad is None else torch.zeros_like(p.grad)

    def train(self) -> None:
        """For schedule-free parts, which hold other weights for evaluation."""
        for part in self.parts:
            getattr(part, "train", lambda: None)()

    def eval(self) -> None:
        for part in self.parts:
            getattr(part, "eval", lambda: None)()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, saved in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict(saved)
        self._share_groups()


def parts_of(optimizer: Any) -> list[Any]:
    return optimizer.parts if isinstance(optimizer, Combined) else [optimizer]
