"""The optimizer's step alone, beside the reference: python -m benchmarks.step REFERENCE/psgd.py"""

import argparse
import contextlib
import io
import itertools
import warnings
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import psgd
from benchmarks.common import hardware, interleaved, load_reference, table
from psgd_bench.suites.problems.gpt import gpt
from psgd_bench.suites.problems.resnet import resnet

Shapes = list[tuple[int, ...]]
MODELS: dict[str, Shapes] = {
    name: [tuple(p.shape) for p in model.parameters()]
    for name, model in {
        "GPT, 4 layers, width 64": gpt(65, 64, 4, 64),
        "ResNet-20": resnet(20, 16, 3, 10),
        "GPT, 4 layers, width 256": gpt(65, 64, 4, 256),
        "GPT, 3 layers, width 96": gpt(90, 128, 3, 96),
        "MLP, 784-300-100-10": torch.nn.Sequential(
            *itertools.starmap(torch.nn.Linear, [(784, 300), (300, 100), (100, 10)])
        ),
        "Linear, 64-10": torch.nn.Linear(64, 10),
    }.items()
}
MODELS["Vector of 10"] = [(10,)]


class Stepper:
    """Steps an optimizer on gradients drawn in advance. autograd is bypassed, so only the optimizer is timed."""

    def __init__(
        self, make: Callable[[list[Tensor]], Any], shapes: Shapes, by_closure: bool = True, device: str = "cpu"
    ) -> None:
        self.params = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
        self._gradients = itertools.cycle([[torch.randn(shape, device=device) for shape in shapes] for _ in range(5)])
        self._by_closure, self._loss = by_closure, torch.zeros((), requires_grad=True)
        with contextlib.redirect_stdout(io.StringIO()):
            self.optimizer = make(self.params)

    def _derivatives(self, _outputs: Any, _inputs: Any, directions: Any = None, **options: Any) -> list[Tensor]:
        if directions is not None:  # The Hessian is 2I.
            return [2 * v for v in directions]
        gradients, has_graph = next(self._gradients), options.get("create_graph", False)
        return (
            gradients if gradients[0].requires_grad == has_graph else [g.requires_grad_(has_graph) for g in gradients]
        )

    def __call__(self) -> None:
        if not self._by_closure:
            for p, g in zip(self.params, next(self._gradients)):
                p.grad = g.clone()  # Peers may write to it.
            self.optimizer.step()
            if self.params[0].is_cuda:
                torch.cuda.synchronize()
            return
        real, torch.autograd.grad = torch.autograd.grad, self._derivatives
        try:
            self.optimizer.step(lambda: self._loss)
        finally:
            torch.autograd.grad = real

    def state_bytes(self) -> int:
        """Everything that the optimizer keeps, caches too. Views count once, through their base."""
        bases: dict[int, int] = {}

        def visit(value: Any, seen: set[int]) -> None:
            if id(value) not in seen and not callable(value):
                seen.add(id(value))
                if isinstance(value, Tensor):
                    bases[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
                children = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", {})
                for child in children.values() if isinstance(children, dict) else children:
                    visit(child, seen)

        visit(self.optimizer, set(map(id, self.params)))
        return sum(bases.values())


def _product_floor(shapes: Shapes) -> Callable[[], None]:
    """For each dense factor: P twice on the tensor, its Gram matrix, and four products of its own size."""
    work = []
    for shape in shapes:
        count = torch.Size(shape).numel()
        work += [(torch.randn(n, n), torch.randn(n, count // n)) for n in shape if 1 < n * n <= count]

    def run() -> None:
        for q, x in work:
            for a, b in ((q, x), (q, x), (x, x.T), (q, q), (q, q), (q, q), (q, q)):
                torch.mm(a, b)

    return run


def _both(reference: ModuleType, name: str, shapes: Shapes, **options: Any) -> dict[str, Any]:
    options |= {"momentum": 0.9, "preconditioner_init_scale": 1.0}
    options["grad_clip_max_norm" if "Newton" in name else "grad_clip_max_amp"] = float("inf")  # As in the original.
    modules = {"reference": reference, "ours": psgd}
    return {key: Stepper(lambda p, m=module: getattr(m, name)(p, **options), shapes) for key, module in modules.items()}


def timed(steppers: dict[str, Any], seconds: float) -> dict[str, float]:
    once = sum(interleaved(steppers, 3).values())
    return interleaved(steppers, max(5, min(200, round(seconds / once / 3))), burst=3)


def headline(reference: ModuleType, seconds: float) -> None:
    rows = []
    for name, shapes in list(MODELS.items())[:5]:
        steppers = _both(reference, "KronWhiten", shapes) | {"floor": _product_floor(shapes)}
        times = timed(steppers, 3 * seconds)
        ratios = [f"{times['reference'] / times[key]:.1f}×" for key in ("ours", "floor")]
        memory = steppers["ours"].state_bytes() / steppers["reference"].state_bytes()
        rows.append([name, f"{1000 * times['reference']:.1f} ms", *ratios, f"{memory:.2f}×"])
    table(["Parameters of", "Reference", "psgd", "Products alone", "Our state"], rows)


def breadth(reference: ModuleType, seconds: float) -> None:
    models = ["GPT, 4 layers, width 64", "ResNet-20", "Linear, 64-10", "Vector of 10"]
    rows = []
    for name in ("KronWhiten", "KronNewton", "DenseNewton", "LRAWhiten", "LRANewton"):
        variants = [{"rank_of_approximation": 5}] if "LRA" in name else [{"dQ": dQ} for dQ in psgd.geometries()]
        row = [name]
        for model in models:
            if name == "DenseNewton" and model in models[:2]:
                row.append("–")
                continue
            times = [timed(_both(reference, name, MODELS[model], **options), seconds / 4) for options in variants]
            ratios = sorted(t["reference"] / t["ours"] for t in times)
            row.append(" – ".join(dict.fromkeys(f"{x:.2f}×" for x in (ratios[0], ratios[-1]))))
        rows.append(row)
    table(["Slowest – fastest geometry", *models], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reference", type=Path)
    parser.add_argument("--seconds", type=float, default=3.0, help="for each comparison")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print(hardware(), end="\n\n")
    for part in (headline, breadth):
        part(load_reference(arguments.reference), arguments.seconds)
