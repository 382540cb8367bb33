"""A unit's whitening step as one compiled kernel. It is traced from `Unit`, and has no maths of its own."""

import copy
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from psgd._linalg.numerics import Rate, is_on, number_beside, without_reads
from psgd._preconditioners.kron import Grams, Kronecker
from psgd._preconditioners.moves import Fit
from psgd._preconditioners.noise import GivenNoise, PrivateNoise, Sampler
from psgd._step.units import Feed, GatedUnit, Unit
from psgd._torch_private import compiled, find_cpp_compiler, traced

Kernel = Callable[..., Sequence[Tensor]]
# A kernel's tensors, by what they are for.
Inputs = dict[str, Sequence[Tensor]]
# By all that a kernel rests on, so that layers and optimizers of the same shapes share one.
_kernels: dict[Hashable, Kernel] = {}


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


def check_compiler() -> None:
    """Raises RuntimeError if kernels for the CPU can't be built."""
    with _with_advice():
        find_cpp_compiler()


def _build(function: Kernel, inputs: list[Tensor]) -> Kernel:
    with torch.inference_mode(False), torch.no_grad():
        examples = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).fill_(1) for x in inputs]
        with without_reads():
            graph = traced(function, examples)
        with _with_advice():
            return compiled(graph, examples)


class _Traced(Kronecker):
    def _empty_grams(self) -> Grams:
        """Joining pieces costs a compiler nothing, where writing to parts of one tensor costs it a mask for each."""
        split = [
            [bank.q.new_empty(n, *bank.q.shape[1:]) for n in sizes] for bank, sizes in zip(self.banks, self.pieces)
        ]
        outs = [[split[bank][piece] for bank, piece in places] for places in self.places]
        return outs, lambda bank: torch.cat(split[bank])


@dataclass
class CompiledUnit(Unit):
    """For real Kronecker factors on one device. With gates in its feed, it does as a `GatedUnit` does."""

    preconditioner: Kronecker
    # By what may change from step to step, which is quicker to tell than all that a kernel rests on.
    _own_kernels: dict[Hashable, Kernel] = field(default_factory=dict)

    def __post_init__(self) -> None:
        kron = self.preconditioner
        self._keeping = [bank for bank in kron.banks if bank.keeps_p and not kron.geometry.fits_p]
        self._plan: list[tuple[Tensor, Sampler]] = []

    def _inputs(self, feed: Feed, max_rms: Rate, max_element: Rate) -> Inputs:
        banks, fit = self.preconditioner.banks, feed.fit
        rates = {
            "weights": feed.weights,
            "fit": (fit.lr, fit.beta, fit.damping) if fit else (),
            "max_rms": (max_rms,) * is_on(max_rms, off=math.inf),
            "max_element": (max_element,) * is_on(max_element, off=math.inf),
        }
        return {name: [_as_input(rate, banks[0].q) for rate in each] for name, each in rates.items()} | {
            "gradients": [gradient.contiguous() for gradient in feed.gradients],
            "momenta": [block.momentum for block in self.blocks if block.momentum is not None],
            "q": [bank.q for bank in banks],
            "lipschitz": [bank.lipschitz for bank in banks],
            "samples": [bank.samples for bank in banks],
            "p": [bank.square() for bank in self._keeping],
            "draws": self._draws(fit) if fit else (),
            "gates": feed.gates,
        }

    def _draws(self, fit: Fit) -> list[Tensor]:
        assert isinstance(fit.noise, PrivateNoise)
        if not self._plan:
            some = self.preconditioner.banks[0].q
            likes = [
                some.new_empty((), dtype=b.preconditioner_dtype).expand(len(b.owners), *b.shape) for b in self.blocks
            ]
            self._plan = fit.noise.planned(likes, is_normal=self.preconditioner.geometry.probes == "triangular")
        return fit.noise.draw_all(self._plan)

    def _twin(self, given: Inputs) -> Unit:
        """The plain unit, with the given tensors as its state."""
        kron, blocks = self.preconditioner, list(map(copy.copy, self.blocks))
        for block, momentum in zip(blocks, given["momenta"]):
            block.momentum = momentum
        state = zip(kron.banks, given["q"], given["lipschitz"], given["samples"])
        banks = [bank.with_factors(*own) for bank, *own in state]
        for bank, p in zip(banks, given["p"]):
            bank.keeps_p = True
            bank.keep(p)
        twin = _Traced(kron.geometry, banks, kron.pieces, kron.places)
        return (GatedUnit if given["gates"] else Unit)(self.group, blocks, twin)

    def _pure_step(self, counts: dict[str, int], *inputs: Tensor) -> list[Tensor]:
        """It updates the momenta, Q and L in place, and returns the directions, each P that is kept, and the gains."""
        left = iter(inputs)
        given: Inputs = {name: list(itertools.islice(left, count)) for name, count in counts.items()}
        twin, fit = self._twin(given), None
        if given["fit"]:
            lr, beta, damping = given["fit"]
            fit = Fit(lr, beta, damping, GivenNoise(given["draws"], coin=bool(given["gates"])))
        feed = Feed([*given["gradients"]], [*given["weights"]], fit, gates=given["gates"])
        limits: list[Rate] = [given[name][0] if given[name] else math.inf for name in ("max_rms", "max_element")]
        directions, gains = twin.clipped_directions(feed, *limits)
        assert isinstance(twin.preconditioner, Kronecker)
        ps = [bank.square() for bank in twin.preconditioner.banks] if given["p"] and fit else []
        return [*directions, *ps, *([torch.cat(gains)] if gains else [])]

    def _kernel(self, given: Inputs, inputs: list[Tensor]) -> Kernel:
        kron, group = self.preconditioner, self.group
        rates = tuple([x.shape for name in ("weights", "fit", "max_rms", "max_element") for x in given[name]])
        counts = tuple(map(len, given.values()))
        changing = rates, counts, group["whiten_grad"], group["update_preconditioner_first"], torch.get_num_threads()
        if changing not in self._own_kernels:
            layout = tuple((x.shape, x.stride(), x.dtype) for x in inputs)
            key = changing, kron.geometry, str(kron.places), str(kron.pieces), layout, inputs[0].device
            if key not in _kernels:
                _kernels[key] = _build(partial(self._pure_step, dict(zip(given, counts))), inputs)
            self._own_kernels[changing] = _kernels[key]
        return self._own_kernels[changing]

    def clipped_directions(self, feed: Feed, max_rms: Rate, max_element: Rate) -> tuple[list[Tensor], list[Tensor]]:
        given = self._inputs(feed, max_rms, max_element)
        inputs = list(itertools.chain.from_iterable(given.values()))
        outputs = iter(self._kernel(given, inputs)(*inputs))
        directions = list(itertools.islice(outputs, len(self.blocks)))
        if feed.fit:
            for bank, p in zip(self._keeping, outputs):
                bank.keep(p)
            if not feed.gates:  # A coin decides it, so it can't be in the kernel.
                self.preconditioner.balance_now_and_then(feed.fit.noise)
        return directions, list(outputs)
