import math

import torch
from torch import Tensor, nn

from psgd_bench.suites.data.corpus import load_corpus
from psgd_bench.suites.data.tokens import Windows
from psgd_bench.suites.problem import Batch, Problem
from psgd_bench.suites.problems.common import Size, cross_entropy
from psgd_bench.suites.problems.llama_model import LlamaModel
from psgd_bench.suites.problems.transformer import check_heads

HEAD_SIZE = 32


def _count_heads(width: int, heads: int | None, head_size: int | None) -> int:
    if heads is None:
        head_size = head_size or min(HEAD_SIZE, width)
        if width % head_size:
            raise ValueError(f"width {width} must be a multiple of head_size, which is {head_size}")
        heads = width // head_size
    check_heads(width, heads)
    if head_size not in (None, width // heads):
        raise ValueError(f"{heads} heads of head_size {head_size} don't make a width of {width}; give only one of them")
    if width // heads % 2:
        raise ValueError(f"rotary positions need heads of an even size, and width / heads is {width // heads}")
    return heads


class Llama(Problem):
    """A Llama language model on shards of tokens, a text file, tiny_shakespeare or python_docs (no download).

    The model has RMSNorm, rotary positions, no biases, and a gated MLP of about 8/3 × `width` units. Heads have a size
    of 32, or the width if that is less, unless `heads` or `head_size` is given. `qk_norm` normalises each head's
    queries and keys, as Qwen3 does. `tied` gives the embedding and the head one matrix, whose role is `embedding`.

    A text is read by bytes, or with `tokenizer`: a Hugging Face name, folder or tokenizer.json. No special tokens are
    added. Each worker tokenizes the text anew, so make shards of a large one. `encoding` is for a text not in UTF-8.
    Shards end in .bin, may be a glob, and need `vocabulary` or the `tokenizer` that made them. `vocabulary` is the
    number of rows of the embedding and the head.

    The data is split 90/5/5 into training, validation and test, with shards in the order of their names. If
    `validation` names a second text or other shards, all of `dataset` is trained on, and there is no test split.
    A batch has `batch_size` windows of `context` targets, drawn with replacement. An evaluation has up to
    `eval_windows` evenly spaced windows.

    The score is `val_loss`, in nats for each token. `val_bits_per_byte` is the same total in bits, over the UTF-8 bytes
    of the targets, so it can be compared between tokenizers. It is left out for shards without a `tokenizer`, and for
    a tokenizer that drops spaces or has unknown words. Special tokens in shards count in the loss, and have no bytes.
    """

    stackable = True

    def __init__(
        self,
        dataset: str = "tiny_shakespeare",
        validation: str | None = None,
        vocabulary: Size | None = None,
        tokenizer: str | None = None,
        encoding: str | None = None,
        layers: Size = 4,
        width: Size = 64,
        heads: Size | None = None,
        head_size: Size | None = None,
        qk_norm: bool = False,
        tied: bool = False,
        context: Size = 64,
        batch_size: Size = 16,
        eval_windows: Size = 128,
    ) -> None:
        self._architecture = (context, layers, width, _count_heads(width, heads, head_size), qk_norm, tied)
        corpus = load_corpus(dataset, validation, vocabulary, tokenizer, encoding)
        self._train, *held_out = splits = [Windows(spans, context) for spans in corpus.splits]
        for split, name, windows in zip(("training", "validation", "test"), (dataset, validation, dataset), splits):
            if not windows:
                raise ValueError(
                    f"{name or dataset} is too short: it gives {windows.tokens:,} tokens for {split}, "
                    f"and a context of {context} needs {context + 1} in one file"
                )
        self._held_out = {name: windows.spaced(eval_windows) for name, windows in zip(("val", "test"), held_out)}
        self._bytes = {
            name: 0 if corpus.token_bytes is None else int(corpus.token_bytes[windows[:, 1:].numpy()].sum())
            for name, windows in self._held_out.items()
        }
        self.vocabulary, self._fingerprint = corpus.vocabulary, corpus.fingerprint
        self.context, self.batch_size = context, batch_size
        self.tokens_per_batch = batch_size * context
        self.batches_per_epoch = self._train.tokens / self.tokens_per_batch

    def model(self) -> nn.Module:
        return LlamaModel(self.vocabulary, *self._architecture)

    def batch(self, step: int, generator: torch.Generator) -> Batch:
        return (self._train.drawn(self.batch_size, generator),)

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        return cross_entropy(model(batch[0][:, :-1]), batch[0][:, 1:])

    def _metrics(self, model: nn.Module, split: str) -> dict[str, Tensor]:
        """The loss in nats for each target, and the same sum in bits over the bytes that the targets spell."""
        windows = self.place(self._held_out[split])
        totals = [self.loss(model, (chunk,)) * len(chunk) for chunk in windows.split(self.batch_size)]
        loss = torch.stack(totals).sum() / len(windows)
        metrics = {f"{split}_loss": loss}
        if self._bytes[split]:
            metrics[f"{split}_bits_per_byte"] = loss * (len(windows) * self.context / self._bytes[split] / math.log(2))
        return metrics

    def evaluate(self, model: nn.Module) -> dict[str, Tensor]:
        return self._metrics(model, "val")

    def test(self, model: nn.Module) -> dict[str, Tensor]:
        return self._metrics(model, "test") if "test" in self._held_out else {}

    def fingerprint(self) -> str:
        return self._fingerprint
