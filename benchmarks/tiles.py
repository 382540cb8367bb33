"""The state and the step of `Kron` with merging and blocking: python -m benchmarks.tiles"""

import json
from functools import partial
from typing import Any

import torch

import psgd
from benchmarks.common import hardware, interleaved, table
from benchmarks.step import MODELS, Shapes, Stepper
from psgd._execution.saving import tile_states

CASES: dict[str, tuple[Shapes, int, list[dict[str, Any]]]] = {
    "Linear, 3,072 × 768": ([(3072, 768)], 3, [{}, {"block_size": "auto"}, {"block_size": 256}]),
    "ResNet-20": (
        MODELS["ResNet-20"],
        60,
        [{}, {"merge_dims": "auto"}, {"merge_dims": "auto", "block_size": 64}],
    ),
}


def factor_bytes(optimizer: psgd.Kron) -> int:
    tiles = [tile for state in optimizer.state.values() for tile in tile_states(state)]
    return sum(q.nbytes for tile in tiles for q in tile["Q"] or ())  # None where another rank owns it.


def main() -> None:
    rows = []
    for name, (shapes, rounds, variants) in CASES.items():
        steppers = {
            ", ".join(f"`{key}={json.dumps(value)}`" for key, value in options.items()) or "Neither": Stepper(
                partial(psgd.Kron, **{"merge_dims": False, "block_size": None} | options), shapes
            )
            for options in variants
        }
        interleaved(dict(steppers), 1)
        times = interleaved(dict(steppers), rounds)
        for label, stepper in steppers.items():
            sizes = (f"{size / 1e6:.3g} MB" for size in (factor_bytes(stepper.optimizer), stepper.state_bytes()))
            step = f"{1000 * times[label]:,.0f} ms" if label == "Neither" else f"{times[label] / times['Neither']:.2f}×"
            rows.append([name * (label == "Neither"), label, *sizes, step])
    table(["Parameters", "Options", "Factors", "All state", "Step"], rows)


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(hardware(), end="\n\n")
    main()
