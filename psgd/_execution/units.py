"""Units: the blocks that go through the algorithm together. They run one after another, which bounds temporaries."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from psgd import _algorithm
from psgd._algorithm import Options, Preconditioner, Stack
from psgd._execution.blocks import Block
from psgd._execution.saving import State
from psgd._preconditioners.noise import Noise

# The update of each stack, and the gains of clipping.
Updates = tuple[list[Tensor], list[Tensor]]


@dataclass
class Inputs:
    """What one step gives a unit.

    Attributes:
        stacks: one for each block.
        options: those of the unit's group.
        noise: None if the preconditioner stays as it is.
        gates: for a captured step, whether it is taken, and whether it fits.
    """

    stacks: list[Stack]
    options: Options
    noise: Noise | None
    gates: Sequence[Tensor] = ()


@dataclass
class Unit:
    group: State
    blocks: list[Block]
    preconditioner: Preconditioner

    def updates(self, inputs: Inputs) -> Updates:
        homes = [(stack.state, name, x) for stack in inputs.stacks for name, x in stack.state.items()]
        directions, gains = _algorithm.updates(inputs.stacks, self.preconditioner, inputs.noise, inputs.options)
        # What a stage has assigned goes back into the tensors that are saved. Any result may be one of those.
        if assigned := [
            (state, name, home, state[name].clone()) for state, name, home in homes if state[name] is not home
        ]:
            directions = [direction.clone() for direction in directions]
            for state, name, home, value in assigned:
                state[name] = home.copy_(value)
        return directions, gains
