"""The original's five PSGD classes: a criterion and a structure each. docs/psgd.md compares them.

PSGD is due to Xi-Lin Li (arXiv:1512.04202, arXiv:2402.11858). The positional arguments follow his psgd.py.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch

from psgd._algorithm import DEFAULT_CLIPPING
from psgd._execution.layout import DenseLayout, KronLayout, LowRankLayout
from psgd._step.accelerated import KronWhitening
from psgd._step.base import Params
from psgd._step.criteria import Newton, Whitening
from psgd._step.documentation import explains_arguments
from psgd._step.options import Probability

_Constructor = TypeVar("_Constructor", bound=Callable[..., None])


def _also_takes_params(constructor: _Constructor) -> _Constructor:
    """Frameworks pass the parameters as `params=`, which is torch's name for them."""

    @functools.wraps(constructor)
    def construct(self: Any, *arguments: Any, **options: Any) -> None:
        if "params" in options:
            if arguments or "params_with_grad" in options:
                raise TypeError("params and params_with_grad are the same argument; give one")
            options["params_with_grad"] = options.pop("params")
        constructor(self, *arguments, **options)

    return cast(_Constructor, construct)


@explains_arguments
class KronWhiten(KronWhitening):
    """Whitens each tensor's gradient, or its momentum, with Q = Q₁ ⊗ … ⊗ Q_k, a factor for each axis."""

    @_also_takes_params
    def __init__(
        self,
        params_with_grad: Params,
        preconditioner_max_size: float = math.inf,
        preconditioner_max_skew: float = 1.0,
        preconditioner_init_scale: float | None = None,
        lr_params: float = 0.001,
        lr_preconditioner: float = 0.1,
        betaL: float = 0.9,
        damping: float = 1e-9,
        momentum: float = 0.0,
        grad_clip_max_amp: float | tuple[float, float] = DEFAULT_CLIPPING,
        preconditioner_update_probability: Probability = 1.0,
        whiten_grad: bool = True,
        dQ: str = "Q0.5EQ1.5",
        *,
        lr: float | None = None,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        coast: bool = False,
        grad_clip_max_amps: tuple[float, float] | None = None,
        update_preconditioner_first: bool = True,
        preconditioner_dtype: torch.dtype | None = None,
        master_weights: bool = True,
        seed: int | None = None,
        merge_dims: bool | Literal["auto"] = False,
        block_size: int | Literal["auto"] | None = None,
        shard: bool = False,
        compile: bool = False,
        capturable: bool = False,
    ) -> None:
        super().__init__(locals(), default_lr=0.001)


@explains_arguments
class KronNewton(Newton):
    """Fits each tensor's inverse Hessian with Q = Q₁ ⊗ … ⊗ Q_k, a factor for each axis."""

    _layout = KronLayout()

    @_also_takes_params
    def __init__(
        self,
        params_with_grad: Params,
        preconditioner_max_size: float = math.inf,
        preconditioner_max_skew: float = 1.0,
        preconditioner_init_scale: float | None = None,
        lr_params: float = 0.01,
        lr_preconditioner: float = 0.1,
        betaL: float = 0.9,
        damping: float = 1e-9,
        momentum: float = 0.0,
        grad_clip_max_norm: float | None = None,
        preconditioner_update_probability: Probability = 1.0,
        exact_hessian_vector_product: bool = True,
        dQ: str = "Q0.5EQ1.5",
        *,
        lr: float | None = None,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        update_preconditioner_first: bool = True,
        preconditioner_dtype: torch.dtype | None = None,
        master_weights: bool = True,
        seed: int | None = None,
        merge_dims: bool | Literal["auto"] = False,
        block_size: int | Literal["auto"] | None = None,
    ) -> None:
        super().__init__(locals(), default_lr=0.01)


@explains_arguments
class LRAWhiten(Whitening):
    """Whitens a group's whole gradient, or its momentum, with Q = (I + UVᵀ)·diag(d). Rank 0 is diagonal."""

    _layout = LowRankLayout()

    @_also_takes_params
    def __init__(
        self,
        params_with_grad: Params,
        rank_of_approximation: int = 10,
        preconditioner_init_scale: float | None = None,
        lr_params: float = 0.001,
        lr_preconditioner: float = 0.1,
        betaL: float = 0.9,
        damping: float = 1e-9,
        momentum: float = 0.0,
        grad_clip_max_amp: float | tuple[float, float] = DEFAULT_CLIPPING,
        preconditioner_update_probability: Probability = 1.0,
        whiten_grad: bool = True,
        *,
        lr: float | None = None,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        coast: bool = False,
        grad_clip_max_amps: tuple[float, float] | None = None,
        update_preconditioner_first: bool = True,
        preconditioner_dtype: torch.dtype | None = None,
        master_weights: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(locals(), default_lr=0.001)


@explains_arguments
class LRANewton(Newton):
    """Fits a group's inverse Hessian with Q = (I + UVᵀ)·diag(d). Rank 0 is diagonal."""

    _layout = LowRankLayout()

    @_also_takes_params
    def __init__(
        self,
        params_with_grad: Params,
        rank_of_approximation: int = 10,
        preconditioner_init_scale: float | None = None,
        lr_params: float = 0.01,
        lr_preconditioner: float = 0.1,
        betaL: float = 0.9,
        damping: float = 1e-9,
        momentum: float = 0.0,
        grad_clip_max_norm: float | None = None,
        preconditioner_update_probability: Probability = 1.0,
        exact_hessian_vector_product: bool = True,
        *,
        lr: float | None = None,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        update_preconditioner_first: bool = True,
        preconditioner_dtype: torch.dtype | None = None,
        master_weights: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(locals(), default_lr=0.01)


@explains_arguments
class DenseNewton(Newton):
    """Fits a group's inverse Hessian with a full n × n matrix, for n up to `max_parameters`."""

    _layout = DenseLayout()

    @_also_takes_params
    def __init__(
        self,
        params_with_grad: Params,
        preconditioner_init_scale: float | None = None,
        lr_params: float = 0.01,
        lr_preconditioner: float = 0.1,
        betaL: float = 0.9,
        damping: float = 1e-9,
        momentum: float = 0.0,
        grad_clip_max_norm: float | None = None,
        preconditioner_update_probability: Probability = 1.0,
        exact_hessian_vector_product: bool = True,
        dQ: str = "Q0.5EQ1.5",
        *,
        lr: float | None = None,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        max_parameters: float = 10_000,
        update_preconditioner_first: bool = True,
        preconditioner_dtype: torch.dtype | None = None,
        master_weights: bool = True,
        seed: int | None = None,
    ) -> None:
        super().__init__(locals(), default_lr=0.01)
