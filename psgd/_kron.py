"""`Kron`: Kronecker whitening with torch's argument names, and defaults for training. docs/kron.md shows its use."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from psgd._embeddings import embeddings_of
from psgd._execution.saving import State
from psgd._execution.tiles import embedding_flags
from psgd._preconditioners.noise import toss
from psgd._step.accelerated import KronWhitening
from psgd._step.base import Params
from psgd._step.documentation import explains_arguments
from psgd._step.options import PSGD_RULES, Probability, Rule

# By default every step fits Q at first. Then the probability is this many steps over the age, down to a floor.
_ALWAYS_FITS, _LEAST_PROBABILITY = 30, 0.1
_ROLES = ("embedding", "head", "norm", "bias", "hidden")
_IS_PROBABILITY, _PROBABILITY = PSGD_RULES["preconditioner_update_probability"]


def _corrections(roles: Mapping[str, Iterable[Tensor]], params: list[Tensor]) -> dict[int, str]:
    """By a parameter's id, its role if that is "embedding" or "hidden"."""
    if not isinstance(roles, Mapping):
        raise ValueError(f'parameter_roles is a dict, as {{"embedding": [table.weight]}}, not a {type(roles).__name__}')
    if unknown := [role for role in roles if role not in _ROLES]:
        raise ValueError(f"parameter_roles takes {', '.join(_ROLES)}, got {unknown[0]!r}")
    known = set(map(id, params))
    role_of: dict[int, str] = {}
    for role in ("embedding", "hidden"):
        for param in [listed] if isinstance(listed := roles.get(role, ()), Tensor) else listed:
            if id(param) not in known:
                given = "another tensor" if isinstance(param, Tensor) else f"a {type(param).__name__}"
                raise ValueError(f"parameter_roles[{role!r}] must be among the optimizer's parameters, but has {given}")
            if role_of.setdefault(id(param), role) != role:
                raise ValueError("parameter_roles lists one parameter as both 'embedding' and 'hidden'")
    return role_of


@explains_arguments
class Kron(KronWhitening):
    """Whitens each tensor's momentum with Q = Q₁ ⊗ … ⊗ Q_k, a factor for each axis. Use it in place of AdamW.

    p ← (1 − lr·weight_decay)·p − lr·d, where d is QᴴQ·m scaled to an RMS of 1. So `lr` is near AdamW's.
    `momentum` stands for AdamW's first beta, and Q for its second beta and `eps`.

    Embeddings are the parameters of `nn.Embedding` and `nn.EmbeddingBag`, even if a head shares them, and bare
    parameters whose names end as `pos_embed`, `cls_token` and `W_pos` do. A group that is added later names its own,
    with a flag for each parameter: `{"params": [table.weight], "is_embedding": [True]}`.

    Args:
        params: the model, so that its embeddings are treated as such; or parameters, or groups of them.
        momentum: the β of the gradients' running average, which is what it whitens. 0 needs `whiten_grad=True`.
        lr_preconditioner: the normalised rate at which Q is fitted. At 1, a fit is a full step. The default suits
            rare fits. It leaves noise in Q, which costs most where a layer's inputs have a low rank, so lower it if
            you fit more often.
        preconditioner_update_probability: the share of steps that fit Q, or a function of the step that gives it.
            None is 1 for 30 steps, and then 30/steps, down to 0.1. That count starts again for the whole group when
            one of its parameters is first stepped, or has its state deleted.
        grad_clip_max_amp: the limit on each update's RMS, in units of `lr`. Over 1 needs `normalize=False`.
        grad_clip_max_element: the limit on each entry of an update, in units of `lr`.
        normalize: also lengthen a short update, at most tenfold, to an RMS of 1 or any lower `grad_clip_max_amp`.
            `lr` is then the size of a step.
        coast: bring each row, column or expert to rest when its own gradient stops, apart from weight decay.
            Smaller parts move with their neighbours, as a masked entry or one row of a stacked expert does.
        embedding_lr_scale: the factor on `lr` for embeddings, and so on their weight decay too. Short runs of small
            models often gain from a larger one. Embeddings also get diagonal factors of Q.
        parameter_roles: names embeddings, as `{"embedding": [table.weight]}`, besides any that are found in the model.
            One that is found by mistake goes under "hidden". The roles head, norm and bias change nothing, since
            those parameters gained nothing from other treatment.
        block_size: cut every axis into pieces of this length. Each block has its own Q, and is stepped and clipped
            as if it were a parameter, so an embedding gets more state from this. "auto" cuts only an axis whose dense
            factor would be longer than 1,024, and None cuts nothing.
        master_weights: keep float32 copies of half-precision parameters, so that small steps add up. Without them,
            a step under 0.2% of a bfloat16 weight is lost.
        dQ: the geometry in which Q is fitted: one of `psgd.geometries()`. QUAD needs no rotation, so its fit is cheap
            on a long side.
        shard: under DistributedDataParallel, share the work and the state out among the ranks. One rank steps all
            of a parameter, as under FSDP2, and holds it and its gradient whole while it does. So a parameter that is
            most of a model can't be balanced. Leave it off under ZeroRedundancyOptimizer, which makes an optimizer on
            each rank, with its own first scale of Q.
        compile: run the step as compiled kernels. `help(psgd.Kron.compile)` says when it compiles again.
        capturable: make a step that a CUDA graph can capture. `help(psgd.Kron.capturable)` has its limits.
        seed: of the optimizer's own noise. None is 0, so that one process steps as many would.
    """

    _embeds_by_lookup = True
    _scheduled = (*KronWhitening._scheduled, "grad_clip_max_element", "embedding_lr_scale")
    _rules: ClassVar[dict[str, Rule]] = PSGD_RULES | {
        "preconditioner_update_probability": (lambda x: x is None or _IS_PROBABILITY(x), f"None, {_PROBABILITY}")
    }

    def __init__(
        self,
        params: nn.Module | Params,
        lr: float = 0.001,
        *,
        momentum: float = 0.85,
        nesterov: bool = True,
        weight_decay: float = 0.0,
        embedding_lr_scale: float = 3.0,
        parameter_roles: Mapping[str, Iterable[Tensor]] | None = None,
        lr_preconditioner: float = 0.7,
        preconditioner_update_probability: Probability | None = None,
        whiten_grad: bool = False,
        normalize: bool = True,
        grad_clip_max_amp: float = 1.0,
        grad_clip_max_element: float = 4.0,
        coast: bool = True,
        merge_dims: bool | Literal["auto"] = "auto",
        block_size: int | Literal["auto"] | None = "auto",
        preconditioner_max_size: float = math.inf,
        preconditioner_max_skew: float = 10.0,
        preconditioner_init_scale: float | None = None,
        preconditioner_dtype: torch.dtype | None = None,
        master_weights: bool = True,
        betaL: float = 0.0,
        damping: float = 1e-9,
        dQ: str = "QUAD",
        update_preconditioner_first: bool = True,
        shard: bool = False,
        compile: bool = False,
        capturable: bool = False,
        seed: int | None = None,
    ) -> None:
        arguments: dict[str, Any] = locals() | {"grad_clip_max_amps": None, "is_embedding": (), "seed": seed or 0}
        roles, found = arguments.pop("parameter_roles"), []
        if isinstance(params, nn.Module):
            arguments["params"], found = params.parameters(), embeddings_of(params)
        super().__init__(arguments, default_lr=0.001)
        self._mark_embeddings(found, {} if roles is None else roles)

    def _mark_embeddings(self, found: list[Tensor], roles: Mapping[str, Iterable[Tensor]]) -> None:
        """In their own groups, so that a loop which assigns `lr`, and a saved state, see the groups that were given."""
        role_of = dict.fromkeys(map(id, found), "embedding") | _corrections(roles, self._parameters())
        for group in self.param_groups:
            own = zip(group["params"], embedding_flags(group))
            flags = tuple(role_of[id(p)] == "embedding" if id(p) in role_of else flag for p, flag in own)
            group["is_embedding"] = flags if any(flags) else ()

    def _fits_at(self, group: State, step: Any) -> Any:
        if group["preconditioner_update_probability"] is not None:
            return super()._fits_at(group, step)
        # The age is that of the newest preconditioner, so one that is added or reset later gets its early fits too.
        starts = [state["first_step"] for p in group["params"] if "first_step" in (state := self.state.get(p, {}))]
        age = step - max(starts) if starts else 0
        chance = toss(age, 0)
        return (chance * age < _ALWAYS_FITS) | (chance < _LEAST_PROBABILITY)
