"""Computations that run unchanged on the reference psgd.py and on ours, with the same injected draws."""

import contextlib
import inspect
import io
from unittest import mock

import numpy as np
import torch

GEOMETRIES = ["Q0p5EQ1p5", "EQ", "QEQ", "QEP", "QUAD", "QUAD4P", "PRO4P"]


def gaussian(key, *shape, dtype=torch.float32):
    """From NumPy's frozen legacy generator, so that the numbers are the same everywhere."""
    parts = np.random.RandomState(key).standard_normal((2, *shape))
    return torch.tensor(parts[0] + 1j * parts[1] if dtype.is_complex else parts[0]).to(dtype)


class Draws:
    """Probes and coins as functions of the step, whichever implementation asks."""

    step = 0

    def like(self, x):
        return gaussian([self.step, x.numel()], x.numel(), dtype=x.dtype).view(x.shape)

    def uniform(self, *_):
        return torch.tensor(0.25 if self.step % 2 else 0.75)

    @contextlib.contextmanager
    def injected(self):
        with (
            mock.patch("torch.randn_like", self.like),
            mock.patch("torch.rand", self.uniform),
            contextlib.redirect_stdout(io.StringIO()),
        ):
            yield self


def coloured(x):
    """A fixed positive definite operator, applied along every axis."""
    for axis, size in enumerate(x.shape):
        root = gaussian([7, size], size, size, dtype=x.dtype)
        matrix = root @ root.mH / size + 0.3 * torch.eye(size)
        x = torch.tensordot(matrix, x, ([1], [axis])).movedim(0, axis)
    return x


def recorded(update, read):
    """`read()` after 1 and after 50 updates."""
    results = []
    with Draws().injected() as draws:
        for draws.step in range(50):
            update(draws.step)
            if draws.step in (0, 49):
                results.append(read().reshape(-1)[:96].clone())
    return results


def kron_function(psgd, criterion, dQ, shape, dtype):
    x = gaussian(1, *shape, dtype=dtype)
    QL, exprs = psgd.init_kron(x, 0.8, float("inf"), 2.0, dQ)
    function = getattr(psgd, f"update_precond_kron_{criterion}_{dQ.lower()}")

    def update(step):
        v = gaussian([2, step], *shape, dtype=dtype)
        function(QL, exprs, *([v] if criterion == "newton" else []), coloured(v))

    return recorded(update, lambda: exprs[0](*QL[0], x) if "4P" in dQ else psgd.precond_grad_kron(QL, exprs, x))


def dense_function(psgd, dQ, size):
    # In float32 the reference's PRO4P is 4e-5 from its own float64 result, so float64 is the oracle.
    dtype = torch.float32 if hasattr(psgd, "Geometry") else torch.float64
    Q, L, x = (y.to(dtype) for y in (0.8 * torch.eye(size), torch.zeros(()), gaussian(1, size, 1)))

    def update(step):
        v = gaussian([2, step], size)
        getattr(psgd, f"update_precond_dense_{dQ.lower()}")(Q, L, v[:, None].to(dtype), coloured(v)[:, None].to(dtype))

    return recorded(update, lambda: Q @ x if "4P" in dQ else Q.T @ Q @ x)


def lra_function(psgd, criterion, rank):
    UVd = [0.1 * gaussian(3, 20, rank), 0.05 * gaussian(4, 20, rank), torch.ones(20, 1)]
    L = [torch.zeros(()) for _ in range(3)]

    def update(step):
        v = gaussian([2, step], 20)
        pair = [coloured(v)[:, None]] if criterion == "_whiten" else [v[:, None], coloured(v)[:, None]]
        getattr(psgd, f"update_precond_lra{criterion}")(UVd, L, *pair)

    return recorded(update, lambda: psgd.precond_grad_lra(UVd, gaussian(1, 20, 1)))


def trained(psgd, name, options):
    """The distance that parameters of several shapes have moved on a noisy non-quadratic loss."""
    shapes = [(4, 3), (4, 3), (5,), (), (3, 1, 2, 3)]
    params = [gaussian([5, i], *shape, dtype=torch.float64).requires_grad_() for i, shape in enumerate(shapes)]
    start = torch.cat([p.detach().flatten() for p in params])
    draws = Draws()
    low_rank = [gaussian(key, len(start), options.get("rank_of_approximation", 10)).double() for key in (8, 9)]

    def closure():
        total = sum((p * coloured(p)).sum() + 0.1 * (p**4).sum() for p in params) + 0.1 * params[2].sum() * params[3]
        flat = torch.cat([p.flatten() for p in params])
        loss = total + flat @ gaussian([6, draws.step], len(flat), dtype=flat.dtype)
        if name in ("Apollo", "AccSGD"):
            optimizer.zero_grad()
            loss.backward()
        return loss

    def our_normal(_, like):
        if name.startswith("LRA") and like.ndim == 3 and like.shape[2] == len(start):
            return low_rank.pop(0).T[None].contiguous()
        if inspect.currentframe().f_back.f_code.co_name == "_move":  # Each member of a stack gets its solo draw.
            return torch.stack([draws.like(member) for member in like])
        return draws.like(like)

    with draws.injected(), contextlib.ExitStack() as patches:
        if hasattr(psgd, "Geometry"):
            patches.enter_context(mock.patch("psgd._preconditioners.noise.PrivateNoise.normal", our_normal))
            patches.enter_context(
                mock.patch("psgd._preconditioners.noise.PrivateNoise.coin", lambda _, p: draws.uniform() < p)
            )
            limit = {"Whiten": "grad_clip_max_amp", "Newton": "grad_clip_max_norm"}.get(name[-6:])
            unclipped = {limit: float("inf")} if limit else {}  # The reference's default
            optimizer = getattr(psgd, name)(params, **unclipped | options)
        else:
            with mock.patch("torch.randn", lambda *_, **__: low_rank.pop(0)):
                optimizer = getattr(psgd, name)(params, **options)
        results = []
        for draws.step in range(50):
            optimizer.step(closure)
            if draws.step in (0, 49):
                results.append(torch.cat([p.detach().flatten() for p in params]) - start)
    return results


def signatures(psgd):
    public = [x for name, x in vars(psgd).items() if callable(x) and not name.startswith("_")]
    return {
        x.__name__: [
            [p.name, repr(p.default)] for p in inspect.signature(x).parameters.values() if p.kind != p.KEYWORD_ONLY
        ]
        for x in public
        if not (inspect.isclass(x) and x.__name__ == "Step")
    }


# The relative errors allowed after 1 and 50 updates.
SMALL_KRON, LARGE_KRON, DENSE = (1e-5, 1e-3), (1e-3, 1e-2), (1e-6, 3e-5)
SCENARIOS = {}
for dQ in GEOMETRIES:
    for criterion in ("whiten", "newton"):
        for shape, dtype, tolerance in [
            ((), torch.float32, SMALL_KRON),
            ((7,), torch.float32, SMALL_KRON),
            ((8, 6), torch.float32, SMALL_KRON),
            ((8, 6), torch.complex64, SMALL_KRON),
            ((30, 3), torch.float32, SMALL_KRON),
            ((6, 1, 4, 3, 2), torch.complex64, SMALL_KRON),
            ((64, 48), torch.float32, LARGE_KRON),
        ]:
            key = f"kron_{criterion}-{dQ}-{'x'.join(map(str, shape))}-{str(dtype)[6:]}"
            SCENARIOS[key] = (kron_function, (criterion, dQ, shape, dtype), tolerance)
    for size in (12, 150):
        SCENARIOS[f"dense-{dQ}-{size}"] = (dense_function, (dQ, size), DENSE)
for criterion in ("", "_whiten", "_newton"):
    for rank in (0, 3):
        SCENARIOS[f"lra{criterion}-{rank}"] = (lra_function, (criterion, rank), DENSE)

WHITEN = [{}, {"momentum": 0.9, "whiten_grad": False, "grad_clip_max_amp": 0.7, "preconditioner_init_scale": 0.9}]
NEWTON = [{}, {"momentum": 0.9, "exact_hessian_vector_product": False, "grad_clip_max_norm": 2.0}]
CLASSES = [
    *[("KronWhiten", {"dQ": dQ, **more}, SMALL_KRON) for dQ in GEOMETRIES for more in WHITEN],
    *[("KronNewton", {"dQ": dQ, **more}, SMALL_KRON) for dQ in GEOMETRIES for more in NEWTON],
    *[("DenseNewton", {"dQ": dQ, **more}, DENSE) for dQ in GEOMETRIES for more in NEWTON],
    *[("LRAWhiten", {"rank_of_approximation": r, **more}, DENSE) for r in (0, 4) for more in WHITEN],
    *[("LRANewton", {"rank_of_approximation": r, **more}, DENSE) for r in (0, 4) for more in NEWTON],
    *[("Apollo", more, (1e-12, 1e-10)) for more in ({}, {"lr": 0.1, "warmup": 10, "weight_decay": 0.1})],
    *[("AccSGD", more, (1e-12, 1e-10)) for more in ({}, {"kappa": 50.0, "xi": 3.0, "weight_decay": 0.1})],
]
for name, options, tolerance in CLASSES:
    SCENARIOS["-".join([name, *map(str, options.values())])] = (trained, (name, options), tolerance)
