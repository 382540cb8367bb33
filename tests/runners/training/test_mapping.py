from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from psgd import _torch_private
from psgd._harness import plain_attention
from psgd_bench.runners.training import mapping

TRIALS = 3
SHARED = torch.linspace(0.5, 2, 4, dtype=torch.float64)
MASK = torch.ones(5, 5, dtype=torch.bool).triu()
QKV = [(2, 2, 5, 4)] * 3
attend = F.scaled_dot_product_attention


def labels(x):
    return x.argmax(-1)


# The function, its tensors' shapes, and whether a rule covers it.
CALLS = {
    "linear": (F.linear, [(2, 5, 4), (3, 4), (3,)], True),
    "linear of a vector": (F.linear, [(4,), (3, 4), (3,)], True),
    "linear by keywords": (lambda x, w, b: F.linear(bias=b, input=x.mT, weight=w), [(2, 4, 5), (3, 4), (3,)], True),
    "linear without a bias": (F.linear, [(5, 4), (3, 4)], False),
    "linear of a shared input": (lambda w, b: F.linear(SHARED, w, b), [(3, 4), (3,)], False),
    "linear of no rows": (F.linear, [(0, 4), (3, 4), (3,)], False),
    "linear in a map of its own": (
        lambda x, w, b: torch.vmap(F.linear, (1, 0, 0))(x, w, b),
        [(5, 2, 4), (2, 3, 4), (2, 3)],
        True,
    ),
    "linear under grad": (
        lambda x, w, b: torch.func.grad(lambda x: F.linear(x, w, b).sin().sum())(x),
        [(5, 4), (3, 4), (3,)],
        False,
    ),
    "entropy": (lambda x, y: F.cross_entropy(x, labels(y)), [(9, 4)] * 2, True),
    "entropy that ignores and smooths": (
        lambda x, y: F.cross_entropy(x, labels(y), ignore_index=1, label_smoothing=0.2),
        [(9, 4)] * 2,
        True,
    ),
    "weighted entropy": (lambda x, y: F.cross_entropy(x, labels(y), SHARED), [(9, 4)] * 2, False),
    "summed entropy": (lambda x, y: F.cross_entropy(x, labels(y), reduction="sum"), [(9, 4)] * 2, False),
    "entropy to probabilities": (lambda x, y: F.cross_entropy(x, y.softmax(1)), [(4, 4)] * 2, False),
    "entropy of a map": (lambda x, y: F.cross_entropy(x, labels(y)), [(2, 4, 5), (2, 5, 4)], False),
    "attention": (attend, QKV, True),
    "causal attention": (lambda *x: attend(*x, None, 0.0, True, scale=0.3), QKV, True),
    "causal cross-attention": (
        lambda *x: attend(*x, is_causal=True),
        [(2, 2, 3, 4), (2, 2, 5, 4), (2, 2, 5, 6)],
        True,
    ),
    "masked attention": (lambda *x: attend(*x, attn_mask=MASK), QKV, False),
    "grouped attention": (lambda *x: attend(*x, enable_gqa=True), [(2, 4, 5, 4), *QKV[1:]], False),
    "attention to shared keys": (attend, [(2, 2, 5, 4), (1, 2, 5, 4), (1, 2, 5, 4)], False),
    "attention without heads": (attend, [(2, 5, 4)] * 3, False),
}


def derivatives(value, tensors, twice):
    first = torch.autograd.grad(value.sin().sum(), tensors, create_graph=twice, materialize_grads=True)
    total = sum(g.square().sum() for g in first)
    return value, first, torch.autograd.grad(total, tensors, materialize_grads=True) if twice else ()


@pytest.mark.parametrize("twice", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_mapped_call_is_each_trials_own(name, twice, monkeypatch):
    function, shapes, is_covered = CALLS[name]
    generator, results = torch.Generator().manual_seed(0), []
    tensors = [torch.randn(TRIALS, *s, dtype=torch.float64, generator=generator, requires_grad=True) for s in shapes]
    monkeypatch.setattr(mapping, "as_mapped", lambda x: results.append(x) or _torch_private.as_mapped(x))
    with plain_attention() if twice else nullcontext():
        alone = torch.stack([function(*own) for own in zip(*tensors)])
        together = mapping.mapped(function, tensors, "error", with_rules=True)
    assert bool(results) == is_covered
    assert torch.backends.cuda.flash_sdp_enabled()
    torch.testing.assert_close(derivatives(together, tensors, twice), derivatives(alone, tensors, twice))


def test_one_linear_layer_goes_without_rules():
    assert not mapping.gains_from_rules(nn.Linear(2, 2))
    assert mapping.gains_from_rules(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
