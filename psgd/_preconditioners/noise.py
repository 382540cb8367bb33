"""Where a fit gets its random numbers."""

import hashlib
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from psgd._linalg.numerics import cast, real_view

_WORD = 2**64
# The standard deviation of a uniform odd number in [−127, 127].
_BYTE_DEVIATION = math.sqrt((256**2 - 4) / 12)
# Below this many entries, making noise from bytes costs more calls than it saves.
_BYTES_FROM = 2048
Sampler = Callable[[Sequence[int], Tensor, torch.Generator], Tensor]


class Noise(Protocol):
    def normal(self, like: Tensor) -> Tensor:
        """Standard Gaussian noise."""

    def dither(self, like: Tensor) -> Tensor:
        """Noise of mean 0 and variance 1, of any distribution. A member's entries are independent.

        Members may share a draw, which is harmless, as each one's preconditioner is fitted alone.
        """

    def coin(self, probability: float) -> bool: ...


class GlobalNoise:
    """torch's global generator, for the stateless functions. They draw from it in another order than Li's do."""

    def normal(self, like: Tensor) -> Tensor:
        return torch.randn_like(like)

    dither = normal

    def coin(self, probability: float) -> bool:
        return float(torch.rand(())) < probability


def _mix(*numbers: Any) -> Any:
    """SplitMix64 over a tuple of integers, or of int64 tensors.

    The constants have a sign so that they fit int64, and the masks drop the copies of a sign bit that a shift makes.
    """
    x, word = 0, _WORD - 1 if isinstance(numbers[0], int) else -1  # Tensors wrap around by themselves.
    for number in numbers:
        x = number + x - 0x61C8864680B583EB & word
        x = (x ^ x >> 30 & 2**34 - 1) * -0x40A7B892E31B1A47 & word
        x = (x ^ x >> 27 & 2**37 - 1) * -0x6B2FB644ECCEEE15 & word
        x = x ^ x >> 31 & 2**33 - 1
    return x


def toss(step: Any, purpose: int) -> Any:
    """A uniform number in [0, 1) that is the same for every seed, and a tensor if `step` is one.

    Replicas and stacked trials then take the same branches, and a run's cost doesn't depend on its seed.
    """
    word = _mix(step, purpose)
    return word / _WORD if isinstance(word, int) else word.double().div_(float(_WORD)).remainder_(1)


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
        self._stream_numbers = [self._seeds.index(seed) for seed in seeds]
        self._generators: dict[torch.device, list[torch.Generator]] = {}
        self._placed_streams: dict[torch.device, Tensor] = {}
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
        count = like.shape[0] // self._trials
        if count == 1:
            return _standardised(self.raw_dither(like), like.dtype)
        shared = self.dither(like[: self._trials])
        return shared.expand(count, *shared.shape).flatten(0, 1)

    def raw_dither(self, like: Tensor) -> Tensor:
        """It may be random bytes, which a compiled kernel turns into numbers more cheaply."""
        worthwhile = like.is_cpu and self._entries(like) >= _BYTES_FROM and not like.is_complex()
        return self._draw(like, _random_bytes if worthwhile else _gaussian)

    def _entries(self, like: Tensor) -> int:
        """Those of one member."""
        return like.numel() // like.shape[0]

    def _stream_of_trial(self, device: torch.device) -> Tensor:
        if device not in self._placed_streams:
            self._placed_streams[device] = torch.tensor(self._stream_numbers, device=device)
        return self._placed_streams[device]

    def _streams(self, device: torch.device) -> list[torch.Generator]:
        if device not in self._seeded:
            if device not in self._generators:
                self._generators[device] = [torch.Generator(device) for _ in self._seeds]
            for generator, seed in zip(self._generators[device], self._seeds):
                generator.manual_seed(_mix(seed, self._step))
            self._seeded.add(device)
        return self._generators[device]

    def _draw(self, like: Tensor, sample: Sampler) -> Tensor:
        streams = self._streams(like.device)
        if self._trials == 1:
            return sample(like.shape, like, streams[0])
        shape = (like.shape[0] // self._trials, *like.shape[1:])
        draws = torch.stack([sample(shape, like, stream) for stream in streams], 1)
        return draws.index_select(1, self._stream_of_trial(like.device)).view(like.shape)


class ShapeNoise(PrivateNoise):
    """Noise that depends only on the seed, the step and a tensor's size, and so not on its rank or its neighbours.

    Tensors of one size get the same draw, from `normal` too. So it serves only where each tensor is whitened alone.
    """

    def coin(self, probability: float) -> bool:
        return toss(self._step, 1) < probability

    def _draw(self, like: Tensor, sample: Sampler) -> Tensor:
        if like.device not in self._generators:
            self._generators[like.device] = [torch.Generator(like.device)]
        (generator,), shape, size = self._generators[like.device], like.shape[1:], self._entries(like)
        draws = [sample(shape, like, generator.manual_seed(_mix(seed, self._step, size))) for seed in self._seeds]
        if len(draws) == 1:
            return draws[0].expand(like.shape)
        return torch.stack(draws)[self._stream_of_trial(like.device).repeat(like.shape[0] // self._trials)]


class CounterNoise(PrivateNoise):
    """Uniform noise hashed from a step count on the device, so that a replayed CUDA graph draws anew.

    All tensors of a step share one draw of up to `entries` real numbers, as is harmless in `ShapeNoise`.
    """

    def __init__(self, seed: int, steps: Tensor, entries: int) -> None:
        self._seed, self._steps, self._count = _mix(seed) >> 2, steps, entries
        self._trials = 1
        self._drawn: Tensor | None = None

    def restart(self, step: int) -> None:
        self._drawn = None

    def coin(self, probability: float) -> bool:
        """A graph would keep whichever side came up. Only balancing asks, and that may be done on every fit."""
        return True

    def _draw(self, like: Tensor, sample: Sampler) -> Tensor:
        if self._drawn is None:
            places = torch.arange(-(-self._count // 8), device=self._steps.device)
            words = _mix(places + _mix(self._steps + self._seed))
            self._drawn = _standardised(words.view(torch.int8)[: self._count], torch.float32)
        shape = real_view(like).shape[1:]
        draw = cast(self._drawn[: shape.numel()], like.dtype.to_real()).view(shape)
        return (torch.view_as_complex(draw) * 0.5**0.5 if like.is_complex() else draw).expand_as(like)


class GivenNoise:
    """Draws of `ShapeNoise` or `CounterNoise` that were made beforehand, each for one member."""

    def __init__(self, draws: dict[tuple[torch.Size, torch.dtype], Tensor], coin: bool) -> None:
        self._draws, self._coin = draws, coin

    def normal(self, like: Tensor) -> Tensor:
        return _standardised(self._draws[like.shape[1:], like.dtype], like.dtype).expand_as(like)

    dither = normal

    def coin(self, probability: float) -> bool:
        return self._coin


def _gaussian(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    blank = torch.empty_like(like) if shape == like.shape and like.is_contiguous() else like.new_empty(shape)
    return blank.normal_(generator=generator)


def _standardised(draw: Tensor, dtype: torch.dtype) -> Tensor:
    """Numbers of mean 0 and variance 1 from random bytes. Any other draw is that already."""
    return (draw | 1).to(dtype).mul_(1 / _BYTE_DEVIATION) if draw.dtype is torch.int8 else draw


def _random_bytes(shape: Sequence[int], like: Tensor, generator: torch.Generator) -> Tensor:
    """Several times cheaper than Gaussians."""
    count = math.prod(shape)
    words = torch.empty(-(-count // 8), dtype=torch.int64, device="cpu").random_(-(2**63), None, generator=generator)
    return words.view(torch.int8)[:count].view(shape)
