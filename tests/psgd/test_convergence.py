import pytest
import torch
from variants import GEOMETRIES, bowl, feed, flat, parameters

import psgd


def positive(size, dtype=torch.float64):
    basis = torch.linalg.qr(torch.randn(size, size, dtype=dtype)).Q
    return basis * torch.logspace(-0.5, 0.5, size) @ basis.mH


def error_of_p(optimizer, x, operator):
    """‖PH − I‖₂, where `operator` applies H."""
    eye = torch.eye(x.numel(), dtype=x.dtype)
    columns = [optimizer.precondition(operator(e.view(x.shape)))[0].flatten() for e in eye]
    return torch.linalg.matrix_norm(torch.stack(columns) - eye, 2)


def fit(make, x, operator, steps, whitening=False):
    optimizer = make([x], lr=0.0, preconditioner_init_scale=1.0, lr_preconditioner=0.5)
    assert error_of_p(optimizer, x, operator) > 1
    for i in range(steps):
        if whitening:
            optimizer.lr_preconditioner = min(0.3, steps / 125 / (i + 1))
            feed(optimizer, [x], [operator(torch.randn_like(x))])
        else:
            optimizer.step(lambda: (x.conj() * operator(x)).real.sum() / 2)
    return error_of_p(optimizer, x, operator)


@pytest.mark.parametrize("dQ", GEOMETRIES)
@pytest.mark.parametrize("dtype", [torch.float64, torch.complex128])
@pytest.mark.parametrize(("cls", "steps", "tolerance"), [(psgd.KronNewton, 500, 2e-3), (psgd.KronWhiten, 1000, 0.3)])
def test_kron_finds_a_kronecker_inverse(cls, steps, tolerance, dtype, dQ):
    left, right = positive(4, dtype), positive(4, dtype)
    (x,) = parameters([(4, 4)], dtype)
    whitening = cls is psgd.KronWhiten
    assert fit(lambda *a, **k: cls(*a, dQ=dQ, **k), x, lambda y: left @ y @ right, steps, whitening) < tolerance


@pytest.mark.parametrize("dQ", GEOMETRIES)
def test_dense_finds_the_inverse_hessian(dQ):
    hessian = positive(5)
    (x,) = parameters([(5,)], torch.float64)
    assert fit(lambda *a, **k: psgd.DenseNewton(*a, dQ=dQ, **k), x, hessian.__matmul__, 600) < 2e-3


@pytest.mark.parametrize("rank", [0, 3])
@pytest.mark.parametrize(("cls", "tolerance"), [(psgd.LRANewton, 0.02), (psgd.LRAWhiten, 0.3)])
@pytest.mark.slow
def test_lra_finds_a_diagonal_plus_low_rank_inverse(cls, tolerance, rank):
    u = torch.randn(8, min(rank, 1), dtype=torch.float64)
    hessian = torch.logspace(-0.5, 0.5, 8, dtype=torch.float64).diag() + u @ u.T / 2
    (x,) = parameters([(8,)], torch.float64)
    assert fit(lambda p, **k: cls(p, rank, **k), x, hessian.__matmul__, 8000, cls is psgd.LRAWhiten) < tolerance


@pytest.mark.parametrize("cls", [psgd.KronWhiten, psgd.KronNewton, psgd.DenseNewton])
def test_a_registered_move_may_use_its_input_twice(cls, monkeypatch):
    monkeypatch.setattr("psgd._preconditioners.geometry._registry", dict(psgd._preconditioners.geometry._registry))
    psgd.register_geometry(psgd.Geometry("twice", lambda q, step: (step.right(q) + step.right(q)) / 2))
    ends = []
    for dQ in ("QEQ", "twice"):
        params = parameters()
        optimizer = cls(params, dQ=dQ, seed=0)
        for _ in range(10):
            optimizer.step(lambda params=params: bowl(params))
        ends.append(flat(params))
    torch.testing.assert_close(*ends)


def test_dense_qeq_and_quad4p_are_one_method():
    ends = []
    for dQ in ("QEQ", "QUAD4P"):
        params = parameters(dtype=torch.float64)
        optimizer = psgd.DenseNewton(params, dQ=dQ, seed=0)
        for _ in range(30):
            optimizer.step(lambda params=params: bowl(params))
        ends.append(flat(params))
    torch.testing.assert_close(*ends, rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("dQ", GEOMETRIES)
def test_large_tensors_take_the_same_path_as_small_ones(dQ):
    """Wide enough for oneDNN, byte noise and several units; float64 takes none of the float32 fast paths."""
    shapes = [(300, 200), (200, 300), (300, 200), (48, 48, 3, 3), (400, 400)]
    ends = []
    for dtype in (torch.float32, torch.float64):
        params = [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]
        optimizer = psgd.KronWhiten(params, dQ=dQ, momentum=0.9, preconditioner_init_scale=1.0, seed=0)
        for i in range(3):
            torch.manual_seed(i)
            feed(optimizer, params, [3 * torch.randn(shape).to(dtype) for shape in shapes])
        ends.append(flat(params).double())
    assert torch.dist(*ends) < 0.01 * ends[1].norm()
