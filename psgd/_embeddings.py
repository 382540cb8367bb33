"""Which of a model's parameters are tables of embeddings."""

import re

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

# Positions and class tokens are often bare parameters, so only the ends of their names tell.
_BARE_TABLE = re.compile(
    r"(^|_)(pos|position(s|al)?|emb(ed|edding)?s?|tokens?|cls|wpe|wte)(_table|_weights?|_enc(oding)?s?)?[_\d]*$", re.I
)


def embeddings_of(model: nn.Module) -> list[Tensor]:
    """Those whose rows are looked up or added. A layer that embeds patches multiplies by its weight, as any other."""
    tables: list[Tensor] = []
    for layer in model.modules():
        scripted_from = getattr(layer, "original_name", None)  # TorchScript keeps only the type's name.
        looks_up = isinstance(layer, nn.Embedding | nn.EmbeddingBag) or scripted_from in ("Embedding", "EmbeddingBag")
        tables += [
            param for name, param in layer.named_parameters(recurse=False) if looks_up or _BARE_TABLE.search(name)
        ]
        if looks_up and is_parametrized(layer, "weight"):
            tables += layer.get_submodule("parametrizations.weight").parameters(recurse=False)
    return tables
