"""What kind of optimizer a class is, by a few of its steps on one small matrix."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from psgd_bench.runners.optimizers.calling import leaving_no_trace, take_step
from psgd_bench.runners.optimizers.conventions import convention, for_model, rate_name

Options = Mapping[str, Any]
# Some begin as plain SGD or Adam, for up to ten steps.
_STEPS = 12
_SHAPE = (6, 5)
_LARGER = 1e3
_DECAY = 0.01


def _last_update(cls: Any, options: Options, scale: float = 1.0, shuffles: bool = False) -> Tensor:
    """Under noisy gradients of that scale. With `shuffles`, the entries change places, and then change back."""
    with leaving_no_trace():
        count = _SHAPE[0] * _SHAPE[1]
        targets, shuffled = torch.randn(_STEPS, count, dtype=torch.float64), torch.randperm(count)
        order = shuffled if shuffles else torch.arange(count)
        model = nn.ParameterList([torch.ones(_SHAPE, dtype=torch.float64)])
        optimizer = for_model(cls, model, options)
        way = convention(optimizer)
        getattr(optimizer, "train", lambda: None)()
        for target in targets:

            @torch.enable_grad()
            def loss(target: Tensor = target) -> Tensor:
                model.zero_grad()
                return scale * (model[0].flatten() - 1 - target[order]).square().sum()

            def backward() -> Tensor:
                (value := loss()).backward(create_graph=way.needs_graph)
                return value

            before = model[0].detach().clone()
            take_step(optimizer, way.call, backward, loss)
        return (model[0].detach() - before).flatten()[order.argsort()]


def follows_the_gradients_size(cls: Any, options: Options) -> bool:
    """As SGD does, and Adam doesn't."""
    usual, small = (_last_update(cls, options, scale).norm() for scale in (1.0, 1 / _LARGER))
    return bool(usual > 30 * small)


def takes_signs(cls: Any, options: Options) -> bool:
    """Whether every entry moves equally far, as with Lion."""
    sizes = _last_update(cls, options).abs()
    return bool(sizes.min() > 0.99 * sizes.max())


def mixes_entries(cls: Any, options: Options) -> bool:
    """Whether it treats a matrix as one, as Muon and SOAP do."""
    plain, shuffled = (_last_update(cls, options, shuffles=shuffles) for shuffles in (False, True))
    return bool((plain - shuffled).norm() > 0.05 * plain.norm())


class _Products(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.dtypes: set[torch.dtype] = set()

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and getattr(function, "__name__", "").strip("_").endswith(("mm", "matmul")):
            self.dtypes.add(result.dtype)
        return result


def multiplies_in_bfloat16(cls: Any, options: Options) -> bool:
    with _Products() as products:
        _last_update(cls, options)
    return torch.bfloat16 in products.dtypes


def _effect_of_decay(cls: Any, options: Options, name: str, scale: float = 1.0) -> Tensor:
    """What the decay of that name takes off the last update."""
    without, with_it = (_last_update(cls, {**options, name: decay}, scale) for decay in (0.0, _DECAY))
    return without - with_it


def adds_decay_to_the_gradient(cls: Any, options: Options, name: str) -> bool:
    """Whether large gradients drown the decay of that name. A decoupled one acts alike beside any."""
    usual, drowned = (_effect_of_decay(cls, options, name, scale).norm() for scale in (1.0, _LARGER))
    return bool(usual > 30 * drowned)


def decays_by_the_rate(cls: Any, options: Options, name: str) -> bool:
    """Whether a step takes about lr·decay off the weights, as AdamW's does, and Prodigy's doesn't."""
    rate = options[rate_name(cls) or "lr"]
    return bool(0.3 < _effect_of_decay(cls, options, name).mean() / (rate * _DECAY) < 3)
