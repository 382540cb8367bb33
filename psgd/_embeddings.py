"""Which of a model's parameters are tables of embeddings."""

import re

from torch import Tensor, nn

# Positions and class tokens are often bare parameters, so only their names tell.
_BARE_TABLE = re.compile(r"(^|_)(pos|positions?|positional|emb|embed\w*|tokens?|cls|wpe|wte)($|_)", re.IGNORECASE)


def embeddings_of(model: nn.Module) -> list[Tensor]:
    """Those whose rows are looked up or added. A layer that embeds patches multiplies by its weight, as any other."""
    return [
        param
        for layer in model.modules()
        for name, param in layer.named_parameters(recurse=False)
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) or (_BARE_TABLE.search(name) and "bias" not in name)
    ]
