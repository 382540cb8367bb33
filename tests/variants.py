"""Every optimizer variant, and ways to drive one."""

import functools
import sys

import pytest
import torch

import psgd

LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
# The defaults that differ from the original's and the first releases', as signatures show them.
CLIPPED_BY_DEFAULT = {("grad_clip_max_amp", "inf"): "(2.0, 10.0)", ("grad_clip_max_norm", "inf"): "None"}
GEOMETRIES = ["Q0.5EQ1.5", "EQ", "QEQ", "QEP", "QUAD", "QUAD4P", "PRO4P"]


def _variant(cls, **options):
    return pytest.param(functools.partial(cls, **options), id="-".join([cls.__name__, *map(str, options.values())]))


def _low_rank(cls):
    return [_variant(cls, rank_of_approximation=rank) for rank in (0, 3)]


WHITENING = [_variant(psgd.KronWhiten, dQ=dQ) for dQ in GEOMETRIES] + _low_rank(psgd.LRAWhiten)
NEWTON = [_variant(cls, dQ=dQ) for cls in (psgd.KronNewton, psgd.DenseNewton) for dQ in GEOMETRIES]
NEWTON += _low_rank(psgd.LRANewton)
VARIANTS = WHITENING + NEWTON
WHITENING_CLASSES = [psgd.KronWhiten, psgd.LRAWhiten]
NEWTON_CLASSES = [psgd.KronNewton, psgd.LRANewton, psgd.DenseNewton]
PSGD_CLASSES = WHITENING_CLASSES + NEWTON_CLASSES
CLASSES = [*PSGD_CLASSES, psgd.Apollo, psgd.AccSGD]


def parameters(shapes=((4, 3), (4, 3), (5,), ()), dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, dtype=dtype, generator=generator).requires_grad_() for shape in shapes]


def flat(tensors):
    return torch.cat([x.detach().flatten() for x in tensors])


def bowl(params):
    return sum((i + 1) * (p.abs() ** 2).sum() + (p.abs() ** 4).sum() / 4 for i, p in enumerate(params))


def step(optimizer, loss):
    """One step on loss(), by the closure convention of the optimizer's class."""
    if isinstance(optimizer, psgd.Apollo | psgd.AccSGD):
        optimizer.zero_grad()
        loss().backward()
        return optimizer.step()
    return optimizer.step(loss)


def feed(optimizer, params, gradients, curvature=1.0):
    """One step with the given gradients and the Hessian curvature·I."""

    def loss():
        offsets = [p - p.detach() for p in params]
        return sum(
            (x * g.conj()).real.sum() + (x.conj() * curvature * x).real.sum() / 2 for x, g in zip(offsets, gradients)
        )

    step(optimizer, loss)


def clipping(make, limit=1.0):
    cls = getattr(make, "func", make)
    return {"grad_clip_max_amp" if cls in WHITENING_CLASSES else "grad_clip_max_norm": limit}


def state_tensors(optimizer):
    values = [value for state in optimizer.state.values() for value in state.values()]
    return [x for value in values for x in (value if isinstance(value, list) else [value]) if torch.is_tensor(x)]
