"""What only a real GPU can show. `python -m benchmarks.gpu` runs these, and can rehearse them on the CPU."""

import os
import subprocess
import sys

import pytest
import torch
from harness_tools import PROBLEMS, cli, table, write

import psgd
from benchmarks.gpu.graphs import captured

pytestmark = pytest.mark.gpu
DEVICE = os.environ.get("PSGD_TEST_DEVICE", "cuda")
# The last has a long side, which is fitted in its own way.
SHAPES = [(48, 40), (48, 40), (70,), (8, 4, 3, 3), (100, 24)]
OPTIONS = {"damping": 0.0, "weight_decay": 0.1, "preconditioner_update_probability": 0.7}


def make(cls, device, dtype=torch.float64, lr=0.01, **options):
    params = [torch.ones(shape, dtype=dtype, device=device, requires_grad=True) for shape in SHAPES]
    for p in params:
        p.grad = torch.zeros_like(p)
    return cls(params, lr=lr, **options)


def train(optimizer, steps, step=None, broken=()):
    params = optimizer.param_groups[0]["params"]
    for index in steps:
        generator = torch.Generator().manual_seed(index)
        for p in params:
            p.grad.copy_(torch.randn(p.shape, dtype=torch.float64, generator=generator))
        if index in broken:
            params[0].grad[0, 0] = torch.nan
        (step or optimizer.step)()
    return torch.cat([p.detach().cpu().double().reshape(-1) for p in params])


def distance(actual, expected):
    """As a share of the way from the start."""
    return float((actual - expected).norm() / (expected - 1).norm())


# The devices draw other noise, so this leaves out what depends on it: damping, EQ, Newton, and LRA's start.
@pytest.mark.parametrize(
    ("cls", "options"),
    [(psgd.Kron, {"dQ": dQ, "damping": 0.0}) for dQ in psgd.geometries() if dQ != "EQ"]
    + [(psgd.KronWhiten, {"damping": 0.0}), (psgd.Apollo, {}), (psgd.AccSGD, {})],
)
def test_it_agrees_with_the_cpu(cls, options):
    there, here = (train(make(cls, device, **options), range(8)) for device in (DEVICE, "cpu"))
    torch.testing.assert_close(there, here)


# Each dtype has its own start vectors for the bounds on norms, which alone makes a difference of 0.002.
@pytest.mark.parametrize(
    ("preconditioner_dtype", "tolerance"), [(torch.float32, 0.01), (torch.bfloat16, 0.05)], ids=["float32", "bfloat16"]
)
def test_low_precision_stays_near_float64(preconditioner_dtype, tolerance):
    optimizer = make(psgd.Kron, DEVICE, torch.float32, preconditioner_dtype=preconditioner_dtype, **OPTIONS)
    assert distance(train(optimizer, range(8)), train(make(psgd.Kron, "cpu", **OPTIONS), range(8))) < tolerance


def test_the_compiled_step_agrees_with_the_cpu():
    optimizer = make(psgd.Kron, DEVICE, torch.float32, compile=True, **OPTIONS)
    plain = make(psgd.Kron, "cpu", torch.float32, **OPTIONS)
    assert distance(train(optimizer, range(10)), train(plain, range(10))) < 1e-4
    assert 0 < optimizer.diagnostics().fits < 10  # Each kind of step has its own kernel.


@pytest.mark.filterwarnings("ignore:.*skipped a step")
@pytest.mark.parametrize(
    ("compile", "dtype", "tolerance"),
    [(False, torch.float64, 1e-7), (False, torch.float32, 1e-4), (True, torch.float64, 1e-7)],
    ids=["float64", "float32", "compiled"],
)
def test_a_cuda_graph_replays_the_step(compile, dtype, tolerance):
    lr = torch.tensor(0.01, dtype=torch.float64, device=DEVICE)
    optimizer = make(psgd.Kron, DEVICE, dtype, lr, capturable=True, compile=compile, **OPTIONS)
    replay = captured(optimizer.step, lambda: train(optimizer, range(2)), DEVICE)
    lr.fill_(0.005)
    replayed = train(optimizer, range(2, 10), replay, broken=[5])
    train(plain := make(psgd.Kron, "cpu", dtype, **OPTIONS), range(2))
    plain.lr_params = 0.005
    assert distance(replayed, train(plain, range(2, 10), broken=[5])) < tolerance
    assert optimizer.skipped_steps == 1 and optimizer.diagnostics().fits == plain.diagnostics().fits


REPEATS = """
import sys, torch
from psgd_bench.runners.provenance.gpu_modes import make_gpu_exact
make_gpu_exact()
functional = torch.nn.functional
for dtype in (torch.float32, torch.bfloat16):  # Each has its own kernel for attention.
    x = torch.randn(2, 4, 1024, 32, dtype=dtype, device=sys.argv[1], requires_grad=True)
    losses = [functional.scaled_dot_product_attention(x, x, x, is_causal=True).square().sum() for _ in range(3)]
    first, *others = (torch.autograd.grad(loss, x)[0] for loss in losses)
    assert all(torch.equal(first, other) for other in others), dtype
functional.adaptive_avg_pool2d(x, 3).sum().backward()  # It has no deterministic kernel, and must only warn.
assert x.grad.any()
"""


def test_attention_repeats_and_what_cannot_still_runs():
    done = subprocess.run([sys.executable, "-c", REPEATS, DEVICE], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("flags", [[], ["--no-stack"]], ids=["stacked", "alone"])
def test_a_short_suite_runs_and_agrees_with_the_cpu(tmp_path, flags):
    problems = ", ".join(f"{{name: {name}, dtype: float64, {options}}}" for name, options in PROBLEMS.items())

    def adamws_scores(out, names, *flags):
        optimizers = ", ".join(f"{{name: {name}, lr: 1e-4}}" for name in names)
        suite = f"steps: 6\nseeds: 3\ntimed: false\nproblems: [{problems}]\noptimizers: [{optimizers}]"
        cli("run", write(tmp_path / f"{out}.yaml", suite), f"--out={out}", "--no-report", *flags, cwd=tmp_path)
        rows = table(tmp_path / out, "trials")
        assert len(rows) == 3 * len(PROBLEMS) * len(names)
        assert [row for row in rows if row["status"] != "ok"] == []  # A trial may diverge without failing the command.
        return {(row["problem"], row["seed"]): row["score"] for row in rows if row["optimizer"] == "adamw"}

    names = ["adamw", "kron", "kron_newton", "lra_whiten", "lra_newton", "apollo", "muon"]
    there = adamws_scores("there", names, f"--device={DEVICE}", *flags)
    assert there == pytest.approx(adamws_scores("here", ["adamw"], "--device=cpu", "--workers=1"), rel=1e-4)
