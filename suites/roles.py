"""What each parameter of a model is for."""

import re

from torch import Tensor, nn

ROLES = ("embedding", "head", "norm", "bias", "hidden")
# Positions and class tokens are often bare parameters, so only their names tell.
_BARE_EMBEDDING = re.compile(r"(^|_)(pos|positions?|positional|emb|embed\w*|tokens?|cls|wpe|wte)($|_)", re.IGNORECASE)
_HEAD_NAMES = ("head", "heads", "lm_head", "classifier")


def _head(model: nn.Module) -> nn.Module | None:
    """The last linear layer. One that is called the head wins, as a model may define it before its body."""
    linear = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    named = [(name, module) for name, module in linear if name.partition(".")[0] in _HEAD_NAMES]
    return (named or linear)[-1][1] if linear else None


def _role(path: str, name: str, owner: nn.Module, is_head: bool, param: Tensor) -> str:
    is_vector = nn.parameter.is_lazy(param) or param.ndim <= 1
    if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
        return "embedding"
    if isinstance(owner, nn.LayerNorm | nn.RMSNorm) or (is_vector and "Norm" in type(owner).__name__):
        return "norm"
    if name == "bias" or (is_vector and "bias" in name.split("_")):
        return "bias"
    if is_head:
        return "head"
    # A vision transformer embeds its patches with a linear layer or a convolution.
    return "embedding" if _BARE_EMBEDDING.search(name) or "embed" in path.lower() else "hidden"


def default_roles(model: nn.Module) -> dict[str, str]:
    """By the modules' types. A tied parameter has a role under each of its names."""
    head, modules, roles = _head(model), dict(model.named_modules(remove_duplicate=False)), {}
    for full_name, param in model.named_parameters(remove_duplicate=False):
        # Weight normalisation and its kin move `x.weight` to `x.parametrizations.weight.original`.
        path, _, name = re.sub(r"parametrizations\.(\w+)\.original\d*$", r"\1", full_name).rpartition(".")
        roles[full_name] = _role(path, name, modules[path], modules[path] is head, param)
    return roles
