"""Where a fit gets its random numbers."""

import hashlib
import math
import os
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

_WORD = 2**64
# The standard deviation of a uniform odd number in [−127, 127].
_BYTE_DEVIATION = math.sqrt((256**2 - 4) / 12)
# Below this many entries, making noise from bytes costs more calls than it saves.
_BYTES_FROM = 2048


class Noise(Protocol):
    def normal(self, like: Tensor) -> Tensor:
        """Standard Gaussian noise."""

    def dither(self, like: Tensor) -> Tensor:
        """Independent noise of mean 0 and variance 1, of any distribution."""

    def coin(self, probability: float) -> bool: ...


class GlobalNoise:
    """torch's global generator, for the stateless functions."""

    def normal(self, like: Tensor) -> Tensor:
        return torch.randn_like(like)

    dither = normal

    def coin(self, probability: float) -> bool:
        return float(torch.rand(())) < probability


def _mix(*numbers: int) -> int:
    """SplitMix64 over a tuple of integers."""
    x = 0
    for number in numbers:
        x = (x + number + 0x9E3779B97F4A7C15) % _WORD
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % _WORD
        x = (x ^ x >> 27) * 0x94D049BB133111EB % _WORD
        x ^= x >> 31
    return x


def toss(step: int, purpose: int) -> float:
    """A uniform number in [0, 1) that is the same for every seed.

    Replicas and stacked trials then take the same branches, and a run's cost doesn't depend on its seed.
    """
    return _mix(step, purpose) / _WORD


def default_seed() -> int:
    """Follows `torch.manual_seed` without advancing it. Replicas must agree, so they all get 0."""
    if "WORLD_SIZE" in os.environ or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 0
    return int.from_bytes(hashlib.sha256(bytes(torch.get_rng_state().tolist())).digest()[:4], "little")


class PrivateNoise:
    """One stream for each trial's seed, restarted from (seed, step), so its state is just those two.

    A member draws what it would draw alone, and trials that share a seed share the draw.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self._trials = len(seeds)
        self._seeds = list(dict.fromkeys(seeds))
        self._stream_of_trial = torch.tensor([self._seeds.index(seed) for seed in seeds], device="cpu")
        self._generators: dict[torch.device, list[torch.Generator]] = {}
        self.restart(0)

    def restart(self, step: int) -> None:
        self._step = step
        self._tosses = 0
        self._seeded: set[torch.device] = set()

    def coin(self, probability: float) -> bool:
        self._tosses += 1
        return toss(self._step, self._tosses) < probability

    def normal(self, like: Tensor) -> Tensor:
        return self._draw(like, _gaussian)

    def dither(self, like: Tensor) -> Tensor:
        worthwhile = like.is_cpu and self._entries(like) >= _BYTES_FROM and not like.is_complex()
        return self._draw(like, _uniform_bytes if worthwhile else _gaussian)

    def _entries(self, like: Tensor) -> int:
        """How many numbers one stream draws for it."""
        return like.numel() // self._trials

    def _streams(self, device: torch.device) -> list[torch.Generator]:
        if device not in self._seeded:
            if device not in self._generators:
                self._generators[device] = [torch.Generator(device) for _ in self._seeds]
            for generator, seed in zip(self._generators[device], self._seeds):
                generator.manual_seed(_mix(seed, self._step))
            self._seeded.add(device)
        return self._generators[device]

    def _draw(self, like: Tensor, sample: Callable[[Sequence[int], Tensor, torch.Generator], Tensor]) -> Tensor:
        streams = self._streams(like.device)
        if self._trials == 1:
            return sample(like.shape, like, streams[0])
        shape = (like.shape[0] // self._trials, *like.shape[1:])
        draws = torch.stack([sample(shape, like, stream) for stream in streams], 1)
        return draws.index_select(1, self._stream_of_trial.to(like.device)).view(like.shape)


class ShapeNoise(PrivateNoise):
    """Noise that depends only on the seed, the step and a tensor's size, and so not on its rank or its neighbours.

    Tensors of one size get the same draw. That is harmless to Kronecker factors, as each tensor's are fitted alone.
    """

    def coin(self, probability: float) -> bool:
        return toss(self._step, 1) < probability

    def _entries(self, like: Tensor) -> int:
        return like.numel() // like.shape[0]

    def _draw(self, like: Tensor, sample: Callable[[Sequence[int], Tensor, torch.Generator], Tensor]) -> Tensor:
        if like.device not in self._generators:
            self._generators[like.device] = [torch.Generator(like.device)]
        (generator,), shape, size = self._generators[like.device], like.shape[1:], self._entries(like)
        draws = [sample(shape, like, generator.manual_seed(_mix(seed, self._step, size))) for seed in self._seeds]
        if len(draws) == 1:
            return draws[0].expand(like.shape)
        return torch.stack(draws)[self._stream_of_trial.repeat(like.shape[0] // self._trials).to(like.device)]


def _gaussian(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    return like.new_empty(shape).normal_(generator=generator)


def _uniform_bytes(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    """Eight numbers from each 64-bit draw: several times cheaper than Gaussians."""
    count = math.prod(shape)
    words = torch.empty(-(-count // 8), dtype=torch.int64, device="cpu").random_(-(2**63), None, generator=generator)
    odd = words.view(torch.int8).bitwise_or_(1)[:count]
    return odd.to(like.dtype).mul_(1 / _BYTE_DEVIATION).view(shape)
