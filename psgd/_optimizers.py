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
    """Whitens each tensor's gradient, or its momentum, with Q = Q₁ ⊗ … ⊗ Q_k, a factor for each axis.

    A step costs O(mk(m + k)) for an m × k matrix. `Kron` says more on `block_size`, `shard`, `compile` and
    `capturable`, which work alike here.

    Args:
        betaL: how slowly the estimate L that normalises a fit decays. At 0, each fit is scaled by its own sample.
            Raise it for sparse gradients.
        whiten_grad: True whitens the gradient. False whitens the momentum, and needs `lr` to be divided by about
            √((1 + β)/(1 − β)), or by less for β near 1.
    """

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
    """Fits each tensor's inverse Hessian with Q = Q₁ ⊗ … ⊗ Q_k, a factor for each axis.

    Args:
        lr_preconditioner: the normalised rate at which Q is fitted. At 1, a fit is a full step. Lower it on a very
            ill-conditioned problem.
        exact_hessian_vector_product: True differentiates twice, for which it runs the model uncompiled and with the
            math backend of attention. False takes a finite difference of two gradients. Dropout is then replayed, but
            BatchNorm's running statistics see the batch twice. The difference is sized for the parameters' dtype, so
            keep True under autocast.
    """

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
    """Whitens a group's whole gradient, or its momentum, with Q = (I + UVᵀ)·diag(d). Rank 0 is diagonal.

    A step costs O(nr²) for n parameters at rank r. The limit on the RMS is for the group's whole update, and `coast`
    goes entry by entry. `KronWhiten` says more on `betaL` and `whiten_grad`.
    """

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
    """Fits a group's inverse Hessian with Q = (I + UVᵀ)·diag(d). Rank 0 is diagonal.

    A step costs O(nr²) for n parameters at rank r. `KronNewton` has the limits of both kinds of Hessian-vector product.
    """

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
    """Fits a group's inverse Hessian with a full n × n matrix, for n up to `max_parameters`.

    A fit costs O(n³) in the geometries that rotate, Q0.5EQ1.5 and PRO4P, and O(n²) in the others. QEQ and QUAD4P give
    the same P here. `KronNewton` has the limits of both kinds of Hessian-vector product.
    """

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
