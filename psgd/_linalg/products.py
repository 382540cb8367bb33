"""Stacked matrix products, through whichever of torch's kernels suits the size."""

import torch
from torch import Tensor

from psgd._linalg.numerics import at_least_single, constant, may_read, opaque
from psgd._torch_private import onednn_linear

# torch's BLAS, MKL, uses AVX-512 only on Intel's processors. On others, oneDNN is up to twice as fast. A oneDNN
# call has a fixed cost, so it gets only large products. The choice is by rule, not by timing, so that
# results repeat bit for bit.
_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "Intel" not in torch.cpu.get_capabilities().get("cpu_name", "")
)
_ONEDNN_MIN_MULTIPLIES = 2_000_000
_KERNELS_MIN_MULTIPLIES = 8_000_000  # From a compiled kernel, the call costs more.
_ONEDNN_MIN_SIDE = 32
# torch has no product with a Hermitian result, so that is made in bands of rows. On a smaller product, or in half
# precision, their copies cost more than they save.
_BANDS, _BANDED_MIN_SIDE, _BANDED_MIN_INNER = 6, 512, 192
# The smallest side at which a CPU copies a transposed matrix faster alone, in tiles, than as a member of a stack.
_TILED_SIDE = 256


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    _, rows, inner = a.shape
    columns = b.shape[2]
    return (
        rows * inner * columns >= (_ONEDNN_MIN_MULTIPLIES if may_read() else _KERNELS_MIN_MULTIPLIES)
        and min(rows, inner, columns) >= _ONEDNN_MIN_SIDE
        and _HAS_ONEDNN
        and a.is_cpu
        and a.dtype is torch.float32
        and bool(torch.backends.mkldnn.enabled)
        and not (a.requires_grad or b.requires_grad)
    )


def _packed(x: Tensor) -> Tensor:
    """Without gaps, in the order that it has: a copy that transposes is many times slower."""
    return x.mT.contiguous().mT if x.stride(0) == 1 else x.contiguous()


def _by_onednn(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    parts = [onednn_linear(x, _packed(y)) for x, y in zip(a, b.mT)]
    return parts[0][None] if len(parts) == 1 and out is None else torch.stack(parts, out=out)


@opaque(torch.bmm)
def _large_product(a: Tensor, b: Tensor) -> Tensor:
    """The compiler refuses oneDNN's own operation unless one side is a constant."""
    return _by_onednn(a, b)


def product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """(B, m, k) × (B, k, n) → (B, m, n)."""
    if not _suits_onednn(a, b):
        return torch.bmm(a, b) if out is None else torch.bmm(a, b, out=out)
    if may_read():
        return _by_onednn(a, b, out)
    result = _large_product(a, b)
    return result if out is None else out.copy_(result)


def add_product(base: Tensor, a: Tensor, b: Tensor, alpha: float) -> Tensor:
    """base + alpha·ab."""
    if _suits_onednn(a, b):
        return torch.add(base, product(a, b), alpha=alpha)
    return torch.baddbmm(base, a, b, alpha=alpha)


def _copied_in_tiles(x: Tensor) -> Tensor:
    """A contiguous copy of a stack of transposed matrices."""
    copy = x.new_empty(x.shape)
    for target, member in zip(copy, x):
        target.copy_(member)
    return copy


def plus_adjoint(x: Tensor) -> Tensor:
    """X + Xᴴ, as a new tensor: (B, n, n) → (B, n, n)."""
    if x.is_cpu and may_read() and x.shape[1] >= _TILED_SIDE:
        return _copied_in_tiles(x.mH).add_(x)
    return x + x.mH


def hermitian_part(x: Tensor) -> Tensor:
    return plus_adjoint(x).mul_(constant(0.5, x.dtype))


def has_bands(a: Tensor) -> bool:
    """Whether `hermitian_product` saves work on a·b. If so, its result is exactly Hermitian."""
    is_large = a.shape[1] >= _BANDED_MIN_SIDE and a.shape[2] >= _BANDED_MIN_INNER
    return is_large and a.is_cpu and a.dtype is at_least_single(a.dtype)


@opaque(torch.bmm)
def _in_bands(a: Tensor, b: Tensor) -> Tensor:
    size = a.shape[1]
    height = 16 * -(-size // (16 * _BANDS))
    result = a.new_empty(len(a), size, size)
    for start in range(0, size, height):
        band, below = slice(start, start + height), slice(start + height, None)
        rows = product(a[:, band], b[:, :, start:])
        result[:, band, band] = hermitian_part(rows[:, :, :height])
        result[:, band, below] = rows[:, :, height:]
        result[:, below, band] = rows[:, :, height:].mH
    return result


def hermitian_product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """`product`, where that is known to be Hermitian. Of a large one, only the upper half is computed."""
    if not has_bands(a):
        return product(a, b, out)
    return _in_bands(a, b) if out is None else out.copy_(_in_bands(a, b))


def gram_matrix(x: Tensor, out: Tensor | None = None) -> Tensor:
    """XXᴴ: (B, n, m) → (B, n, n)."""
    if has_bands(x) and not x.is_contiguous():  # Or each band would transpose its rows anew.
        x = _copied_in_tiles(x) if may_read() else x.contiguous()
    return hermitian_product(x, x.mH, out)
