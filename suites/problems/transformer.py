"""The pre-norm transformer that GPT and ViT share."""

import torch
from torch import Tensor, nn
from torch.nn import functional

# Beside torch's default linear layers, this trains better than 0.02 or 1, with AdamW and with PSGD.
EMBEDDING_STD = 0.2


class _Layer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, causal: bool) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        hidden = [nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)]
        self.mlp = nn.Sequential(nn.LayerNorm(width), *hidden, nn.Dropout(dropout))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (part.transpose(1, 2) for part in self.qkv(x).unflatten(2, (3, self.heads, -1)).unbind(2))
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=self.causal)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """Learned positions, the layers and a final norm: (N, length, width) → (N, length, width)."""

    def __init__(self, length: int, layers: int, width: int, heads: int, dropout: float, causal: bool) -> None:
        super().__init__()
        self.positions = nn.Parameter(EMBEDDING_STD * torch.randn(length, width))
        stack = [_Layer(width, heads, dropout, causal) for _ in range(layers)]
        self.layers = nn.Sequential(*stack, nn.LayerNorm(width))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x + self.positions)


def check_heads(width: int, heads: int) -> None:
    if width % heads:
        raise ValueError(f"width {width} must be a multiple of heads, which is {heads}")
