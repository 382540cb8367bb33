"""The local coordinates dQ in which a preconditioner is fitted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from psgd._linalg import procrustes
from psgd._linalg.numerics import lifted
from psgd._preconditioners.moves import Step


@dataclass(frozen=True)
class Geometry:
    """How a pair (v, h) moves a factor Q. One record serves Kron and dense, whitening and Newton.

    Attributes:
        name: the value of `dQ` that selects it.
        move: the new stack of factors, from the old one and the `Step` μE, E = aaᴴ − bbᴴ.
        probes: (a, b) is (Ph, v) if "plain", (QPh, Qv) if "scaled", and (Qh, Q⁻ᴴv) if "triangular",
            which needs a move that keeps Q upper triangular.
        fits_p: the factors are P itself, rather than Q in P = QᴴQ.
        retract: maps the moved (B, n, n) factors back to where they belong. Diagonal factors skip it.
    """

    name: str
    move: Callable[[Tensor, Step], Tensor]
    probes: Literal["plain", "scaled", "triangular"] = "plain"
    fits_p: bool = False
    retract: Callable[[Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        if self.probes not in ("plain", "scaled", "triangular"):
            raise ValueError(f"probes must be 'plain', 'scaled' or 'triangular', got {self.probes!r}")
        if self.fits_p and self.probes != "plain":
            raise ValueError("a geometry that fits P directly takes plain probes")

    @cached_property
    def _is_built_in(self) -> bool:
        return self in _BUILT_IN

    def _update(self, q: Tensor, step: Step) -> None:
        moved = self.move(q, step)
        q.copy_(self.retract(moved) if self.retract and moved.ndim == 3 else moved)


def _left(q: Tensor, step: Step) -> Tensor:
    return step.left(q)


def _both_sides(scale: float) -> Callable[[Tensor, Step], Tensor]:
    return lambda q, step: step.both_sides(q, scale)


def _kept_positive(p: Tensor) -> Tensor:
    """P + δI with δ = 4ε·max(diag P), for each member with an eigenvalue below δ: (B, n, n) → (B, n, n).

    Along a flat direction P grows until rounding makes it indefinite, and a negative eigenvalue then grows for good.
    """
    wide = lifted(p)
    floor = 4 * torch.finfo(wide.dtype).eps * wide.diagonal(dim1=1, dim2=2).real.amax(1, keepdim=True)
    lowered = (wide + wide.mH) / 2
    lowered.diagonal(dim1=1, dim2=2).sub_(floor)
    is_at_risk = torch.linalg.cholesky_ex(lowered).info[:, None] > 0
    p.diagonal(dim1=1, dim2=2).add_(floor * is_at_risk)
    return p


_BUILT_IN = (
    Geometry("Q0.5EQ1.5", _left, retract=procrustes.second_order),
    Geometry("EQ", lambda q, step: step.upper(q), probes="triangular"),
    Geometry("QEQ", lambda q, step: step.right(q)),
    Geometry("QEP", _left, probes="scaled"),
    Geometry("QUAD", _both_sides(0.5)),
    Geometry("QUAD4P", _both_sides(1.0), fits_p=True),
    Geometry("PRO4P", _left, fits_p=True, retract=lambda p: _kept_positive(procrustes.third_order(p, 1 / 3, 10))),
)
_registry = {geometry.name.lower(): geometry for geometry in _BUILT_IN}
_registry["q0p5eq1p5"] = _BUILT_IN[0]


def register_geometry(geometry: Geometry) -> Geometry:
    """Make `dQ=geometry.name` available. Registering a name again replaces it, unless it is built in."""
    if _registry.get(geometry.name.lower()) in _BUILT_IN:
        raise ValueError(f"{geometry.name!r} is a built-in geometry; choose another name")
    _registry[geometry.name.lower()] = geometry
    return geometry


def is_built_in_geometry(name: str) -> bool:
    return _registry.get(str(name).lower()) in _BUILT_IN


def geometries() -> list[str]:
    """The names that `dQ` accepts."""
    return list(dict.fromkeys(geometry.name for geometry in _registry.values()))


def find_geometry(name: str) -> Geometry:
    if not isinstance(name, str) or name.lower() not in _registry:
        raise ValueError(f"dQ must be one of {', '.join(geometries())}, got {name!r}")
    return _registry[name.lower()]
