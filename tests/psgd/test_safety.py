"""With default settings, no gradients wreck a model, however the step is run. on_ranks.py has the sharded step."""

import copy
import io
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sequences import (
    LR,
    SHAPES,
    check_slices_stop_by_themselves,
    check_steps_are_bounded_and_come_to_rest,
    gradients_of,
)
from stand_in import Replay
from torch import nn
from variants import CLASSES, NEWTON_CLASSES, bowl, feed, flat, parameters, step

import psgd
from psgd._execution import compiled
from psgd._harness import for_trials

MODES = ["plain", "compiled", "captured", "stacked"]
WAYS = [(psgd.Kron, mode) for mode in MODES] + [(psgd.KronWhiten, mode) for mode in MODES]
WAYS += [(psgd.LRAWhiten, "plain"), (psgd.LRAWhiten, "stacked")]


@pytest.fixture(autouse=True, scope="module")
def kernels_run_as_traced():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiled, "_kernels", {})
        patch.setattr(compiled, "compiled", lambda graph, _: graph)
        yield


class Run:
    """Takes given gradients in one of the modes. In a stack, a second trial always has ordinary ones."""

    def __init__(self, cls, mode, **options):
        self.mode, self.graph, self.steps = mode, None, 0
        lead = (2,) if mode == "stacked" else ()
        self.params = [torch.zeros(*lead, *shape, requires_grad=True) for shape in SHAPES]
        for p in self.params:
            p.grad = torch.zeros_like(p)
        options |= {"compiled": {"compile": True}, "captured": {"capturable": True}}.get(mode, {}) | {"lr": LR}
        self.optimizer = for_trials(2, cls, self.params, options) if lead else cls(self.params, **options)

    def moves(self, gradients):
        """In units of lr."""
        for p, gradient in zip(self.params, gradients):
            p.data.zero_()
            p.grad.copy_(torch.stack([gradient, torch.randn_like(gradient)]) if self.mode == "stacked" else gradient)
        self.steps += 1
        if self.graph:
            self.graph.replay()
        elif self.mode == "captured" and self.steps > 1 and self.optimizer.diagnostics().steps:
            with (graph := Replay()):
                self.optimizer.step()
            self.graph = graph
        else:
            self.optimizer.step()
        return [(p[0] if self.mode == "stacked" else p).detach().abs() / LR for p in self.params]


SPELLS = st.lists(
    st.tuples(st.sampled_from([1, 3, 12]), st.sampled_from([0, 1e-20, 1e-6, 1, 1e6, 1e20]), st.sampled_from([0.1, 1])),
    min_size=1,
    max_size=4,
)


@pytest.mark.parametrize(("cls", "mode"), WAYS)
@settings(max_examples=8)
@given(SPELLS)
def test_no_step_is_over_the_stated_multiple_and_a_stopped_tensor_comes_to_rest(cls, mode, spells):
    torch.manual_seed(0)
    check_steps_are_bounded_and_come_to_rest(cls, Run(cls, mode).moves, spells)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("residue", [0, 1e-12])
def test_an_expert_a_row_and_a_column_stop_by_themselves(mode, residue):
    check_slices_stop_by_themselves(Run(psgd.Kron, mode).moves, residue)


def test_kron_is_back_at_full_speed_soon_after_a_spike_or_a_fall_in_scale():
    run = Run(psgd.Kron, "plain")
    for gradients in gradients_of([(20, 1, 1), (1, 1e3, 1), (70, 1e-2, 1)]):
        moves = run.moves(gradients)
    assert all(each.square().mean().sqrt() > 0.8 for each in moves)


@pytest.mark.parametrize("cls", [psgd.Kron, psgd.KronWhiten, psgd.LRAWhiten])
def test_coasting_that_is_switched_on_later_keeps_the_momentum(cls):
    (p,) = params = parameters([(5,)])
    optimizer = cls(params, momentum=0.75, coast=False)
    for _ in range(10):
        feed(optimizer, params, [torch.ones(5)])
    optimizer.param_groups[0]["coast"] = True
    feed(optimizer, params, [-torch.ones(5)])
    assert optimizer.state[p]["momentum"].tolist() == [0.5] * 5


def network():
    return nn.Sequential(nn.Linear(8, 24), nn.GELU(), nn.Linear(24, 2))


@pytest.mark.parametrize(
    ("cls", "options"),
    [(cls, {}) for cls in (psgd.Kron, psgd.KronWhiten, psgd.LRAWhiten, *NEWTON_CLASSES[:2])]
    + [(psgd.DenseNewton, {"dQ": "QEQ"}), (psgd.KronWhiten, {"momentum": 0.9, "coast": True})],
)
def test_a_spell_of_zero_gradients_keeps_what_was_learned(cls, options):
    teacher, model, held_out = network().requires_grad_(False), network(), torch.randn(500, 8)
    optimizer, losses = cls(model.parameters(), lr=3e-3, **options), []

    def loss(x):
        return (model(x) - 5 * teacher(3 * x)).square().mean()

    for index in range(230):
        optimizer.step(lambda index=index: loss(torch.randn(64, 8)) * (not 120 <= index < 220))
        losses.append(loss(held_out).item())
    assert all(each < 1.5 * losses[119] for each in losses[120:]) and losses[119] < losses[0]


@pytest.mark.parametrize("cls", NEWTON_CLASSES)
def test_a_newton_step_after_a_flat_spell_has_an_rms_of_two_at_most(cls):
    params = parameters([(4, 3), (5,)])
    optimizer = cls(params, lr=LR)
    for _ in range(100):
        feed(optimizer, params, [torch.zeros_like(p) for p in params], curvature=0.0)
    before = flat(params)
    feed(optimizer, params, [torch.randn_like(p) for p in params])
    assert (flat(params) - before).square().mean().sqrt().item() == pytest.approx(2 * LR, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "largest"),
    [({}, 2), ({"grad_clip_max_amp": float("inf")}, 100), ({"grad_clip_max_amps": (30, 50)}, 30)],
)
def test_the_default_clipping_gives_way_to_the_callers(options, largest):
    p = torch.zeros(3, requires_grad=True)
    p.grad = torch.full((3,), 100.0)
    psgd.KronWhiten([p], lr=1.0, lr_preconditioner=0.0, preconditioner_init_scale=1.0, **options).step()
    assert p.tolist() == pytest.approx([-largest] * 3)


@pytest.mark.parametrize("cls", [psgd.Kron, *CLASSES])
def test_small_steps_add_up_in_bfloat16_also_through_a_checkpoint(cls):
    moved = {}
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        params = [torch.ones(4, 3, dtype=dtype, requires_grad=True)]
        optimizer = cls(params, lr=2e-4)
        for index in range(150):
            feed(optimizer, params, [(1 + 0.3 * torch.randn(4, 3)).to(dtype)])
            if index % 5 == 0:
                optimizer.load_state_dict(optimizer.state_dict())
        moved[dtype] = (1 - params[0].detach().float()).mean().item()
    assert moved[torch.bfloat16] == pytest.approx(moved[torch.float32], rel=0.2)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("cls", [psgd.Kron, *CLASSES])
def test_a_weight_that_is_listed_twice_takes_one_step_and_resumes(cls):
    once, twice = parameters(), parameters()
    plain, repeated = cls(once, lr=LR), cls([*twice, twice[0]], lr=LR)
    for _ in range(3):
        step(plain, lambda: bowl(once))
        step(repeated, lambda: bowl(twice))
        saved = copy.deepcopy(repeated.state_dict())
        saved["param_groups"][0]["params"].append(0)  # As earlier releases saved it.
        repeated = cls([*twice, twice[0]])
        repeated.load_state_dict(saved)
    assert torch.equal(flat(once), flat(twice))


def test_a_new_kron_keeps_its_options_through_a_pickle_and_a_state_dict():
    optimizer = psgd.Kron(table := nn.Embedding(5, 3))
    step(optimizer, lambda: bowl([table.weight]))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    loaded = psgd.Kron([table.weight], nesterov=False, coast=False)
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for other in (loaded, pickle.loads(pickle.dumps(optimizer))):
        assert other.param_groups[0] | {"params": []} == optimizer.param_groups[0] | {"params": []}
