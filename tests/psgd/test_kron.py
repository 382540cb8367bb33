"""What `Kron` adds to the core: its embeddings, its state, its schedule, its noise and its stability."""

import copy
import inspect
import math
import re

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from variants import CLASSES, PSGD_CLASSES, bowl, feed, flat, parameters, step

import psgd
from psgd._preconditioners.noise import PrivateNoise
from psgd_bench.runners import build_optimizer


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


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.pos_embed = nn.Embedding(9, 4), nn.Parameter(torch.randn(1, 3, 4))
        self.patch_embedding, self.head = nn.Linear(4, 4), nn.Linear(4, 9)


def moved(model, optimizer):
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    step(optimizer, lambda: bowl(list(model.parameters())))
    return {name: (p - before[name]).square().mean().sqrt().item() for name, p in model.named_parameters()}


def test_a_models_tables_get_diagonal_factors_and_a_rate_that_follows_the_groups():
    optimizer = psgd.Kron(model := Tagger(), lr=1.0)
    (group,) = optimizer.param_groups
    group["lr"] = 0.01
    tables = {"words.weight", "pos_embed"}
    assert moved(model, optimizer) == {
        name: pytest.approx(0.03 if name in tables else 0.01, rel=1e-3) for name, _ in model.named_parameters()
    }
    diagonal = {name for name, p in model.named_parameters() if all(q.ndim == 1 for q in optimizer.state[p]["Q"])}
    assert diagonal == tables


def test_groups_with_roles_and_the_harness_step_as_the_model_does():
    def by_hand(model):
        params, roles = list(model.parameters()), {"embedding": [model.words.weight, model.pos_embed]}
        return psgd.Kron([{"params": params[:3]}, {"params": params[3:]}], parameter_roles=roles)

    model, results = Tagger(), []
    for make in (psgd.Kron, by_hand, lambda model: build_optimizer(model, psgd.Kron, {})):
        optimizer = make(twin := copy.deepcopy(model))
        moved(twin, optimizer), moved(twin, optimizer)
        results.append(flat(twin.parameters()))
    torch.testing.assert_close(results[1:], results[:1] * 2)


def embeddings_in(model, optimizer):
    flags = optimizer.param_groups[0]["is_embedding"]
    return {name for (name, _), flag in zip(model.named_parameters(), flags) if flag}


def test_it_finds_the_tables_that_the_harness_finds_and_no_projection():
    tables = ["pos_embed", "cls_token", "positional_embedding", "W_pos", "pos_encoding", "emb_table", "register_tokens"]
    others = ["token_mixer", "token_mixing_weight", "embed_proj", "embedding_projection", "embed_scale", "pos_bias"]
    model = nn.ParameterDict({name: torch.randn(3, 4) for name in tables + others})
    model.add_module("words", nn.utils.parametrizations.weight_norm(nn.Embedding(5, 4)))
    expected = {*tables, "words.parametrizations.weight.original0", "words.parametrizations.weight.original1"}
    assert embeddings_in(model, psgd.Kron(model)) == expected
    assert embeddings_in(model, build_optimizer(model, psgd.Kron, {})) == expected


def test_roles_correct_what_it_finds_in_a_model():
    model = Tagger()
    for roles, expected in [
        ({"head": [model.head.weight, model.words.weight]}, {"words.weight", "pos_embed"}),
        ({"embedding": [model.head.weight]}, {"words.weight", "pos_embed", "head.weight"}),
        ({"hidden": model.pos_embed}, {"words.weight"}),
    ]:
        assert embeddings_in(model, psgd.Kron(model, parameter_roles=roles)) == expected


def test_roles_correct_a_groups_own_flags_and_leave_the_others():
    a, b, c = parameters([(3, 2)] * 3)
    group = {"params": [a, b, c], "is_embedding": [True, True, False]}
    for roles, expected in [({"embedding": [c]}, (True, True, True)), ({"hidden": [a]}, (False, True, False))]:
        assert psgd.Kron([dict(group)], parameter_roles=roles).param_groups[0]["is_embedding"] == expected
    assert not any(psgd.Kron([group], parameter_roles={"hidden": [a, b]}).param_groups[0]["is_embedding"])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_it_finds_the_tables_of_a_scripted_model():
    model = torch.jit.script(nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5)))
    assert embeddings_in(model, psgd.Kron(model)) == {"0.weight"}


@pytest.mark.parametrize("role", ["embedding", "hidden"])
def test_a_role_lists_only_the_optimizers_own_parameters(role):
    model = Tagger()
    for wrong, what in [("words.weight", "a str"), (model.head, "a Linear"), (model.pos_embed.data, "another tensor")]:
        with pytest.raises(ValueError, match=f"'{role}'.* must be among the optimizer's parameters, but has {what}"):
            psgd.Kron(model, parameter_roles={role: [wrong]})


def test_embeddings_that_it_cannot_place_are_refused():
    model = Tagger()
    with pytest.raises(ValueError, match="must be among the optimizer's parameters"):
        psgd.Kron(model.head.parameters(), parameter_roles={"embedding": [model.words.weight]})
    with pytest.raises(ValueError, match="got 'embeddings'"):
        psgd.Kron(model.parameters(), parameter_roles={"embeddings": [model.words.weight]})
    with pytest.raises(ValueError, match=r"is a dict.*not a list"):
        psgd.Kron(model, parameter_roles=[model.words.weight])
    with pytest.raises(ValueError, match="as both"):
        psgd.Kron(model, parameter_roles=dict.fromkeys(["embedding", "hidden"], model.pos_embed))
    optimizer = psgd.Kron(model)
    with pytest.raises(ValueError, match="one flag for each"):
        optimizer.add_param_group(optimizer.param_groups[0] | {"params": parameters([(2,)])})


def test_saved_state_keeps_its_own_embeddings():
    model = Tagger()
    moved(model, plain := psgd.Kron(model.parameters()))
    (other := psgd.Kron(twin := copy.deepcopy(model))).load_state_dict(plain.state_dict())
    assert moved(twin, other) == moved(model, plain)


@pytest.mark.parametrize("cls", [psgd.Kron, *PSGD_CLASSES])
def test_nesterov_mixes_the_gradient_into_the_new_momentum(cls):
    (p,) = params = parameters([(3, 2)], torch.float64)
    options = {"normalize": False, "coast": False} if cls is psgd.Kron else {}
    fixed = {"preconditioner_init_scale": 1.0, "lr_preconditioner": 0.0}
    optimizer = cls(params, lr=1.0, momentum=0.25, nesterov=True, **fixed, **options)
    first, second = 0.1 * torch.randn(2, 3, 2, dtype=torch.float64)
    feed(optimizer, params, [first])
    before, m = p.detach().clone(), 0.25 * first + 0.75 * second
    feed(optimizer, params, [second])
    torch.testing.assert_close([before - p], optimizer.precondition([0.25 * m + 0.75 * second]))


def state_entries(shapes, embeddings=()):
    """Laid out on the meta device, which takes no memory."""
    params = [torch.empty(shape, device="meta") for shape in (*embeddings, *shapes)]
    roles = {"embedding": params[: len(embeddings)]}
    optimizer = psgd.Kron(params, preconditioner_init_scale=1.0, parameter_roles=roles)
    optimizer._arrange(params, (True,) * len(params), (True,) * len(params), None)
    tensors = [x for x in tree_leaves(list(optimizer.state.values())) if torch.is_tensor(x)]
    return sum(x.numel() for x in tensors) / sum(p.numel() for p in params)


def test_the_state_of_wide_layers_and_large_vocabularies_is_bounded():
    layer = [(2304, 768), (768, 768), (3072, 768), (768, 3072)]
    assert 3 < state_entries(layer) < 3.1  # AdamW has 2.
    assert 2.4 < state_entries(layer * 12, [(50257, 768), (1024, 768)]) < 2.5
    assert state_entries([(8192, 2048)]) < 3.1 and state_entries([(512, 512, 3, 3)]) < 3.5
    assert state_entries([(256_000, 4096)]) < 1.1 and state_entries([(10**7,)]) < 3.1


@pytest.mark.parametrize("cls", [psgd.Kron, *CLASSES])
def test_the_docstring_explains_every_argument(cls):
    assert re.findall(r"(?m)^    (\w+): ", inspect.getdoc(cls).partition("Args:")[2]) == list(
        inspect.signature(cls).parameters
    )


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
