"""Contractions of a stacked tensor X, (B, n₁, …, n_k), with one factor for each of its modes.

A factor is (B, nᵢ, nᵢ) if dense and (B, nᵢ) if diagonal. Products on tiny modes, such as a convolution's
3×3, run far below the processor's speed, so a run of them is treated as one mode.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from psgd._linalg.numerics import cast, lifted
from psgd._linalg.products import gram_matrix, product

# The largest product of sizes in a run. It admits a 5×5 kernel; past it, the fused factor costs more than it saves.
_FUSED_SIZE = 32


@lru_cache(maxsize=1024)
def _runs(shape: tuple[int, ...], dense: tuple[bool, ...]) -> tuple[range, ...]:
    """The modes, split into runs that are contracted together."""
    runs: list[range] = []
    for mode in range(len(shape)):
        fuses = mode > 1 and dense[mode] and dense[mode - 1]
        if fuses and math.prod(shape[runs[-1].start : mode + 1]) <= _FUSED_SIZE:
            runs[-1] = range(runs[-1].start, mode + 1)
        else:
            runs.append(range(mode, mode + 1))
    return tuple(runs)


def _kronecker(factors: Sequence[Tensor]) -> Tensor:
    result = factors[0]
    for factor in factors[1:]:
        size = result.shape[1] * factor.shape[1]
        result = (result.unsqueeze(2).unsqueeze(4) * factor.unsqueeze(1).unsqueeze(3)).reshape(-1, size, size)
    return result


def multiply(factors: Sequence[Tensor], x: Tensor, are_hermitian: bool = False) -> Tensor:
    """(F₁ ⊗ … ⊗ F_k)·vec(X), as a new tensor in X's shape. Hermitian factors spare BLAS a slow transpose."""
    if len(factors) == 1:
        return factors[0] * x if factors[0].ndim == 2 else torch.bmm(x.unsqueeze(1), factors[0].mT).squeeze(1)
    if len(factors) == 2:
        rows, columns = factors
        x = product(rows, x) if rows.ndim == 3 else x * rows.unsqueeze(2)
        if columns.ndim == 2:
            return x.mul_(columns.unsqueeze(1))
        return product(x, columns.conj() if are_hermitian else columns.mT)
    shape = x.shape
    # Each product takes the last mode and leaves it first, so a full turn needs no transposed copy.
    for run in reversed(_runs(shape[1:], tuple(factor.ndim == 3 for factor in factors))):
        factor = _kronecker(factors[run.start : run.stop])
        x = x.reshape(shape[0], -1, factor.shape[1]).mT
        x = product(factor, x) if factor.ndim == 3 else x * factor.unsqueeze(2)
    return x.reshape(shape)


def along(factor: Tensor, x: Tensor, mode: int) -> Tensor:
    """A dense factor times one mode of the matrices X, (B, n₁, n₂)."""
    return product(x, factor.mT) if mode else product(factor, x)


def solve_adjoint(factors: Sequence[Tensor], x: Tensor) -> Tensor:
    """(F₁ ⊗ … ⊗ F_k)⁻ᴴ·vec(X) for upper triangular factors, solved in at least float32."""
    shape, dtype = x.shape, x.dtype
    x = lifted(x)
    for run in reversed(_runs(shape[1:], tuple(factor.ndim == 3 for factor in factors))):
        factor = _kronecker([lifted(f) for f in factors[run.start : run.stop]])
        x = x.reshape(shape[0], -1, factor.shape[1]).mT
        if factor.ndim == 3:
            x = torch.linalg.solve_triangular(factor.mH, x, upper=False)
        else:
            x = x / factor.conj()[:, :, None]
    return cast(x.reshape(shape), dtype)


def grams(x: Tensor, outs: Sequence[Tensor], without: int | None = None) -> None:
    """Write X₍ᵢ₎X₍ᵢ₎ᴴ, with X₍ᵢ₎ the mode-i unfolding, to outs[i]: all of it, or its diagonal if (B, nᵢ).

    Of a matrix, the mode `without` is passed over.
    """
    members, shape = x.shape[0], x.shape[1:]
    if len(outs) == 1 and outs[0].ndim == 2:
        torch.mul(x, x.conj(), out=outs[0])
        return
    if len(outs) == 2:
        for mode, (unfolded, out) in enumerate(zip((x, x.mT), outs)):
            if mode == without:
                continue
            if out.ndim == 3:
                gram_matrix(unfolded, out)
            else:
                torch.sum(x * x.conj(), 2 - mode, out=out)
        return
    for run in _runs(shape, tuple(out.ndim == 3 for out in outs)):
        sizes, out = shape[run.start : run.stop], outs[run.start]
        parts = x.reshape(members, math.prod(shape[: run.start]), math.prod(sizes), -1)
        if out.ndim == 2:
            torch.sum(parts * parts.conj(), (1, 3), out=out)
            continue
        unfolded = parts.transpose(1, 2).flatten(2)
        if len(run) == 1:
            gram_matrix(unfolded, out)
            continue
        fused = gram_matrix(unfolded)
        for i, mode in enumerate(run):
            split = (math.prod(sizes[:i]), sizes[i], math.prod(sizes[i + 1 :]))
            traced = fused.view(members, *split, *split).diagonal(dim1=1, dim2=4).diagonal(dim1=2, dim2=4)
            torch.sum(traced, (3, 4), out=outs[mode])
