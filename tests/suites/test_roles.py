import pytest
import torch
from harness_tools import PROBLEMS
from torch import nn

from psgd_bench.runners import Muon, build_optimizer
from psgd_bench.runners.optimizers.grouping import Parameters, with_kernels
from psgd_bench.runners.planning.models import load_problem
from psgd_bench.runners.training.building import first_batch, make_model
from psgd_bench.runners.training.tracing import traced_usage
from psgd_bench.suites import Problem
from psgd_bench.suites.problems.gpt import gpt
from psgd_bench.suites.problems.resnet import resnet
from psgd_bench.suites.problems.vit import ViT
from psgd_bench.suites.roles import Usage, default_roles


def test_roles_follow_the_modules_types():
    model = nn.ModuleDict(
        {
            "head": nn.Linear(2, 2),
            "words": nn.Embedding(2, 2),
            "rnn": nn.RNN(2, 2),
            "scaled": nn.utils.parametrizations.weight_norm(nn.Linear(2, 2, bias=False)),
            "a": nn.GroupNorm(1, 2),
            "b": type("LlamaRMSNorm", (nn.PReLU,), {})(),
        }
    )
    model.cls_token = nn.Parameter(torch.zeros(1, 1, 2))
    by_role = {}
    for name, role in Problem().roles(model).items():
        by_role.setdefault(role, []).append(name.replace(".parametrizations.weight", ""))
    assert by_role == {
        "embedding": ["cls_token", "words.weight"],
        "head": ["head.weight"],
        "bias": ["head.bias", "rnn.bias_ih_l0", "rnn.bias_hh_l0"],
        "hidden": ["rnn.weight_ih_l0", "rnn.weight_hh_l0", "scaled.original0", "scaled.original1"],
        "norm": ["a.weight", "a.bias", "b.weight"],
    }


def test_a_tied_head_answers_to_both_roles_and_is_in_one_group():
    model = nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2, bias=False), nn.Linear(2, 3, bias=False))
    model[2].weight = model[0].weight
    assert Parameters(model, Problem().roles(model)).divided([["head"], ["embedding"]]) == [
        ["0.weight"],
        [],
        ["1.weight"],
    ]
    with pytest.raises(ValueError, match="Did you mean 'head'"):
        Parameters(model, {"1.weight": "haed"})


@pytest.mark.parametrize(
    ("make", "left"),
    [
        (lambda: gpt(5, 4, 1, 8), {"0.weight", "1.positions", "2.weight"}),
        (lambda: resnet(8, 2, 3, 10), {"0.0.weight", "7.weight"}),
        (lambda: ViT("digits", layers=1, width=8).model(), {"embedding.weight", "body.positions", "head.weight"}),
    ],
)
def test_muon_leaves_embeddings_the_head_and_the_first_convolution_to_adamw(make, left):
    model = make()
    optimizer = build_optimizer(model, Muon, {"lr": 0.1}, [{"params": ["norm"], "lr": 0.2}])
    for p in model.parameters():
        p.grad = torch.randn_like(p).sign() * (1 + torch.rand_like(p))
    before = {name: p.detach().clone() for name, p in model.named_parameters()}
    optimizer.step()
    # AdamW's first step is the learning rate times the gradient's sign.
    steps = {name: (before[name] - p) * p.grad.sign() for name, p in model.named_parameters()}
    by_adamw = {name for name, step in steps.items() if torch.allclose(step, torch.tensor(0.1), atol=1e-5)}
    assert {name for name in by_adamw if steps[name].ndim > 1} == left
    norms = [name for name, role in Problem().roles(model).items() if role == "norm"]
    assert norms and all(torch.allclose(steps[name], torch.tensor(0.2), atol=1e-5) for name in norms)


@pytest.mark.parametrize("name", PROBLEMS)
def test_our_own_models_declare_their_layers_as_they_use_them(entry, tmp_path, name):
    problem = load_problem(entry(name, "sgd").problem, tmp_path)
    model = make_model(problem, 0)
    traced, declared = traced_usage(model, first_batch(problem), problem.loss), Usage.declared(model)
    found = [with_kernels(default_roles(model, usage), usage) for usage in (traced, declared)]
    assert found[0] == found[1]
