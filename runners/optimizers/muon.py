"""torch's Muon, completed with AdamW for the parameters that it can't take."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


class Muon(torch.optim.Optimizer):
    """Muon on matrices and on convolutions flattened to matrices, and AdamW on the rest.

    Muon's update is scaled to AdamW's RMS, so that one learning rate serves both.
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        weight_decay: float = 0.0,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adjust_lr_fn: str = "match_rms_adamw",
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        params = list(params)
        super().__init__(params, {"lr": lr})
        self._matrices = [(p, p.detach().view(len(p), -1)) for p in params if p.ndim >= 2]
        self.parts: list[torch.optim.Optimizer] = []
        if self._matrices:
            options: dict[str, Any] = {"nesterov": nesterov, "ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
            self.parts.append(
                torch.optim.Muon([view for _, view in self._matrices], lr, weight_decay, momentum, **options)
            )
        if rest := [p for p in params if p.ndim < 2]:
            self.parts.append(torch.optim.AdamW(rest, lr, betas, weight_decay=weight_decay))

    def step(self) -> None:  # type: ignore[override]
        for param, view in self._matrices:
            view.grad = None if param.grad is None else param.grad.reshape(view.shape)
        for part in self.parts:
            part.param_groups[0]["lr"] = self.param_groups[0]["lr"]
            part.step()

    def state_dict(self) -> dict[str, Any]:
        return {"state": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, saved in zip(self.parts, state_dict["state"]):
            part.load_state_dict(saved)
