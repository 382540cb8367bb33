"""The harmful mutants of a suite: python -m benchmarks.gate.faults SUITE BASELINE FILE

FILE gets a line for each candidate that was tried. A run that was broken off goes on from there.
"""

import argparse
import json
import warnings
from dataclasses import asdict
from pathlib import Path

import torch

from benchmarks.gate.harm import LargeRun
from benchmarks.gate.mutants import Mutant, mutants
from psgd_bench.results.storage.baseline import read_baseline
from psgd_bench.suites import load_suite


def tried(path: Path) -> list[tuple[Mutant, str | None]]:
    """With the harm that each does."""
    records = map(json.loads, path.read_text("utf-8").splitlines() if path.exists() else [])
    return [(Mutant(**mutant), harm) for mutant, harm in records]


def main(suite: str, baseline: Path, file: Path, count: int, workers: int) -> None:
    file, known = file.absolute(), tried(file)
    if (wanted := count - sum(bool(harm) for _, harm in known)) <= 0:
        return
    run = LargeRun(load_suite(suite), read_baseline(baseline))
    candidates = mutants(set().union(*run.lines))[len(known) :]
    for mutant, harm in zip(candidates, run.harms(candidates, workers)):
        with file.open("a", encoding="utf-8") as lines:
            print(json.dumps([asdict(mutant), harm]), file=lines)
        if not (wanted := wanted - bool(harm)):
            break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite")
    parser.add_argument("baseline", type=Path)
    parser.add_argument("file", type=Path)
    parser.add_argument("--count", type=int, default=48, help="of harmful ones")
    parser.add_argument("--workers", type=int, default=2)
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    main(**vars(parser.parse_args()))
