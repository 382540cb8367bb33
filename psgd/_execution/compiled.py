"""A unit's updates as one compiled kernel, which is traced from the algorithm."""

import copy
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from psgd._algorithm import RATES, Options, Stack
from psgd._execution.blocks import StackedState
from psgd._execution.capture import GatedUnit
from psgd._execution.units import Inputs, Unit, Updates
from psgd._linalg.numerics import Rate, number_beside, without_reads
from psgd._preconditioners.kron import Grams, Kronecker
from psgd._preconditioners.noise import GivenNoise, Noise, PrivateNoise
from psgd._torch_private import compiled, find_cpp_compiler, traced

Function = Callable[..., Sequence[Tensor]]
# A kernel's tensors, by what they are for.
Tensors = dict[str, Sequence[Tensor]]
_ABSENT, _INPUT = "no such option", "an input of the kernel"


def _as_compiled(options: Options, name: str) -> Any:
    """What a kernel that reads the option rests on. A rate of 0 or inf may switch a stage off, so that is no input."""
    value = options.get(name, _ABSENT)
    return _INPUT if isinstance(value, Tensor) or (name in RATES and value not in (0, math.inf)) else value


class _WatchedOptions(Mapping[str, Any]):
    """The options while a kernel is traced. Those that the algorithm reads are noted in `read`."""

    def __init__(self, options: Options, inputs: dict[str, Tensor], read: dict[str, Any]) -> None:
        self._options, self._inputs, self._read = options, inputs, read

    def __getitem__(self, name: str) -> Any:
        value = _as_compiled(self._options, name)
        self._read[name] = copy.deepcopy(value)
        return self._inputs[name] if value is _INPUT else self._options[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._options)

    def __len__(self) -> int:
        return len(self._options)


@dataclass
class _Kernel:
    function: Function
    options_read: dict[str, Any]

    def holds_for(self, options: Options) -> bool:
        return all(_as_compiled(options, name) == value for name, value in self.options_read.items())


# By the layout of their tensors, so that layers and optimizers of the same shapes share them.
_kernels: dict[Hashable, list[_Kernel]] = {}


def kernels_built() -> int:
    return sum(map(len, _kernels.values()))


def _as_input(rate: Rate, other: Tensor) -> Tensor:
    """A number would be compiled in."""
    dtype = torch.float32 if other.is_mps else torch.float64  # Apple's GPUs have no float64.
    return rate.to(other.device, dtype).contiguous() if isinstance(rate, Tensor) else number_beside(rate, other, dtype)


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


def _build(function: Function, inputs: list[Tensor]) -> Function:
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
    """For real Kronecker factors on one device. Given gates, it does as a `GatedUnit` does."""

    preconditioner: Kronecker
    # By what may change from step to step, which is quicker to tell than the whole layout.
    _own_kernels: dict[Hashable, list[_Kernel]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        kron = self.preconditioner
        self._keeps = tuple(bank.keeps_p and not kron.geometry.fits_p for bank in kron.banks)
        self._keeping = list(itertools.compress(kron.banks, self._keeps))
        kinds = dict.fromkeys((block.shape, block.preconditioner_dtype) for block in self.blocks)
        self._noise_likes = [kron.banks[0].q.new_empty((), dtype=dtype).expand(1, *shape) for shape, dtype in kinds]

    def _draws(self, noise: Noise) -> list[Tensor]:
        assert isinstance(noise, PrivateNoise)
        draw = noise.normal if self.preconditioner.geometry.probes == "triangular" else noise.raw_dither
        return [draw(like) for like in self._noise_likes]

    def _tensors(self, inputs: Inputs, rates: Sequence[str]) -> Tensors:
        banks = self.preconditioner.banks
        return {
            "rates": [_as_input(inputs.options[name], banks[0].q) for name in rates],
            "first weights": [_as_input(stack.first_weight, banks[0].q) for stack in inputs.stacks],
            "gradients": [stack.gradient.contiguous() for stack in inputs.stacks],
            "state": [x for stack in inputs.stacks for x in stack.state.values()],
            "q": [bank.q for bank in banks],
            "lipschitz": [bank.lipschitz for bank in banks],
            "samples": [bank.samples for bank in banks],
            "p": [bank.square() for bank in self._keeping],
            "draws": self._draws(inputs.noise) if inputs.noise else (),
            "gates": inputs.gates,
        }

    def _twin(self, given: Tensors) -> Kronecker:
        """The preconditioner, with the given tensors as its state."""
        kron = self.preconditioner
        state = zip(kron.banks, given["q"], given["lipschitz"], given["samples"])
        banks = [bank.with_factors(*own) for bank, *own in state]
        for bank, p in zip(itertools.compress(banks, self._keeps), given["p"]):
            bank.keeps_p = True
            bank.keep(p)
        return _Traced(kron.geometry, banks, kron.pieces, kron.places)

    def _pure_step(
        self, watch: Callable[[Sequence[Tensor]], Options], counts: dict[str, int], *tensors: Tensor
    ) -> list[Tensor]:
        """It changes the state, Q and L in place, and returns the updates, each P that is kept, and the gains."""
        left = iter(tensors)
        given: Tensors = {name: list(itertools.islice(left, count)) for name, count in counts.items()}
        state, twin = iter(given["state"]), self._twin(given)
        stacks = [
            Stack(gradient, StackedState(zip(block.state, state)), first_weight, block.preconditioner_dtype)
            for block, gradient, first_weight in zip(self.blocks, given["gradients"], given["first weights"])
        ]
        draws = {(like.shape[1:], like.dtype): draw for like, draw in zip(self._noise_likes, given["draws"])}
        noise = GivenNoise(draws, coin=bool(given["gates"])) if draws else None
        unit = (GatedUnit if given["gates"] else Unit)(self.group, self.blocks, twin)
        directions, gains = unit.updates(Inputs(stacks, watch(given["rates"]), noise, given["gates"]))
        ps = [bank.square() for bank in twin.banks if bank.keeps_p] if noise else []
        return [*directions, *ps, *([torch.cat(gains)] if gains else [])]

    def _kernel(self, options: Options, rates: tuple[str, ...], given: Tensors, tensors: list[Tensor]) -> Function:
        kron, counts = self.preconditioner, {name: len(each) for name, each in given.items()}
        shapes = tuple([x.shape for name in ("rates", "first weights") for x in given[name]])
        changing = rates, shapes, tuple(counts.values()), torch.get_num_threads()
        if changing not in self._own_kernels:
            layout = tuple((x.shape, x.stride(), x.dtype) for x in tensors), tuple(self.blocks[0].state)
            key = changing, kron.geometry, str(kron.places), str(kron.pieces), layout, tensors[0].device
            self._own_kernels[changing] = _kernels.setdefault(key, [])
        for kernel in self._own_kernels[changing]:
            if kernel.holds_for(options):
                return kernel.function
        read: dict[str, Any] = {}
        step = partial(self._pure_step, lambda values: _WatchedOptions(options, dict(zip(rates, values)), read), counts)
        self._own_kernels[changing].append(_Kernel(function := _build(step, tensors), read))
        return function

    def updates(self, inputs: Inputs) -> Updates:
        rates = tuple([name for name, value in inputs.options.items() if name in RATES or isinstance(value, Tensor)])
        given = self._tensors(inputs, rates)
        tensors = list(itertools.chain.from_iterable(given.values()))
        outputs = iter(self._kernel(inputs.options, rates, given, tensors)(*tensors))
        directions = list(itertools.islice(outputs, len(self.blocks)))
        if inputs.noise:
            for bank, p in zip(self._keeping, outputs):
                bank.keep(p)
            if not inputs.gates:  # A coin decides it, so it can't be in the kernel.
                self.preconditioner.balance_now_and_then(inputs.noise)
        return directions, list(outputs)
