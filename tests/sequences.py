"""Sequences of gradients that would wreck a careless optimizer, and what the safe defaults promise for them."""

import torch

import psgd

LR = 0.01
# A table, experts, and a vector.
SHAPES = [(40, 3), (3, 4, 5), (6,)]
# In units of lr, as the manual states them.
LARGEST_STEP = {psgd.Kron: 4, psgd.KronWhiten: 10, psgd.LRAWhiten: 10}


def ordinary(scale=1.0):
    return [scale * torch.randn(shape) for shape in SHAPES]


def gradients_of(spells):
    """A spell has a length, a scale and a share of rows that have a gradient. Short and large, it is a spike."""
    for length, scale, share in spells:
        for _ in range(length):
            yield [(g.transpose(0, -1) * (torch.rand(len(g)) < share)).transpose(0, -1) for g in ordinary(scale)]


def check_steps_are_bounded_and_come_to_rest(cls, moves_of, spells):
    """`moves_of` takes a step with the given gradients, and returns how far each entry moved, in units of lr."""
    for gradients in (ordinary(), *gradients_of(spells), ordinary()):
        assert all(each.max() <= LARGEST_STEP[cls] * 1.0001 for each in moves_of(gradients))
    if cls is psgd.LRAWhiten:  # Its one preconditioner couples all the tensors, so all must stop.
        assert not any(each.any() for each in moves_of(ordinary(0)))
        return
    moves = [moves_of([*ordinary()[:2], torch.zeros(6)]) for _ in range(25 if cls is psgd.Kron else 1)]
    assert not moves[-1][2].any() and moves[-1][0].any()
    assert sum(each[2] for each in moves).max() <= 4 * LARGEST_STEP[cls]  # 0.8 + 0.8² + … = 4


def check_slices_stop_by_themselves(moves_of, residue):
    """For `Kron`: a row never has a gradient, and those of a column and an expert fall to `residue`."""
    live = []
    for index in range(50):
        table, experts, vector = ordinary()
        table[0] = 0
        if index >= 20:
            table[:, 1] *= residue
            experts[2] *= residue
        table, experts, _ = moves_of([table, experts, vector])
        assert not table[0].any()
        live.append([float(table[:, 0].mean()), float(experts[:2].mean())])
    assert table[:, 1].max() < 1e-6 and experts[2].max() < 1e-6
    assert torch.tensor(live[-10:]).mean(0).min() > 0.5  # At an RMS of 1, a normal entry's mean size is 0.8.
