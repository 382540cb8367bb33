"""Stacked matrix products, through whichever of torch's kernels suits the size."""

import torch
from torch import Tensor

from psgd._linalg.numerics import may_read, opaque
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
    return x if x.mT.is_contiguous() else x.contiguous()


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
