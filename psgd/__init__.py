"""PSGD (Kron, low-rank and dense; whitening and Newton), Apollo and AccSGD as torch optimizers."""

import sys

from psgd import _functional
from psgd._accsgd import AccSGD
from psgd._apollo import Apollo
from psgd._functional import *  # noqa: F403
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
    "Kron",
    "KronNewton",
    "KronWhiten",
    "LRANewton",
    "LRAWhiten",
    "Step",
    "geometries",
    "register_geometry",
]
__all__ += _functional.__all__
