"""`merge_dims` and `block_size` equal cutting the parameters up by hand."""

import copy

import pytest
import torch
from variants import bowl, flat, parameters, step

import psgd

CLASSES = [psgd.Kron, psgd.KronWhiten, psgd.KronNewton]


def by_hand(p, merges, size):
    tiles = [p.flatten(1) if merges and p.ndim > 2 else p]
    for axis in range(tiles[0].ndim) if size else ():
        tiles = [part for tile in tiles for part in tile.split(size, axis)]
    return tiles


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("dQ", ["Q0.5EQ1.5", "EQ"])
@pytest.mark.parametrize(("merges", "size"), [(False, 4), (True, None), (True, 5)])
def test_tiles_step_as_parameters_would(cls, dQ, merges, size):
    params = parameters([(9, 4), (6, 2, 3, 2), (7,), (), (3, 3)], torch.float64)
    params[1].data = params[1].data.to(memory_format=torch.channels_last)

    def tiles():
        return [tile for p in params for tile in by_hand(p, merges, size)]

    apart = [tile.detach().clone().contiguous().requires_grad_() for tile in tiles()]
    limit = {"grad_clip_max_norm" if cls is psgd.KronNewton else "grad_clip_max_amp": 0.8}
    options = {"lr": 0.05, "momentum": 0.5, "weight_decay": 0.1, "dQ": dQ, "damping": 0.01, "seed": 3, **limit}
    optimizer, plain = (
        cls(params, merge_dims=merges, block_size=size, **options),
        cls(apart, merge_dims=False, **options),
    )
    for index in range(6):
        step(optimizer, lambda: bowl(tiles())), step(plain, lambda: bowl(apart))
        if index == 2:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    torch.testing.assert_close(flat(tiles()), flat(apart), rtol=1e-10, atol=1e-12)
    directions = [tile for x in optimizer.precondition(params) for tile in by_hand(x, merges, size)]
    torch.testing.assert_close(flat(directions), flat(plain.precondition(apart)))
    assert sum(map(len, optimizer.diagnostics().L)) == sum(map(len, plain.diagnostics().L))


def test_master_weights_and_a_parameter_that_rests():
    (p, q), (wide, _) = parameters([(6, 5), (9,)], torch.bfloat16), parameters([(6, 5), (9,)], torch.bfloat16)
    wide = wide.detach().float().requires_grad_()
    options = {"lr": 1e-3, "block_size": 4, "preconditioner_init_scale": 1.0, "preconditioner_dtype": torch.float32}
    optimizer, plain = psgd.Kron([p, q], master_weights=True, **options), psgd.Kron([wide], **options)
    for index in range(30):
        p.grad, wide.grad, q.grad = torch.ones_like(p), torch.ones_like(wide), torch.ones_like(q) if index % 2 else None
        optimizer.step(), plain.step()
    assert torch.equal(p, wide.bfloat16()) and optimizer.state[q]["blocks"][2]["momentum_steps"] == 15


@pytest.mark.parametrize("size", [0, 1, 2.5, True, "8"])
def test_a_bad_block_size_is_refused(size):
    with pytest.raises(ValueError, match="block_size must be"):
        psgd.Kron(parameters(), block_size=size)
