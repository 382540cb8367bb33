"""Problems for choosing and confirming `Kron`'s defaults, of kinds that the registry lacks."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from psgd_bench.suites import DatasetProblem
from psgd_bench.suites.problems.classification import Classification
from psgd_bench.suites.problems.gpt import GPT


class Llama(DatasetProblem):
    """The Llama of `transformers`, on the characters of a text. The last tenth is held out."""

    def __init__(self, text: str, layers: int, width: int, context: int, batch_size: int) -> None:
        self.layers, self.width, self.context, self.batch_size = layers, width, context, batch_size
        self.alphabet, self.tokens = torch.tensor(list(Path(text).read_bytes())).unique(return_inverse=True)

    def dataset(self, split: str) -> Any:
        windows = self.tokens.unfold(0, self.context, self.context)
        cut = len(windows) * 9 // 10
        rows = {"train": windows[:cut], "validation": windows[cut :: max(1, (len(windows) - cut) // 256)]}.get(split)
        return None if rows is None else torch.utils.data.TensorDataset(rows)

    def model(self) -> nn.Module:
        import transformers

        shape = {"hidden_size": self.width, "intermediate_size": self.width * 8 // 3, "num_hidden_layers": self.layers}
        config = transformers.LlamaConfig(
            vocab_size=len(self.alphabet), num_attention_heads=4, use_cache=False, **shape
        )
        return transformers.LlamaForCausalLM(config)

    def loss(self, model: nn.Module, batch: list[Tensor]) -> Tensor:
        return model(input_ids=batch[0], labels=batch[0]).loss


class _Gated(nn.Module):
    """A transformer layer with separate q, k and v, a gated MLP, and torch's own initialisation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.q, self.k, self.v, self.mix = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * width, width, bias=False)
        self.first_norm, self.second_norm = nn.RMSNorm(width), nn.RMSNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.first_norm(x)
        q, k, v = (layer(y).unflatten(2, (2, -1)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = x + self.mix(nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        y = self.second_norm(x)
        return x + self.down(nn.functional.silu(self.gate(y)) * self.up(y))


class _GatedModel(nn.Module):
    def __init__(self, vocabulary: int, context: int, layers: int, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(context, width)
        self.body = nn.Sequential(*(_Gated(width) for _ in range(layers)), nn.RMSNorm(width))
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.body(self.tokens(tokens) + self.positions.weight))


class _Recurrent(nn.Module):
    def __init__(self, vocabulary: int, layers: int, width: int) -> None:
        super().__init__()
        self.tokens, self.body = nn.Embedding(vocabulary, width), nn.LSTM(width, width, layers, batch_first=True)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.body(self.tokens(tokens))[0])


class Language(GPT):
    """The `gpt` problem with another model: "gated" or "lstm"."""

    def __init__(self, kind: str, layers: int, width: int, context: int, batch_size: int) -> None:
        super().__init__("python_docs", layers, width, context=context, batch_size=batch_size)
        self.kind, self.layers, self.width, self.stackable = kind, layers, width, False

    def model(self) -> nn.Module:
        if self.kind == "lstm":
            return _Recurrent(self.data.alphabet, self.layers, self.width)
        return _GatedModel(self.data.alphabet, self.context, self.layers, self.width)


class Images(Classification):
    """A plain "convnet" with batch normalisation, or an "mlp" on pooled pixels."""

    stackable = False

    def __init__(self, kind: str, dataset: str, width: int, batch_size: int) -> None:
        super().__init__(dataset, batch_size, augment=True)
        self.kind, self.width = kind, width

    def model(self) -> nn.Module:
        w, classes = self.width, self.data.classes
        if self.kind == "mlp":
            hidden = [nn.Linear(192, w), nn.ReLU(), nn.Linear(w, w), nn.ReLU(), nn.Linear(w, w), nn.ReLU()]
            return nn.Sequential(nn.AvgPool2d(4), nn.Flatten(), *hidden, nn.Linear(w, classes))
        stages = [
            nn.Sequential(nn.Conv2d(a, b, 3, stride, 1, bias=False), nn.BatchNorm2d(b), nn.ReLU())
            for a, b, stride in [(3, w, 2), (w, 2 * w, 2), (2 * w, 2 * w, 1), (2 * w, 3 * w, 2)]
        ]
        return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3 * w, classes))
