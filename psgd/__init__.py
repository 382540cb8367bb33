"""PSGD (Kron, low-rank and dense; whitening and Newton), Apollo and AccSGD as torch optimizers."""

import sys

from psgd._accsgd import AccSGD
from psgd._apollo import Apollo
from psgd._functional import (
    IpUVtmatvec,
    balance_kron_precond,
    init_kron,
    lift2single,
    norm_lower_bound_skh,
    norm_lower_bound_spd,
    precond_grad_kron,
    precond_grad_lra,
    procrustes_step2,
    procrustes_step3,
    update_precond_dense_eq,
    update_precond_dense_pro4p,
    update_precond_dense_q0p5eq1p5,
    update_precond_dense_qep,
    update_precond_dense_qeq,
    update_precond_dense_quad,
    update_precond_dense_quad4p,
    update_precond_kron_eq,
    update_precond_kron_newton_eq,
    update_precond_kron_newton_pro4p,
    update_precond_kron_newton_q0p5eq1p5,
    update_precond_kron_newton_qep,
    update_precond_kron_newton_qeq,
    update_precond_kron_newton_quad,
    update_precond_kron_newton_quad4p,
    update_precond_kron_whiten_eq,
    update_precond_kron_whiten_pro4p,
    update_precond_kron_whiten_q0p5eq1p5,
    update_precond_kron_whiten_qep,
    update_precond_kron_whiten_qeq,
    update_precond_kron_whiten_quad,
    update_precond_kron_whiten_quad4p,
    update_precond_lra,
    update_precond_lra_newton,
    update_precond_lra_whiten,
)
from psgd._kron import Kron
from psgd._optimizers import DenseNewton, KronNewton, KronWhiten, LRANewton, LRAWhiten
from psgd._preconditioners.geometry import Geometry, geometries, register_geometry
from psgd._preconditioners.moves import Step
from psgd._step.driver import Diagnostics

# Pickles from earlier releases look for these classes under these names.
sys.modules["psgd._psgd"] = sys.modules[Diagnostics.__module__]
sys.modules["psgd._geometry"] = sys.modules[Geometry.__module__]
sys.modules["psgd._steps"] = sys.modules[Step.__module__]

__all__ = [
    "AccSGD",
    "Apollo",
    "DenseNewton",
    "Diagnostics",
    "Geometry",
    "IpUVtmatvec",
    "Kron",
    "KronNewton",
    "KronWhiten",
    "LRANewton",
    "LRAWhiten",
    "Step",
    "balance_kron_precond",
    "geometries",
    "init_kron",
    "lift2single",
    "norm_lower_bound_skh",
    "norm_lower_bound_spd",
    "precond_grad_kron",
    "precond_grad_lra",
    "procrustes_step2",
    "procrustes_step3",
    "register_geometry",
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
