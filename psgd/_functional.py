"""The functions of Xi-Lin Li's psgd.py, with his arguments and layouts, as adapters over the stacked core.

They change their state arguments in place, and draw from torch's global generator.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import opt_einsum
import torch
from torch import Tensor

from psgd._linalg import procrustes
from psgd._linalg.norms import norm_bound, psd_norm_bound
from psgd._linalg.numerics import at_least_single, cast, lifted, peak, state_dtype
from psgd._preconditioners.dense import Dense
from psgd._preconditioners.geometry import find_geometry
from psgd._preconditioners.kron import Bank, Kronecker, balance_, dense_modes, initial_factors
from psgd._preconditioners.lra import LowRank, low_rank_product
from psgd._preconditioners.moves import Fit
from psgd._preconditioners.noise import GlobalNoise

__all__ = [
    "IpUVtmatvec",
    "balance_kron_precond",
    "init_kron",
    "lift2single",
    "norm_lower_bound_skh",
    "norm_lower_bound_spd",
    "precond_grad_kron",
    "precond_grad_lra",
    "procrustes_step2",
    "procrustes_step3",
    "update_precond_dense_eq",
    "update_precond_dense_pro4p",
    "update_precond_dense_q0p5eq1p5",
    "update_precond_dense_qep",
    "update_precond_dense_qeq",
    "update_precond_dense_quad",
    "update_precond_dense_quad4p",
    "update_precond_kron_eq",
    "update_precond_kron_newton_eq",
    "update_precond_kron_newton_pro4p",
    "update_precond_kron_newton_q0p5eq1p5",
    "update_precond_kron_newton_qep",
    "update_precond_kron_newton_qeq",
    "update_precond_kron_newton_quad",
    "update_precond_kron_newton_quad4p",
    "update_precond_kron_whiten_eq",
    "update_precond_kron_whiten_pro4p",
    "update_precond_kron_whiten_q0p5eq1p5",
    "update_precond_kron_whiten_qep",
    "update_precond_kron_whiten_qeq",
    "update_precond_kron_whiten_quad",
    "update_precond_kron_whiten_quad4p",
    "update_precond_lra",
    "update_precond_lra_newton",
    "update_precond_lra_whiten",
]

Tensors = Sequence[Tensor]


def lift2single(x: Tensor) -> Tensor:
    """x in at least float32."""
    return lifted(x)


def _stack_of_one(x: Tensor) -> Tensor:
    return x.view(1, 1) if x.ndim == 0 else x[None]


def _with_range(x: Tensor) -> Tensor:
    return cast(_stack_of_one(x), state_dtype(x.dtype))


def norm_lower_bound_spd(A: Tensor, k: int = 32, half_iters: int = 2) -> Tensor:
    """A lower bound on ‖A‖₂ for positive semi-definite A, by 2·half_iters power steps on k vectors."""
    return cast(psd_norm_bound(_with_range(A), k, half_iters)[0], A.dtype.to_real())


def norm_lower_bound_skh(A: Tensor, k: int = 32, half_iters: int = 2) -> Tensor:
    """A lower bound on ‖A‖₂ for skew-Hermitian A, by 2·half_iters power steps on k vectors."""
    a = _with_range(A)
    return cast(norm_bound(a, peak(a), k, half_iters)[0], A.dtype.to_real())


@torch.no_grad()
def procrustes_step2(Q: Tensor, max_step_size: float = 1 / 8) -> None:
    """Rotate Q towards positive definite, with the rotation expanded to second order."""
    Q.copy_(procrustes.second_order(_with_range(Q), max_step_size)[0])


@torch.no_grad()
def procrustes_step3(Q: Tensor, max_step_size: float = 1 / 3) -> None:
    """Rotate Q towards positive definite, with the rotation expanded to third order."""
    Q.copy_(procrustes.third_order(Q[None], max_step_size, 1)[0])


def _expressions(shape: Sequence[int], factors: Tensors) -> dict[str, Any]:
    """The contractions that scripts may call: P·x, Q·x, each mode's Gram matrix, and each qᵢ·x."""
    modes = range(len(factors))
    old, mid, new = ([opt_einsum.get_symbol(3 * i + k) if shape else "" for i in modes] for k in range(3))
    dense = [q.ndim == 2 for q in factors]
    mid, new = ([own if is_dense else same for own, same, is_dense in zip(s, old, dense)] for s in (mid, new))

    def pair(i: int, rows: list[str], columns: list[str]) -> str:
        return rows[i] + columns[i] if dense[i] else old[i]

    def only(i: int) -> str:
        return "".join(new[j] if j == i else old[j] for j in modes)

    def plan(inputs: list[str], output: str, shapes: list[Any]) -> Any:
        return opt_einsum.contract_expression(f"{','.join(inputs)}->{output}", *map(tuple, shapes))

    x, y, shapes = "".join(old), "".join(new), [q.shape for q in factors]
    twice = [pair(i, mid, side) for side in (new, old) for i in modes]
    return {
        "P": plan([*twice, x], y, [*shapes, *shapes, shape]),
        "Q": plan([*(pair(i, new, old) for i in modes), x], y, [*shapes, shape]),
        "grams": tuple(plan([only(i), x], pair(i, new, old), [shape, shape]) for i in modes),
        "each": tuple(plan([pair(i, new, old), x], only(i), [shapes[i], shape]) for i in modes),
    }


def init_kron(
    t: Tensor, Scale: float | Tensor = 1.0, max_size: float = math.inf, max_skew: float = 1.0, dQ: str = "Q0.5EQ1.5"
) -> list[Any]:
    """[[Q, L], exprs] for tensors like t, with Q = Scale·I. Dense factors are (n, n), diagonal ones (n,)."""
    geometry = find_geometry(dQ)
    wide = at_least_single(t.dtype).to_real()
    scale = torch.as_tensor(Scale, dtype=wide, device=t.device).detach().view(1) ** (2 if geometry.fits_p else 1)
    shape = t.shape or (1,)
    stacks = initial_factors(shape, dense_modes(shape, max_size, max_skew), scale, t.dtype)
    factors = [q[0] if t.ndim else q.view(()) for q in stacks]
    lipschitz = [torch.zeros((), dtype=wide, device=t.device) for _ in factors]
    exprs = _expressions(t.shape, factors)
    third = {"plain": (), "scaled": (exprs["each"],), "triangular": (exprs["Q"],)}[geometry.probes]
    return [[factors, lipschitz], (exprs["Q" if geometry.fits_p else "P"], exprs["grams"], *third)]


@torch.no_grad()
def balance_kron_precond(Q: Tensors) -> None:
    """Give the factors the same largest entry, leaving their product unchanged."""
    balance_([_stack_of_one(q) for q in Q])


def _kron(dQ: str, QL: Sequence[Tensors], size: int) -> Kronecker:
    banks = [Bank(q, x.view(1), [size / q.shape[1]]) for q, x in zip(map(_with_range, QL[0]), QL[1])]
    return Kronecker(find_geometry(dQ), banks, [[1]] * len(banks), [[(i, 0) for i in range(len(banks))]])


@torch.no_grad()
def _fit_kron(dQ: str, QL: Sequence[Tensors], v: Tensor | None, h: Tensor, fit: Fit, damp: bool = True) -> None:
    kron = _kron(dQ, QL, h.numel())
    kron.fit(None if v is None else [_with_range(v)], [_with_range(h)], fit, damp)
    for q, bank in zip(QL[0], kron.banks):
        if q.dtype != bank.q.dtype:
            q.copy_(bank.q.view_as(q))


def precond_grad_kron(QL: Sequence[Tensors], exprs: Any, G: Tensor) -> Tensor:
    """QᴴQ·G. The geometries that fit P directly use `exprs[0](*Q, G)` instead."""
    return cast(_kron("QEQ", QL, G.numel()).apply([_with_range(G)])[0], G.dtype).reshape(G.shape)


def update_precond_kron_eq(
    QL: Sequence[Tensors], exprs: Any, V: Tensor, Hvp: Tensor, lr: float = 0.1, betaL: float = 0.9
) -> None:
    """Fit triangular Kron factors to the pair (V, Hvp), without damping."""
    _fit_kron("EQ", QL, V, Hvp, Fit(lr, betaL, 0.0, GlobalNoise()), damp=False)


def _named(function: Callable[..., None], family: str, dQ: str) -> Callable[..., None]:
    function.__name__ = function.__qualname__ = f"update_precond_{family}_{dQ.lower()}"
    function.__doc__ = f"{function.__doc__} The geometry is {dQ}."
    return function


def _kron_whiten_update(dQ: str) -> Callable[..., None]:
    def update(
        QL: Sequence[Tensors], exprs: Any, G: Tensor, lr: float = 0.1, betaL: float = 0.9, damping: float = 1e-9
    ) -> None:
        """Fit Kron factors to whiten G."""
        _fit_kron(dQ, QL, None, G, Fit(lr, betaL, damping, GlobalNoise()))

    return _named(update, "kron_whiten", dQ)


def _kron_newton_update(dQ: str) -> Callable[..., None]:
    def update(
        QL: Sequence[Tensors],
        exprs: Any,
        V: Tensor,
        Hvp: Tensor,
        lr: float = 0.1,
        betaL: float = 0.9,
        damping: float = 1e-9,
    ) -> None:
        """Fit Kron factors to the pair (V, Hvp)."""
        _fit_kron(dQ, QL, V, Hvp, Fit(lr, betaL, damping, GlobalNoise()))

    return _named(update, "kron_newton", dQ)


def _dense_update(dQ: str) -> Callable[..., None]:
    def update(
        Q: Tensor, L: Tensor, v: Tensor, h: Tensor, lr: float = 0.1, betaL: float = 0.9, damping: float = 1e-9
    ) -> None:
        """Fit Q, (n, n), to the pair of columns (v, h), each (n, 1)."""
        with torch.no_grad():
            dense = Dense(find_geometry(dQ), _with_range(Q), L.view(1))
            dense.fit([cast(v.T, dense.q.dtype)], [cast(h.T, dense.q.dtype)], Fit(lr, betaL, damping, GlobalNoise()))
            if Q.dtype != dense.q.dtype:
                Q.copy_(dense.q[0])

    return _named(update, "dense", dQ)


def IpUVtmatvec(U: Tensor, V: Tensor, x: Tensor) -> Tensor:
    """(I + UVᵀ)·x for U and V (n, r), and x (n, k)."""
    return low_rank_product(U.T[None], V.T[None], x.T[None])[0].T


def _low_rank(UVd: Tensors, Luvd: Tensors = ()) -> LowRank:
    ut, vt, d = (_with_range(x.T) for x in UVd)
    return LowRank(ut, vt, d, [x.view(1) for x in Luvd])


def precond_grad_lra(UVd: Tensors, g: Tensor) -> Tensor:
    """QᵀQ·g with Q = (I + UVᵀ)·diag(d), for U and V (n, r), d (n, 1) and g (n, k)."""
    low_rank = _low_rank(UVd)
    return cast(low_rank.times_p(_with_range(g.T))[0].T, g.dtype)


@torch.no_grad()
def _fit_lra(UVd: Tensors, Luvd: Tensors, v: Tensor | None, h: Tensor, fit: Fit, damp: bool = True) -> None:
    low_rank = _low_rank(UVd, Luvd)
    dtype = low_rank.d.dtype
    low_rank.fit(None if v is None else [cast(v.T, dtype)], [cast(h.T, dtype)], fit, damp)
    if UVd[2].dtype != dtype:
        for target, source in zip(UVd, (low_rank.ut, low_rank.vt, low_rank.d)):
            target.copy_(source[0].T)


def update_precond_lra(UVd: Tensors, Luvd: Tensors, v: Tensor, h: Tensor, lr: float = 0.1, betaL: float = 0.9) -> None:
    """Fit U, V and d to the pair of columns (v, h), without damping."""
    _fit_lra(UVd, Luvd, v, h, Fit(lr, betaL, 0.0, GlobalNoise()), damp=False)


def update_precond_lra_whiten(
    UVd: Tensors, Luvd: Tensors, g: Tensor, lr: float = 0.1, betaL: float = 0.9, damping: float = 1e-9
) -> None:
    """Fit U, V and d to whiten the column g."""
    _fit_lra(UVd, Luvd, None, g, Fit(lr, betaL, damping, GlobalNoise()))


def update_precond_lra_newton(
    UVd: Tensors, Luvd: Tensors, v: Tensor, h: Tensor, lr: float = 0.1, betaL: float = 0.9, damping: float = 1e-9
) -> None:
    """Fit U, V and d to the pair of columns (v, h)."""
    _fit_lra(UVd, Luvd, v, h, Fit(lr, betaL, damping, GlobalNoise()))


update_precond_kron_whiten_eq = _kron_whiten_update("EQ")
update_precond_kron_whiten_qep = _kron_whiten_update("QEP")
update_precond_kron_whiten_qeq = _kron_whiten_update("QEQ")
update_precond_kron_whiten_q0p5eq1p5 = _kron_whiten_update("Q0p5EQ1p5")
update_precond_kron_whiten_pro4p = _kron_whiten_update("PRO4P")
update_precond_kron_whiten_quad = _kron_whiten_update("QUAD")
update_precond_kron_whiten_quad4p = _kron_whiten_update("QUAD4P")

update_precond_kron_newton_eq = _kron_newton_update("EQ")
update_precond_kron_newton_qep = _kron_newton_update("QEP")
update_precond_kron_newton_qeq = _kron_newton_update("QEQ")
update_precond_kron_newton_q0p5eq1p5 = _kron_newton_update("Q0p5EQ1p5")
update_precond_kron_newton_pro4p = _kron_newton_update("PRO4P")
update_precond_kron_newton_quad = _kron_newton_update("QUAD")
update_precond_kron_newton_quad4p = _kron_newton_update("QUAD4P")

update_precond_dense_eq = _dense_update("EQ")
update_precond_dense_qep = _dense_update("QEP")
update_precond_dense_qeq = _dense_update("QEQ")
update_precond_dense_q0p5eq1p5 = _dense_update("Q0p5EQ1p5")
update_precond_dense_pro4p = _dense_update("PRO4P")
update_precond_dense_quad = _dense_update("QUAD")
update_precond_dense_quad4p = _dense_update("QUAD4P")
