"""How white a stream of matrices is.

For rows or columns of length n with the second moment C, (tr C)²/(n·tr C²) is 1 if C is a multiple of the identity,
and k/n if k directions share all the power. Squaring a sample of C would add its noise to tr C², by an amount that
depends on the matrix's shape. The product of two independent samples has no such bias.

The estimate is noisiest in small matrices and in embeddings. A vector gives too few samples, and has none.
"""

import torch
from torch import Tensor


def as_matrices(x: Tensor) -> Tensor | None:
    """(T, ...) → (T, m, n) with m ≥ n > 1 and norms of 1, from the first axis and all the rest. Zeros give NaN."""
    sizes = [size for size in x.shape[1:] if size != 1]
    if len(sizes) < 2 or not x.numel():
        return None
    wide = x.reshape(len(x), sizes[0], -1).to(torch.promote_types(x.dtype, torch.float32))
    wide = wide / wide.abs().amax((1, 2), keepdim=True)  # Its squares might overflow or vanish.
    unit: Tensor = wide / torch.linalg.vector_norm(wide, dim=(1, 2), keepdim=True)
    return unit if unit.shape[1] >= unit.shape[2] else unit.mT


def overlaps(a: Tensor, b: Tensor) -> Tensor:
    """m·tr(AAᴴBBᴴ), n·tr(AᴴABᴴB) and a count of 1: (T, m, n) each → (3, T). All are 0 where A or B isn't finite."""
    long = (a.mH @ b).abs().square().sum((1, 2)) * a.shape[1]
    short = ((a.mH @ a) * (b.mH @ b).conj()).real.sum((1, 2)) * a.shape[2]
    found = torch.stack([long, short, torch.ones_like(long)])
    return found.where(found.isfinite().all(0), 0)


def whiteness(summed_overlaps: Tensor) -> Tensor:
    """The geometric mean of the rows' whiteness and the columns': (3, T) → (T,).

    Neither can exceed 1, but its estimate can, and by far where two batches share few rows of an embedding.
    """
    long, short, pairs = summed_overlaps
    return pairs / (long.maximum(pairs) * short.maximum(pairs)).sqrt()
