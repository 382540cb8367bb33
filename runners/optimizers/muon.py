"""torch's Muon, completed with AdamW for the parameters that its authors leave to that."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Muon on hidden matrices and on convolutions flattened to matrices, and AdamW on the rest.

    Muon's update is scaled to AdamW's RMS, so that one learning rate serves both. `build_optimizer` supplies
    `parameter_roles`, with the first convolution among the embeddings.
    """

    _embeds_first_convolution = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str = "match_rms_adamw",
        betas: tuple[float, float] = (0.9, 0.999),
        *,
        parameter_roles: dict[str, list[Tensor]],
    ) -> None:
        of_muon = {"momentum": momentum, "nesterov": nesterov, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "betas": betas, **of_muon})
        matrices = {id(p) for p in self.matrices(parameter_roles)}
        self._views: list[tuple[Tensor, Tensor]] = []
        self.parts: list[torch.optim.Optimizer] = []
        self._group_of_part: list[int] = []
        for index, group in enumerate(self.param_groups):
            shared = {"lr": group["lr"], "weight_decay": group["weight_decay"]}
            if views := [(p, p.detach().view(len(p), -1)) for p in group["params"] if id(p) in matrices]:
                own = {name: group[name] for name in of_muon}
                self.parts.append(torch.optim.Muon([view for _, view in views], **shared, **own))
                self._views += views
            if rest := [p for p in group["params"] if id(p) not in matrices]:
                self.parts.append(torch.optim.AdamW(rest, betas=group["betas"], **shared))
            self._group_of_part += [index] * (bool(views) + bool(rest))

    @staticmethod
    def matrices(parameter_roles: dict[str, list[Tensor]]) -> list[Tensor]:
        """The parameters that are orthogonalised."""
        return [p for p in parameter_roles["hidden"] if p.ndim >= 2]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        returned = torch.enable_grad()(closure)() if closure else None
        for param, view in self._views:
            view.grad = None if param.grad is None else param.grad.reshape(view.shape)
        for part, index in zip(self.parts, self._group_of_part):
            part.param_groups[0]["lr"] = self.param_groups[index]["lr"]
            part.step()
        return returned

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        for part, saved in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict(saved)
