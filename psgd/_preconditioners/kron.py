"""The Kronecker-product preconditioner, Q = Q₁ ⊗ … ⊗ Q_k, for many tensors at once."""

import copy
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from psgd._linalg import modes
from psgd._linalg.norms import norm_bound, psd_norm_bound
from psgd._linalg.numerics import (
    SAFE_TO_SUM,
    at_least_single,
    cast,
    largest_tame_square,
    lifted,
    may_read,
    peak,
    spread,
    surely_below,
    tame_,
    tiny,
)
from psgd._linalg.products import gram_matrix, product
from psgd._preconditioners.geometry import Geometry
from psgd._preconditioners.moves import DiagonalStep, Fit, MatrixStep, ThinStep
from psgd._preconditioners.noise import Noise
from psgd._torch_private import write_count

# The factors' scales drift apart slowly, so it is enough to balance them on one fit in a hundred.
_BALANCE_PROBABILITY = 0.01
# Below this, a long side's extra calls cost more than its smaller products save.
_SHORTEST_LONG_SIDE = 96
# Where to write the Gram matrices of each stack and mode, and what gives a bank's once they are written.
Grams = tuple[list[list[Tensor]], Callable[[int], Tensor]]


def dense_modes(shape: Sequence[int], max_size: float, max_skew: float) -> list[bool]:
    """Which modes get a dense factor; the others get a diagonal one."""
    return [1 < size <= max_size and size * size <= max_skew * math.prod(shape) for size in shape]


def long_mode(shape: Sequence[int], dense: Sequence[bool]) -> int | None:
    """The mode of a matrix whose dense factor is so much longer than the other that its Gram matrix has a low rank."""
    if len(shape) == 2 and all(dense) and max(shape) >= max(2 * min(shape), _SHORTEST_LONG_SIDE):
        return shape.index(max(shape))
    return None


def initial_factors(shape: Sequence[int], dense: Sequence[bool], scale: Tensor, dtype: torch.dtype) -> list[Tensor]:
    """Factors whose product is scale·I, for scale (B,)."""
    root = cast(scale ** (1 / len(shape)), dtype)
    diagonals = [root[:, None].repeat(1, size) for size in shape]
    return [torch.diag_embed(d) if is_dense else d for d, is_dense in zip(diagonals, dense)]


def balance_(factors: Sequence[Tensor]) -> None:
    """Give every factor the same largest entry, leaving their product unchanged."""
    if len(factors) < 2:
        return
    peaks = lifted(torch.stack([peak(q) for q in factors]))
    peaks.clamp_min_(tiny(peaks.dtype))
    # Roots come before the product, which could overflow.
    gains = peaks.pow(1 / len(factors)).prod(0) / peaks
    for q, gain in zip(factors, gains):
        q.mul_(spread(gain, q))


class Bank:
    """Factors of one size and kind, from tensors of any shapes, that are fitted in one go.

    q is (M, n, n) or (M, n); `lipschitz` and `samples`, the columns of each factor's unfolding, are (M,).
    If `is_long`, all are the `long_mode` of matrices with one shorter side.
    """

    def __init__(
        self, q: Tensor, lipschitz: Tensor, samples: Sequence[float], keeps_p: bool = False, is_long: bool = False
    ) -> None:
        self.q, self.lipschitz, self.is_long = q, lipschitz, is_long
        self.dense = q.ndim == 3
        self.samples = torch.tensor(samples, dtype=at_least_single(q.dtype).to_real(), device=q.device)
        self._identity = cast(self.samples, q.dtype)[:, None]
        self.keeps_p = keeps_p
        self._kept: tuple[int, Tensor] | None = None

    def square(self) -> Tensor:
        """QᴴQ, kept between fits where the memory budget allows."""
        if self._kept and self._kept[0] == write_count(self.q):
            return self._kept[1]
        p = gram_matrix(self.q.mH) if self.dense else self.q.conj() * self.q
        self.keep(p)
        return p

    def keep(self, p: Tensor) -> None:
        if self.keeps_p and not self.q.is_inference():
            self._kept = (write_count(self.q), p)

    def with_factors(self, q: Tensor, lipschitz: Tensor, samples: Tensor) -> "Bank":
        """The same bank on other tensors, which keeps no P."""
        twin = copy.copy(self)
        twin.q, twin.lipschitz, twin.samples, twin._identity = q, lipschitz, samples, cast(samples, q.dtype)[:, None]
        twin.keeps_p, twin._kept = False, None
        return twin

    def _sandwich(self, gram: Tensor | None) -> Tensor:
        """Q·gram·Qᴴ, where None stands for samples·I."""
        q = self.q
        if gram is None:
            left = q * spread(self.samples, q)
        else:
            left = product(q, gram) if self.dense else q * gram
        return tame_(product(left, q.mH) if self.dense else left * q.conj(), SAFE_TO_SUM)

    def _bound(self, gram: Tensor, geometry: Geometry) -> Tensor:
        if self.dense and geometry.probes == "scaled":  # Once tamed, its largest entry may be off the diagonal.
            return torch.maximum(norm_bound(gram, largest := peak(gram)), largest)
        return psd_norm_bound(gram) if self.dense else gram.real.amax(1)

    def fit_(self, geometry: Geometry, aa: Tensor, bb: Tensor | None, fit: Fit) -> Tensor:
        """Move the factors along E = aa − bb. No bb means white v, whose Gram matrix is samples·I.

        Returns the estimate of ‖aa‖₂, or with bb of ‖aa + bb‖₂: (M,).
        """
        if geometry.probes == "scaled":
            aa, bb = self._sandwich(aa), self._sandwich(bb)
        if bb is None:
            bound = (norm := self._bound(aa, geometry)) + self.samples
            (aa.diagonal(dim1=1, dim2=2) if self.dense else aa).sub_(self._identity)
        else:
            bound = norm = self._bound(aa + bb, geometry)
            aa.sub_(bb)
        error = aa.mul_(fit.step_size(self.lipschitz, bound, aa))
        geometry._update(self.q, MatrixStep(error) if self.dense else DiagonalStep(error))
        return norm

    def fit_thin_(self, geometry: Geometry, a: Tensor, norm: Tensor, fit: Fit) -> None:
        """`fit_` with aa = AAᴴ and no bb, given A (M, n, m) and ‖AᴴA‖₂ (M,)."""
        mu = fit.step_size(self.lipschitz, norm + self.samples, self.samples[:, None, None])
        gamma = mu * self.samples[:, None, None]
        geometry._update(self.q, ThinStep(a * cast(mu.sqrt(), a.dtype), cast(gamma, a.dtype)))


@dataclass
class Kronecker:
    """Preconditioners for several stacks of tensors.

    The factor of stack s and mode i is piece `places[s][i][1]` of bank `places[s][i][0]`, and `pieces`
    has the number of members in each piece of each bank.
    """

    geometry: Geometry
    banks: list[Bank]
    pieces: list[list[int]]
    places: list[list[tuple[int, int]]]

    def __post_init__(self) -> None:
        self.factors = self.by_stack([bank.q for bank in self.banks])
        self._long_modes = [
            next((mode for mode, (bank, _) in enumerate(places) if self.banks[bank].is_long), None)
            for places in self.places
        ]
        self._drifts = self.geometry.probes != "scaled" and any(len(factors) > 1 for factors in self.factors)

    def by_stack(self, banked: Sequence[Tensor]) -> list[list[Tensor]]:
        """Views, for each stack and mode, of tensors that are laid out like the banks."""
        split = [x.split_with_sizes(sizes) if len(sizes) > 1 else (x,) for x, sizes in zip(banked, self.pieces)]
        return [[split[bank][piece] for bank, piece in places] for places in self.places]

    def _times_p(self) -> Callable[[int, Tensor], Tensor]:
        """What multiplies the stack of a given number by P. A long factor whose P isn't kept is applied as Qᴴ(Qx)."""
        if self.geometry.fits_p:
            return lambda s, x: modes.multiply(self.factors[s], x)
        goes_twice = [bank.is_long and not bank.keeps_p for bank in self.banks]
        squares = self.by_stack([bank.q if twice else bank.square() for bank, twice in zip(self.banks, goes_twice)])

        def times(s: int, x: Tensor) -> Tensor:
            long = self._long_modes[s]
            if long is None or not goes_twice[self.places[s][long][0]]:
                return modes.multiply(squares[s], x, are_hermitian=True)
            return modes.along(squares[s][long].mH, modes.multiply(squares[s], x), long)

        return times

    def apply(self, xs: Sequence[Tensor]) -> list[Tensor]:
        """P·x for each stack."""
        return list(itertools.starmap(self._times_p(), enumerate(xs)))

    def _balance(self) -> None:
        for factors in self.factors:
            balance_(factors)

    def fit(self, vs: Sequence[Tensor] | None, hs: Sequence[Tensor], fit: Fit, damp: bool = True) -> None:
        """One update from pairs (v, h), or from gradients h alone for whitening."""
        if self.geometry.probes == "scaled":
            self._balance()  # Here L depends on how the scale is shared between factors.
        self._move(vs, hs, fit, damp)
        self.balance_now_and_then(fit.noise)

    def balance_now_and_then(self, noise: Noise) -> None:
        if self._drifts and noise.coin(_BALANCE_PROBABILITY):
            self._balance()

    def _move(self, vs: Sequence[Tensor] | None, hs: Sequence[Tensor], fit: Fit, damp: bool) -> None:
        triangular = self.geometry.probes == "triangular"
        draws_v = vs is None and triangular
        probe = (lambda s, h: modes.multiply(self.factors[s], h)) if triangular else self._times_p()
        may_be_thin = vs is None and self.geometry.probes == "plain"
        aa_outs, aa_of = self._empty_grams()
        bb_outs, bb_of = self._empty_grams() if vs is not None or draws_v else ([], None)
        thin_probes = {}
        for s, h in enumerate(hs):
            v = None if vs is None else vs[s]
            if draws_v:
                v = fit.noise.normal(h)
            if damp:
                h = fit.damped(h, v if draws_v else None)
            thin_mode = self._long_modes[s] if may_be_thin else None
            self._grams(a := probe(s, h), aa_outs[s], thin_mode)
            if v is not None and triangular:
                self._grams(modes.solve_adjoint(self.factors[s], v), bb_outs[s])
            elif v is not None:
                modes.grams(v, bb_outs[s])
            if thin_mode is not None:
                thin_probes[s] = a
        norms = [bank.samples for bank in self.banks]  # Those of thin banks stay as stand-ins, which nothing reads.
        for b, bank in enumerate(self.banks):
            if not (may_be_thin and bank.is_long):
                norms[b] = bank.fit_(self.geometry, aa_of(b), bb_of(b) if bb_of else None, fit)
        if thin_probes:
            self._move_long_sides(thin_probes, self.by_stack(norms), fit)

    def _move_long_sides(self, probes: dict[int, Tensor], norms: list[list[Tensor]], fit: Fit) -> None:
        """A matrix's two Gram matrices have the same norm, so a long side takes that of its short one."""
        by_bank: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for s, a in probes.items():  # A bank's pieces are in the order of the stacks.
            long = self._long_modes[s] or 0
            by_bank[self.places[s][long][0]].append((a.mT if long else a, norms[s][1 - long]))
        for b, pieces in by_bank.items():
            a, norm = (torch.cat(each) if len(each) > 1 else each[0] for each in zip(*pieces))
            self.banks[b].fit_thin_(self.geometry, a, norm, fit)

    def _empty_grams(self) -> Grams:
        banked = [torch.empty_like(bank.q) for bank in self.banks]
        return self.by_stack(banked), banked.__getitem__

    def _grams(self, x: Tensor, outs: list[Tensor], without: int | None = None) -> None:
        """Those of x, once it is tamed. Where it can, it sees from a Gram matrix that no entry needed that."""
        if x.is_cpu and may_read() and not x.is_complex():
            modes.grams(x, outs, without)
            if surely_below(min(outs, key=Tensor.numel), largest_tame_square(x.dtype)):
                return
        modes.grams(tame_(x), outs, without)
