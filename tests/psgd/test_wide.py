"""Wide factors take shortcuts, each of which must give what the plain products give."""

import pytest
import torch
from oracle.scenarios import gaussian

import psgd
from psgd._linalg.products import gram_matrix, has_bands, hermitian_product
from psgd._preconditioners.moves import MatrixStep, ThinStep

DTYPES = [torch.float64, torch.complex128]
# Two shapes share a long side's bank, one of them transposed. Another has its own, and one has bands.
SHAPES = [(96, 40), (40, 96), (96, 40), (96, 31), (200, 196), (7,)]


@pytest.fixture
def early_bands(monkeypatch):
    monkeypatch.setattr("psgd._linalg.products._BANDED_MIN_SIDE", 192)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float32])
@pytest.mark.parametrize("size", [512, 581])
def test_a_product_in_bands_is_the_product_and_exactly_hermitian(size, dtype):
    by_rows = gaussian(0, 2, size, 195, dtype=dtype) / 14
    assert has_bands(by_rows) and not has_bands(by_rows.real.bfloat16())
    for x in (by_rows, by_rows.mH.contiguous().mH):
        for result in (gram_matrix(x), hermitian_product(x, x.mH)):
            torch.testing.assert_close(result, x @ x.mH)
            assert torch.equal(result, result.mH)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [9, 260])
def test_each_form_of_the_step_makes_the_moves_that_it_names(size, dtype, early_bands):
    a, x = gaussian(0, 2, size, 4, dtype=dtype) / size, gaussian(1, 2, size, size, dtype=dtype)
    gamma, q, eye = torch.tensor([0.1, 0.3], dtype=dtype).view(2, 1, 1), x + x.mH, torch.eye(size, dtype=dtype)
    error = a @ a.mH - gamma * eye
    side = eye - 0.5 * error
    for step in (ThinStep(a, gamma), MatrixStep(error)):
        torch.testing.assert_close(step.left(x, 0.5), side @ x)
        torch.testing.assert_close(step.right(x, 0.5), x @ side)
        torch.testing.assert_close(step.upper(x), x - error.triu() @ x)
        torch.testing.assert_close(moved := step.both_sides(q, 0.5), side @ q @ side)
        assert torch.equal(moved, moved.mH)


def trained(dtype, shapes=SHAPES, steps=4, **options):
    params = [torch.zeros(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    optimizer = psgd.Kron(params, lr=1.0, preconditioner_update_probability=lambda step: float(step != 2), **options)
    for step in range(steps):
        for index, p in enumerate(params):
            p.grad = gaussian(10 * step + index, *p.shape, dtype=dtype) * (1 + index)
        optimizer.step()
    return optimizer, torch.cat([p.detach().flatten() for p in params])


def exact_norm(a):
    return torch.linalg.matrix_norm(a, 2)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dQ", psgd.geometries())
def test_long_sides_train_as_other_dense_factors_do(dQ, dtype, monkeypatch, early_bands):
    monkeypatch.setattr("psgd._preconditioners.kron.psd_norm_bound", exact_norm)  # Estimates differ by the side.
    shapes = SHAPES if dQ == "QUAD" else SHAPES[:4]
    optimizer, quick = trained(dtype, shapes, dQ=dQ)
    banks = [bank for unit in optimizer._arrangement.units for bank in unit.preconditioner.banks]
    assert sorted((len(bank.q), bank.keeps_p) for bank in banks if bank.is_long) == [(1, True), (3, True)]
    monkeypatch.setattr("psgd._execution.layout._FREELY_KEPT_ENTRIES", 0)
    torch.testing.assert_close(quick, trained(dtype, shapes, dQ=dQ)[1])
    monkeypatch.setattr("psgd._execution.layout.long_mode", lambda shape, dense: None)
    monkeypatch.setattr("psgd._linalg.products._BANDED_MIN_SIDE", 10**6)
    torch.testing.assert_close(quick, trained(dtype, shapes, dQ=dQ)[1])


@pytest.mark.slow
def test_a_compiled_kernel_takes_the_shortcuts_too(early_bands):
    shapes = [(96, 40), (96, 31), (192, 192)]
    torch.testing.assert_close(*(trained(torch.float64, shapes, 2, compile=each)[1] for each in (True, False)))


def whitened_spectrum(dtype, scale):
    mix = torch.linalg.qr(gaussian(0, 96, 96)).Q.float() * torch.logspace(0, -1.5, 96)
    gradients = scale * mix @ gaussian(1, 140, 96, 32).float()
    p = torch.zeros(96, 32, requires_grad=True)
    fits = {"preconditioner_update_probability": 1.0, "lr_preconditioner": 0.4}  # A higher rate leaves more noise in Q.
    optimizer = psgd.Kron([p], whiten_grad=True, preconditioner_dtype=dtype, **fits)
    for p.grad in gradients[:100]:
        optimizer.step()
    return torch.linalg.svdvals(torch.cat([optimizer.precondition(g)[0] for g in gradients[100:]], 1)) / 1280**0.5


@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e-5), (torch.float32, 1e20), (torch.bfloat16, 1.0)])
def test_a_long_side_whitens_as_well_in_low_precision_and_at_any_scale(dtype, scale):
    exact = whitened_spectrum(torch.float64, 1.0)
    assert exact.max() / exact.min() < 8  # The gradients' own range is 32-fold.
    torch.testing.assert_close(whitened_spectrum(dtype, scale), exact, rtol=0.05, atol=0)
