"""torch's Muon, completed with AdamW for the parameters that its authors leave to that."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from psgd_bench.runners.optimizers.precision import in_fastest_precision
from psgd_bench.runners.optimizers.routing import as_matrices, orthogonalised


class Muon(torch.optim.Optimizer):
    """Muon on hidden matrices and on convolutions flattened to matrices, and AdamW on the rest.

    Muon's update is scaled to AdamW's RMS, so that one learning rate serves both. `build_optimizer` supplies
    `parameter_roles`, where the first convolution and the other kernels stand apart from the hidden parameters.
    """

    _tells_kernels = True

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
        are_kernels = orthogonalised(parameter_roles)
        # Each such parameter, the same as a stack of matrices, and the members of that.
        self._stacks: list[tuple[Tensor, Tensor, tuple[Tensor, ...]]] = []
        self.parts: list[torch.optim.Optimizer] = []
        self._group_of_part: list[int] = []
        for index, group in enumerate(self.param_groups):
            shared = {"lr": group["lr"], "weight_decay": group["weight_decay"]}
            stacks = [(p, as_matrices(p.detach(), are_kernels[p])) for p in group["params"] if p in are_kernels]
            if members := [(p, stack, stack.unbind()) for p, stack in stacks]:
                own = {name: group[name] for name in of_muon}
                self.parts.append(torch.optim.Muon([x for *_, matrices in members for x in matrices], **shared, **own))
                self._stacks += members
            if rest := [p for p in group["params"] if p not in are_kernels]:
                self.parts.append(torch.optim.AdamW(rest, betas=group["betas"], **shared))
            self._group_of_part += [index] * (bool(members) + bool(rest))

    @torch.no_grad()
    def _refreshed_copies(self) -> list[tuple[Tensor, Tensor]]:
        """Some layouts, such as channels_last, have no view as matrices."""
        return [(p, stack.view(p.shape).copy_(p)) for p, stack, _ in self._stacks if stack.data_ptr() != p.data_ptr()]

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        returned = torch.enable_grad()(closure)() if closure else None
        copies = self._refreshed_copies()
        for param, stack, matrices in self._stacks:
            gradients = [None] * len(stack) if param.grad is None else param.grad.reshape(stack.shape)
            for matrix, gradient in zip(matrices, gradients):
                matrix.grad = gradient
        for part, index in zip(self.parts, self._group_of_part):
            part.param_groups[0]["lr"] = self.param_groups[index]["lr"]
            with in_fastest_precision(part) if isinstance(part, torch.optim.Muon) else nullcontext():
                part.step()
        for param, copy in copies:
            param.copy_(copy)
        return returned

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict({"state": {}, "param_groups": state_dict["param_groups"]})
        for part, saved in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict(saved)
        self._refreshed_copies()
