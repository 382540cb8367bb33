"""What only a real GPU can show. `make test-gpu` runs these."""

import pytest
import torch
from harness_tools import PROBLEMS, cli, table, write

import psgd

pytestmark = pytest.mark.gpu
DEVICE = "cuda"
SHAPES = [(48, 40), (48, 40), (70,), (8, 4, 3, 3)]


def make(cls, device, **options):
    params = [torch.ones(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in SHAPES]
    for p in params:
        p.grad = torch.zeros_like(p)
    return cls(params, lr=0.01, **options)


def train(optimizer, steps, step=None, broken=()):
    params = optimizer.param_groups[0]["params"]
    for index in steps:
        generator = torch.Generator().manual_seed(index)
        for p in params:
            p.grad.copy_(torch.randn(p.shape, dtype=p.dtype, generator=generator))
        if index in broken:
            params[0].grad[0, 0] = torch.nan
        (step or optimizer.step)()
    return torch.cat([p.detach().cpu().reshape(-1) for p in params])


# The devices draw other noise, so this leaves out what depends on it: damping, EQ, Newton, and LRA's start.
@pytest.mark.parametrize(
    ("cls", "options"),
    [(psgd.Kron, {"dQ": dQ, "damping": 0.0}) for dQ in psgd.geometries() if dQ != "EQ"]
    + [(psgd.KronWhiten, {"damping": 0.0}), (psgd.Apollo, {}), (psgd.AccSGD, {})],
)
def test_it_agrees_with_the_cpu(cls, options):
    there, here = (train(make(cls, device, **options), range(8)) for device in (DEVICE, "cpu"))
    torch.testing.assert_close(there, here)


@pytest.mark.filterwarnings("ignore:.*skipped a step")
@pytest.mark.parametrize("compile", [False, True])
def test_a_cuda_graph_replays_the_step(compile):
    options = {"damping": 0.0, "weight_decay": 0.1, "preconditioner_update_probability": 0.7}
    optimizer = make(psgd.Kron, DEVICE, capturable=True, compile=compile, **options)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        train(optimizer, range(2))
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        optimizer.step()
    replayed = train(optimizer, range(2, 10), graph.replay, broken=[5])
    torch.testing.assert_close(replayed, train(make(psgd.Kron, "cpu", **options), range(10), broken=[5]))
    assert optimizer.skipped_steps == 1


def test_a_short_suite_runs_and_agrees_with_the_cpu(tmp_path):
    problems = ", ".join(f"{{name: {name}, dtype: float64, {options}}}" for name, options in PROBLEMS.items())
    names = "adamw, kron, kron_newton, lra_whiten, lra_newton, apollo, muon"
    optimizers = ", ".join(f"{{name: {name}, lr: 1e-4}}" for name in names.split(", "))
    write(tmp_path / "s.yaml", f"steps: 6\nseeds: 3\ntimed: false\nproblems: [{problems}]\noptimizers: [{optimizers}]")
    scores = []
    for out, flags in (
        ("a", ["--device=cpu"]),
        ("b", [f"--device={DEVICE}"]),
        ("c", [f"--device={DEVICE}", "--no-stack"]),
    ):
        cli("run", "s.yaml", f"--out={out}", "--no-report", *flags, cwd=tmp_path)
        scores.append([row["score"] for row in table(tmp_path / out, "trials") if row["optimizer"] == "adamw"])
    assert len(scores[0]) == 3 * len(PROBLEMS) and scores[1:] == [pytest.approx(scores[0], rel=1e-4)] * 2
