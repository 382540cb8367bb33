"""What `Kron` adds to the core: its schedule, its noise and its stability."""

import math

import pytest
import torch
from torch import nn
from variants import bowl, flat, parameters, step

import psgd
from psgd._preconditioners.noise import PrivateNoise


def test_fits_thin_out_and_start_again_for_a_new_parameter(monkeypatch):
    monkeypatch.setattr("psgd._kron._ALWAYS_FITS", 10)
    params = parameters([(3,), (2,)])
    optimizer = psgd.Kron(params)

    def fits_in(steps):
        before = optimizer.diagnostics().fits
        for _ in range(steps):
            step(optimizer, lambda: bowl(params))
        return optimizer.diagnostics().fits - before

    assert fits_in(10) == 10 and 12 < fits_in(90) < 35 and 10 < fits_in(200) < 35
    del optimizer.state[params[1]]
    assert fits_in(10) >= 9


def test_a_parameters_steps_do_not_depend_on_its_neighbours():
    together, apart = (parameters([(4, 3), (4, 3), (50, 50), (5,)], torch.float64) for _ in range(2))
    options = {"lr": 0.01, "dQ": "EQ", "damping": 0.1, "preconditioner_init_scale": 1.0}
    optimizers = [psgd.Kron(together, **options), *(psgd.Kron([p], **options) for p in apart)]
    for _ in range(5):
        (bowl(together) + bowl(apart)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(flat(together), flat(apart), rtol=1e-10, atol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.slow
def test_it_stays_converged_for_thousands_of_steps(dtype):
    """The classes are separable, so gradients vanish, and one feature repeats another, so P has a flat direction."""
    x = torch.randn(64, 6)
    x[:, 5] = x[:, 4]
    x, y = x.to(dtype), x[:, :3].argmax(1)
    model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).to(dtype)
    optimizer = psgd.Kron(model.parameters(), lr=0.01)
    losses = [optimizer.step(lambda: nn.functional.cross_entropy(model(x).float(), y)).item() for _ in range(4000)]
    assert max(losses[500:]) < 0.05 and optimizer.skipped_steps == 0


@pytest.mark.parametrize("shape", [(5, 3), (64, 40)], ids=["gaussian", "bytes"])
def test_a_trials_tensors_share_the_damping_noise_that_it_would_draw_alone(shape):
    seeds, tensors = [3, 4, 3], 2
    stacked = PrivateNoise(seeds).dither(torch.empty(tensors * len(seeds), *shape)).view(tensors, len(seeds), *shape)
    for trial, seed in enumerate(seeds):
        alone = PrivateNoise([seed]).dither(torch.empty(1, *shape))
        assert torch.equal(stacked[:, trial], alone.expand(tensors, *shape))
    assert not torch.equal(stacked[0, 0], stacked[0, 1])
    assert stacked.square().mean() == pytest.approx(1, abs=3 / math.prod(shape) ** 0.5)
