"""The running average of the weights, which a recipe may have evaluated in their place.

It reaches back about 1/(1 − β) steps, so it lags in a run that isn't several times as long. For a schedule-free
optimizer it averages the training weights, and replaces that optimizer's own weights for evaluation. It counts neither
in a trial's seconds nor in the optimizer's state.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

_Tensors = Mapping[str, Tensor]


def averaged_names(model: nn.Module) -> list[str]:
    """What is trained, and the statistics that BatchNorm gathers. Other buffers may be masks, caches or counts."""
    norms = [x for x in model.modules() if x.training and getattr(x, "track_running_stats", False)]
    statistics = {x for norm in norms for x in norm.buffers(recurse=False) if x.is_floating_point()}
    trained = [name for name, p in model.named_parameters() if p.requires_grad]
    return trained + [name for name, x in model.named_buffers() if x in statistics]


class Average:
    """a = Σₖ βᵗ⁻ᵏ·wₖ / Σₖ βᵗ⁻ᵏ over the weights wₖ after the steps k = 1 … t, so the untrained ones have no share.

    It is kept in float32 at least, as half precision would round its small moves away. Methods take the live tensors.
    """

    def __init__(self, beta: float, names: list[str]) -> None:
        self._beta, self._names, self._steps = beta, names, 0
        self._means: list[Tensor] = []

    @torch.no_grad()
    def update(self, live: _Tensors) -> None:
        self._steps += 1
        wide = [(x := live[name]).to(torch.promote_types(x.dtype, torch.float32)) for name in self._names]
        if self._steps == 1:
            self._means = [x.detach().clone() for x in wide]
        else:
            share = (1 - self._beta) / (1 - self._beta**self._steps)
            get_ema_multi_avg_fn(1 - share)(self._means, wide, None)

    @torch.no_grad()
    def _put(self, values: list[Tensor], live: _Tensors) -> None:
        for name, value in zip(self._names, values):
            live[name].copy_(value)

    @contextmanager
    def in_force(self, live: _Tensors) -> Iterator[None]:
        kept = [live[name].detach().clone() for name in self._names]
        self._put(self._means, live)
        try:
            yield
        finally:
            self._put(kept, live)

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "means": self._means}

    def load_state_dict(self, saved: dict[str, Any], live: _Tensors) -> None:
        self._steps = saved["steps"]
        self._means = [x.to(live[name].device) for name, x in zip(self._names, saved["means"])]
