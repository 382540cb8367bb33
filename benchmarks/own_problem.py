"""A problem as a user would write it, for `benchmarks.answer`. No list of starts was learned on a model of its kind."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from psgd_bench.suites import Problem

WIDTH, CONTEXT, BATCH_SIZE, HEADS = 32, 32, 16, 2
HELD_OUT_WINDOWS = 128


class Model(nn.Module):
    """One layer of attention and a gated MLP, with torch's own initialisation."""

    def __init__(self, alphabet: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(alphabet, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.qkv, self.mix = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 6 * WIDTH), nn.Linear(3 * WIDTH, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(3))
        self.head = nn.Linear(WIDTH, alphabet)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.positions.weight
        q, k, v = self.qkv(self.norms[0](x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        x = x + self.down(functional.glu(self.up(self.norms[1](x))))
        return self.head(self.norms[2](x))


class NextCharacter(Problem):
    stackable = True

    def __init__(self, text: str) -> None:
        characters = torch.frombuffer(bytearray(Path(text).read_bytes()), dtype=torch.uint8)
        self.alphabet, tokens = characters.unique(return_inverse=True)
        self.windows, held_out = (part.unfold(0, CONTEXT + 1, 1) for part in tokens.split(len(tokens) * 9 // 10))
        self.held_out = held_out[:: len(held_out) // HELD_OUT_WINDOWS]

    def model(self) -> nn.Module:
        return Model(len(self.alphabet))

    def batch(self, step: int, generator: torch.Generator) -> tuple[Tensor]:
        return (self.windows[torch.randint(len(self.windows), (BATCH_SIZE,), generator=generator)],)

    def loss(self, model: nn.Module, batch: tuple[Tensor]) -> Tensor:
        return functional.cross_entropy(model(batch[0][:, :-1]).flatten(0, 1), batch[0][:, 1:].flatten())

    def evaluate(self, model: nn.Module) -> dict[str, Tensor]:
        return {"val_loss": self.loss(model, (self.place(self.held_out),))}
