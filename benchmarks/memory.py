"""What large data costs a worker: python -m benchmarks.memory

Each figure is a worker's peak resident memory while it loads the data and runs a trial, above its peak on a tiny set.
"""

import os
import re
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.common import hardware, table
from psgd_bench.runners.training.jobs import Job
from psgd_bench.runners.workers import calls
from psgd_bench.runners.workers.worker import Worker
from psgd_bench.suites import load_suite

SIDE = 224
GPT = "name: gpt, layers: 1, width: 16"
RESNET = "name: cifar_resnet, depth: 8, width: 4, batch_size: 8"


def write_text(path: Path, characters: int, alphabet: str) -> int:
    line = "".join(np.random.default_rng(0).choice(list(alphabet), 9_999)) + "\n"
    with path.open("w", encoding="utf-8") as file:
        file.writelines([line] * (characters // len(line)))
    return characters


def write_images(folder: Path, count: int) -> int:
    generator = np.random.default_rng(0)
    for index in range(count):
        path = folder / ("test" if index % 10 < 2 else "train") / str(index % 2) / f"{index}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(256, size=(16, 16, 3), dtype=np.uint8)).resize((SIDE, SIDE)).save(path)
    return count * 3 * SIDE * SIDE


def peak(problem: str, data: Path) -> int:
    suite = data.parent / "suite.yaml"
    suite.write_text(
        f"steps: 3\nproblems: [{{{problem}, dataset: {data.name}}}]\noptimizers: [{{name: sgd, lr: 0.01}}]"
    )
    worker = Worker()
    try:
        (entry,) = worker.call(calls.make_plan, load_suite(suite), "cpu", False).entries
        (result,) = worker.run(Job([entry.trial({}, 0, "final")], data.parent, data.parent), lambda event: None)
        assert result and result.outcome.status == "ok", result
        status = Path(f"/proc/{worker.start().pid}/status").read_text()
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
    finally:
        worker.close()


def main(folder: Path) -> None:
    os.environ["PSGD_BENCH_DATA"] = str(folder / "data")
    write_text(folder / "tiny.txt", 20_000, "ab ")
    idle, rows = peak(GPT, folder / "tiny.txt"), []

    def measure(title: str, problem: str, data: Path, raw: int) -> None:
        extra = peak(problem, data) - idle
        rows.append([title, f"{raw / 1e6:,.0f} MB", f"{extra / 1e6:,.0f} MB", f"{extra / raw:.2f}×"])

    latin, han = "etaoin shrdlu", "".join(map(chr, range(0x4E00, 0x5600))) + "🙂"
    for name, alphabet, millions in [
        ("ASCII", latin, 50),
        ("ASCII", latin, 100),
        ("ASCII", latin, 200),
        ("Chinese", han, 100),
    ]:
        raw = write_text(folder / "text.txt", millions * 10**6, alphabet)
        measure(f"{millions} million characters, {name}", GPT, folder / "text.txt", raw)
    for count in (1500, 3000, 6000):
        raw = write_images(folder / f"images{count}", count)
        measure(f"{count:,} JPEGs of {SIDE}²", RESNET, folder / f"images{count}", raw)
    measure("3,000 JPEGs, decoded before", RESNET, folder / "images3000", raw // 2)
    print(f"{hardware()}; an idle worker has {idle / 1e6:,.0f} MB", end="\n\n")
    table(["Data", "Raw characters or pixels", "Above an idle worker", "Ratio"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
