"""A whitening fit, and P·x, as compiled kernels. They are traced from `Kronecker`, and have no maths of their own."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from psgd._linalg import modes
from psgd._linalg.numerics import Rate, number_beside, surely_below, without_reads
from psgd._preconditioners.kron import Grams, Kronecker
from psgd._preconditioners.moves import Fit
from psgd._preconditioners.noise import GivenNoise
from psgd._torch_private import compiled, find_cpp_compiler, traced

Kernel = Callable[..., Sequence[Tensor]]
# By all that a kernel rests on, so that layers and optimizers of the same shapes share one.
_kernels: dict[Hashable, Kernel] = {}
# An entry that needs taming is over 10¹⁵, and L is then about its square or more.
_LARGEST_UNTAMED_L = 1e24


def _as_input(rate: Rate, other: Tensor) -> Tensor:
    """A number would be compiled in."""
    if isinstance(rate, Tensor):
        return rate.to(other.device, torch.float64).contiguous()
    return number_beside(rate, other, torch.float64)


@contextmanager
def _with_advice() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise RuntimeError(
            f"compile=True failed: {cause}. It needs a C++ compiler and Python's headers, as from `apt install g++ "
            "python3-dev`, and on a GPU also Triton, from `pip install triton`. Or leave it off"
        ) from error


def check_compiler(params: list[Tensor]) -> None:
    if any(p.is_cpu for p in params):
        with _with_advice():
            find_cpp_compiler()


def _build(function: Kernel, inputs: list[Tensor]) -> Kernel:
    with torch.inference_mode(False), torch.no_grad():
        examples = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).fill_(1) for x in inputs]
        with without_reads():
            graph = traced(function, examples)
        with _with_advice():
            return compiled(graph, examples)


@dataclass
class _Traced(Kronecker):
    """The same move, written where that matters in the way that compiles best."""

    tames: bool

    def _empty_grams(self) -> Grams:
        """Joining pieces costs a compiler nothing, where writing to parts of one tensor costs it a mask for each."""
        split = [
            [bank.q.new_empty(n, *bank.q.shape[1:]) for n in sizes] for bank, sizes in zip(self.banks, self.pieces)
        ]
        return [[split[bank][piece] for bank, piece in places] for places in self.places], lambda bank: torch.cat(
            split[bank]
        )

    def _grams(self, x: Tensor, outs: list[Tensor]) -> None:
        (super()._grams if self.tames else modes.grams)(x, outs)


@dataclass
class CompiledKronecker(Kronecker):
    """For real factors on one device.

    On the CPU, where a branch is cheap, the kernel leaves out what is mostly needless. If L shows that an entry needed
    taming, the move is made again without the kernel. PRO4P's rotations, which stop early, follow the kernel.
    """

    is_captured: bool

    def _pure_move(self, *inputs: Tensor) -> list[Tensor]:
        """Q, L, samples and probing factors by bank, h and noise by stack, and three rates → the new Q, L and P."""
        left, banks, stacks = iter(inputs), len(self.banks), len(self.places)
        qs, bounds, samples, probing, hs, draws = (list(itertools.islice(left, n)) for n in [banks] * 4 + [stacks] * 2)
        qs, bounds = [q.clone() for q in qs], [x.clone() for x in bounds]
        twins = [bank.with_factors(*own) for bank, *own in zip(self.banks, qs, bounds, samples)]
        geometry = replace(self.geometry, retract=None) if self._retracts_after() else self.geometry
        lr, beta, damping = left
        twin = _Traced(geometry, twins, self.pieces, self.places, tames=not self._may_branch())
        twin._move(probing, None, hs, Fit(lr, beta, damping, GivenNoise(draws)), damp=True)
        return [*qs, *bounds, *([] if geometry.fits_p else twin._p_banks())]

    def _pure_apply(self, *inputs: Tensor) -> list[Tensor]:
        """P by bank and x by stack → P·x."""
        return self._applied(self.by_stack(inputs[: len(self.banks)]), inputs[len(self.banks) :])

    def _retracts_after(self) -> bool:
        return self.geometry.fits_p and self._may_branch()

    def _may_branch(self) -> bool:
        return self.banks[0].q.is_cpu and not self.is_captured

    def _run(self, function: Kernel, inputs: list[Tensor]) -> Sequence[Tensor]:
        layout = tuple([(x.shape, x.stride(), x.dtype) for x in inputs])
        setting = inputs[0].device, self._may_branch(), torch.get_num_threads()
        key = function.__name__, self.geometry, str(self.places), str(self.pieces), layout, setting
        if key not in _kernels:
            _kernels[key] = _build(function, inputs)
        return _kernels[key](*inputs)

    def apply(self, xs: Sequence[Tensor]) -> list[Tensor]:
        return list(self._run(self._pure_apply, [*self._p_banks(), *(x.contiguous() for x in xs)]))

    def _move(
        self, probing: list[Tensor], vs: Sequence[Tensor] | None, hs: Sequence[Tensor], fit: Fit, damp: bool
    ) -> None:
        assert vs is None and damp
        banks, may_branch = self.banks, self._may_branch()
        draws = list(map(fit.noise.normal if self.geometry.probes == "triangular" else fit.noise.dither, hs))
        inputs = [bank.q for bank in banks] + [bank.lipschitz for bank in banks] + [bank.samples for bank in banks]
        inputs += [*probing, *(h.contiguous() for h in hs), *draws]
        inputs += [_as_input(rate, inputs[0]) for rate in (fit.lr, fit.beta, fit.damping)]
        outputs, count = self._run(self._pure_move, inputs), len(banks)
        qs, bounds, ps = outputs[:count], outputs[count : 2 * count], outputs[2 * count :]
        if may_branch and not surely_below(torch.cat(list(bounds)), _LARGEST_UNTAMED_L):
            super()._move(probing, vs, hs, replace(fit, noise=GivenNoise(draws)), damp)
            return
        for bank, q, bound in zip(banks, qs, bounds):
            bank.q.copy_(self.geometry._retracted(q) if self._retracts_after() else q)
            bank.lipschitz.copy_(bound)
        for bank, p in zip(banks, ps):
            bank.keep(p)
