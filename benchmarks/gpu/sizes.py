"""What is measured: on a GPU, and in a rehearsal on the CPU."""

from dataclasses import dataclass

AIM = 0.05
BATCH_TOKENS = 2**19


@dataclass(frozen=True)
class Sizes:
    """`layers` has the number of them for each width. The first model is the one that the aim is for."""

    layers: dict[int, int]
    vocabulary: int
    head_size: int
    context: int
    micro_batch: int
    suite_width: int
    suite_steps: int
    timed_steps: int


SIZES = {
    # 124M and 204M parameters.
    "cuda": Sizes({768: 12, 2048: 2}, 50304, 64, 1024, 16, suite_width=256, suite_steps=200, timed_steps=10),
    "cpu": Sizes({16: 1, 40: 1}, 128, 8, 16, 2, suite_width=16, suite_steps=20, timed_steps=3),
}
