"""`compile=True` beside the reference, and its wait: python -m benchmarks.compiled REFERENCE/psgd.py"""

import argparse
import math
import multiprocessing
import os
import tempfile
from functools import partial
from pathlib import Path

import torch

import psgd
from benchmarks.common import hardware, load_reference, seconds_of, table
from benchmarks.step import MODELS, Stepper, timed

OPTIONS = {"momentum": 0.9, "preconditioner_init_scale": 1.0, "grad_clip_max_amp": float("inf")}


def _first_step(name: str) -> float:
    torch.set_num_threads(1)
    return seconds_of(Stepper(partial(psgd.KronWhiten, compile=True, **OPTIONS), MODELS[name]))


def _in_new_process(name: str) -> float:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_first_step, (name,))


def main(reference: Path, seconds: float) -> None:
    makers = {
        "reference": partial(load_reference(reference).KronWhiten, **OPTIONS),
        "plain": partial(psgd.KronWhiten, **OPTIONS),
        "compiled": partial(psgd.KronWhiten, compile=True, **OPTIONS),
    }
    rows = []
    for name in list(MODELS)[:2]:
        cold, warm = _in_new_process(name), _in_new_process(name)
        steppers = {key: Stepper(make, MODELS[name]) for key, make in makers.items()}
        steppers["compiled"]()
        times = timed(steppers, seconds)
        saved = times["plain"] - times["compiled"]
        pays = " / ".join(f"{math.ceil(wait / saved / 100) * 100:,}" for wait in (cold, warm)) if saved > 0 else "never"
        ratios = [f"{times['reference'] / times[key]:.1f}×" for key in ("plain", "compiled")]
        rows.append([name, *ratios, f"{cold:.0f} s / {warm:.0f} s", pays])
    table(["Parameters of", "Plain", "`compile=True`", "First step, cold / warm", "Steps until it pays"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--seconds", type=float, default=20.0, help="for each comparison")
    torch.set_num_threads(1)
    print(hardware(), end="\n\n")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        main(**vars(parser.parse_args()))
