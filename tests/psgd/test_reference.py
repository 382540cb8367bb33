import json
from pathlib import Path

import numpy as np
import pytest
import torch
from oracle.scenarios import SCENARIOS, gaussian, signatures
from variants import CLIPPED_BY_DEFAULT

import psgd

ORACLE = Path(__file__).parents[1] / "oracle"
EXPECTED = np.load(ORACLE / "expected.npz")


@pytest.mark.parametrize("key", SCENARIOS)
def test_numbers_match_the_reference(key):
    run, arguments, tolerances = SCENARIOS[key]
    # The reference's norm estimates are random, and on some inputs its own runs differ by more than that.
    tolerances = np.maximum(tolerances, 2 * EXPECTED[f"{key}-spread"])
    for ours, theirs, tolerance in zip(run(psgd, *arguments), EXPECTED[key], tolerances, strict=True):
        assert np.linalg.norm(ours.numpy() - theirs) / np.linalg.norm(theirs) < tolerance


def test_every_public_name_has_the_reference_signature():
    ours, changed = signatures(psgd), CLIPPED_BY_DEFAULT | {("weight_decay", "0"): "0.0"}
    for name, parameters in json.loads((ORACLE / "signatures.json").read_text()).items():
        assert ours[name] == [[p, changed.get((p, default), default)] for p, default in parameters]


@pytest.mark.parametrize("size", [3, 20, 100])
@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_norm_bounds_are_tight_lower_bounds(size, scale, dtype):
    x = gaussian(0, size, size, dtype=dtype)
    for bound, matrix in ((psgd.norm_lower_bound_spd, x @ x.mH), (psgd.norm_lower_bound_skh, x - x.mH)):
        assert 0.8 < bound(matrix * scale) / scale / torch.linalg.matrix_norm(matrix, 2) < 1.0001
        assert bound(matrix * 0) == 0


@pytest.mark.parametrize("step", [psgd.procrustes_step2, psgd.procrustes_step3])
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
def test_procrustes_steps_find_the_polar_factor_in_place(step, dtype):
    x = gaussian(0, 6, 6, dtype=dtype)
    positive = x @ x.mH / 6 + torch.eye(6)
    q = torch.linalg.matrix_exp(0.2 * (x - x.mH)) @ positive
    for _ in range(200):
        assert step(q) is None
    assert torch.dist(q, positive) < 0.01 * positive.norm()


@pytest.mark.parametrize("shape", [(), (5,), (9, 2), (3, 1, 4, 2)])
def test_init_kron_layout_and_expressions(shape):
    x = gaussian(0, *shape, dtype=torch.complex64)
    (Q, L), (times_p, grams, times_q) = QL, exprs = psgd.init_kron(x, 2.0, dQ="EQ")
    assert [q.shape for q in Q] == ([(n, n) if 1 < n * n <= x.numel() else (n,) for n in shape] or [()])
    assert all(bound.shape == () and bound.dtype == torch.float32 for bound in L)
    torch.testing.assert_close(times_q(*Q, x), 2 * x)
    psgd.update_precond_kron_whiten_eq(QL, exprs, x)
    torch.testing.assert_close(times_p(*[q.conj() for q in Q], *Q, x), psgd.precond_grad_kron(QL, exprs, x))
    each, y = psgd.init_kron(x, dQ="QEP")[1][2], x
    for i, q in enumerate(Q):
        y = each[i](q, y)
        gram = grams[i](x, x.conj())
        torch.testing.assert_close((gram.diagonal() if q.ndim == 2 else gram).sum().real, x.abs().square().sum())
    torch.testing.assert_close(y, times_q(*Q, x))


def test_balancing_huge_factors_keeps_their_product():
    Q = [1e20 * torch.eye(3), 1e20 * torch.ones(2), 1e-10 * torch.ones(4)]
    psgd.balance_kron_precond(Q)
    assert [float(q.max()) for q in Q] == pytest.approx([1e10] * 3, rel=1e-5)


def test_small_helpers():
    u, v, x = gaussian(0, 6, 2), gaussian(1, 6, 2), gaussian(2, 6, 3)
    torch.testing.assert_close(psgd.IpUVtmatvec(u, v, x), (torch.eye(6) + u @ v.T) @ x)
    assert [psgd.lift2single(y).dtype for y in (x.bfloat16(), x.double())] == [torch.float32, torch.float64]
