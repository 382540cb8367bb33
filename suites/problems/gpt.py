import torch
from torch import Tensor, nn

from psgd_bench.suites.data.characters import load_characters
from psgd_bench.suites.problem import Batch, Problem
from psgd_bench.suites.problems.common import Dropout, Size, cross_entropy
from psgd_bench.suites.problems.transformer import EMBEDDING_STD, Transformer, check_heads


def gpt(alphabet: int, context: int, layers: int, width: int, heads: int = 4, dropout: float = 0.0) -> nn.Module:
    embedding = nn.Embedding(alphabet, width)
    nn.init.normal_(embedding.weight, std=EMBEDDING_STD)
    body = Transformer(context, layers, width, heads, dropout, causal=True)
    return nn.Sequential(embedding, body, nn.Linear(width, alphabet, bias=False))


class GPT(Problem):
    """A character-level GPT on tiny_shakespeare, python_docs (no download) or a text file.

    The validation and test losses are over `eval_windows` evenly spaced windows of the held-out text.
    `encoding` is for a file that isn't in UTF-8, or in UTF-16 with a byte-order mark.
    Windows are drawn with replacement, and an epoch is as many characters as the training text has.
    """

    def __init__(
        self,
        dataset: str = "tiny_shakespeare",
        layers: Size = 4,
        width: Size = 64,
        heads: Size = 4,
        context: Size = 64,
        batch_size: Size = 16,
        dropout: Dropout = 0.0,
        eval_windows: Size = 128,
        encoding: str | None = None,
    ) -> None:
        check_heads(width, heads)
        self.data = load_characters(dataset, encoding)
        if min(len(self.data.validation), len(self.data.test)) <= context:
            raise ValueError(
                f"dataset {dataset} is too short: a context of {context} needs {20 * (context + 2):,} characters"
            )
        self.context, self.batch_size, self.eval_windows = context, batch_size, eval_windows
        self.tokens_per_batch = batch_size * context
        self.batches_per_epoch = len(self.data.train) / self.tokens_per_batch
        self._architecture = (layers, width, heads, dropout)
        self.stackable = dropout == 0

    def model(self) -> nn.Module:
        return gpt(self.data.alphabet, self.context, *self._architecture)

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        windows = self.data.train.unfold(0, self.context + 1, 1)
        return (windows[torch.randint(len(windows), (self.batch_size,), generator=generator)].long(),)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return cross_entropy(model(batch[0][:, :-1]), batch[0][:, 1:])

    def _held_out_loss(self, model: nn.Module, text: Tensor) -> Tensor:
        stride = max(self.context, (len(text) - self.context) // self.eval_windows)
        windows = self.place(text.unfold(0, self.context + 1, stride)[: self.eval_windows].long())
        totals = [self.loss(model, (chunk,)) * len(chunk) for chunk in windows.split(2 * self.batch_size)]
        return torch.stack(totals).sum() / len(windows)

    def evaluate(self, model: nn.Module) -> dict[str, Tensor]:
        return {"val_loss": self._held_out_loss(model, self.data.validation)}

    def test(self, model: nn.Module) -> dict[str, Tensor]:
        return {"test_loss": self._held_out_loss(model, self.data.test)}

    def fingerprint(self) -> str:
        return self.data.fingerprint
