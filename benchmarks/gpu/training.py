"""The model, and the time of its forward and backward passes."""

import math
import statistics
from collections.abc import Callable

import torch
from torch import nn

from benchmarks.common import seconds_of
from benchmarks.gpu.records import emit
from benchmarks.gpu.sizes import BATCH_TOKENS, SIZES
from psgd_bench.suites.problems.common import cross_entropy
from psgd_bench.suites.problems.llama_model import LlamaModel

_IN_A_ROW = 4


def llama(device: str, width: int) -> nn.Module:
    """As in the suite `ladder`. Its first parameter is the embedding, which is also the head."""
    sizes = SIZES[device]
    layers, heads = sizes.layers[width], width // sizes.head_size
    with torch.device(device):
        return LlamaModel(sizes.vocabulary, sizes.context, layers, width, heads, qk_norm=True, tied=True)


def waited_for(function: Callable[[], object], device: str) -> float:
    """The seconds from an idle device until it has done all of the function's work."""
    wait = torch.get_device_module(device).synchronize
    wait()
    return seconds_of(lambda: (function(), wait()))


def passes(device: str, mode: str, is_timed: bool) -> None:
    sizes = SIZES[device]
    model = llama(device, width := next(iter(sizes.layers)))
    tokens = torch.randint(sizes.vocabulary, (sizes.micro_batch, sizes.context + 1), device=device)
    losses = []

    def plain(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            return cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])

    loss = torch.compile(plain) if mode == "compiled" else plain

    def accumulate() -> None:
        """Several, as in a batch, where the host queues one micro-batch while the device works on the last."""
        for _ in range(_IN_A_ROW):
            (value := loss(tokens)).backward()
            losses.append(value.detach())

    accumulate()
    if not is_timed:
        return
    seconds = statistics.median(waited_for(accumulate, device) for _ in range(5)) / _IN_A_ROW
    if not math.isfinite(sum(losses)):
        raise ArithmeticError("the loss is not finite")
    micro_tokens = sizes.micro_batch * sizes.context
    batch = seconds * BATCH_TOKENS / micro_tokens
    emit("training", width=width, mode=mode, micro_tokens=micro_tokens, micro_seconds=seconds, seconds=batch)
