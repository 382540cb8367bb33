"""What training frameworks do to an optimizer: `param_groups` and `state` are the truth."""

import copy
import math
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from variants import LOOPBACK, bowl, flat, parameters, step

import psgd

WHITEN = {"lr": 0.01, "momentum": 0.9, "grad_clip_max_amp": 1.0, "preconditioner_update_probability": 0.7, "seed": 0}
NEWTON = {"lr": 0.1, "momentum": 0.5, "grad_clip_max_norm": 1.0, "preconditioner_update_probability": 0.7, "seed": 0}
PSGD = {
    "Kron": partial(psgd.Kron, lr=0.01),
    "blocked": partial(psgd.Kron, lr=0.01, block_size=4),
    "KronWhiten": partial(psgd.KronWhiten, **WHITEN),
    "LRAWhiten": partial(psgd.LRAWhiten, **WHITEN),
    "KronNewton": partial(psgd.KronNewton, **NEWTON),
    "LRANewton": partial(psgd.LRANewton, **NEWTON),
    "DenseNewton": partial(psgd.DenseNewton, **NEWTON),
}
MAKERS = PSGD | {"Apollo": partial(psgd.Apollo, warmup=20, weight_decay=0.1), "AccSGD": psgd.AccSGD}
each_class = pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
each_psgd = pytest.mark.parametrize("make", PSGD.values(), ids=PSGD)
X = torch.randn(64, 6, generator=torch.Generator().manual_seed(0))


def net(seed=1):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 1))


def loss(model, rows=slice(None)):
    x = X[rows].to(model[0].weight.dtype)
    return (model(x) - x.sum(1, keepdim=True) / 2).square().sum() / len(X)


def train(model, optimizer, steps=4):
    for _ in range(steps):
        step(optimizer, lambda: loss(model))
    optimizer.zero_grad()
    return flat(model.parameters())


def trained(make, steps=4):
    model = net()
    train(model, optimizer := make(model.parameters()), steps)
    return model, optimizer


def tensors_in(state):
    for value in state.values() if isinstance(state, dict) else state:
        yield from tensors_in(value) if isinstance(value, dict | list) else [value] * torch.is_tensor(value)


def replace_parameter(model, optimizer):
    old = model[0].weight
    model[0].weight = optimizer.param_groups[0]["params"][0] = nn.Parameter(old.detach().clone())
    optimizer.state[model[0].weight] = optimizer.state.pop(old)


def swap_storage(model, optimizer):
    for x in [*tensors_in(optimizer.state), *model.parameters()]:
        x.data = x.data.clone()


def copy_tensors(_, optimizer):
    for state in optimizer.state.values():
        state.update({key: value.clone() for key, value in state.items() if torch.is_tensor(value)})


def copy_state(_, optimizer):
    optimizer.state.update({p: copy.deepcopy(state) for p, state in optimizer.state.items()})


def replace_groups(_, optimizer):
    old = optimizer.param_groups[0]
    optimizer.param_groups = [dict(old)]
    old["lr"] = 0


@each_class
@pytest.mark.parametrize("meddle", [replace_parameter, swap_storage, copy_tensors, copy_state, replace_groups])
def test_an_equal_replacement_changes_nothing(make, meddle):
    (model, optimizer), (plain, untouched) = trained(make), trained(make)
    for _ in range(2):
        meddle(model, optimizer)
        assert torch.equal(train(model, optimizer, 2), train(plain, untouched, 2))
    torch.testing.assert_close(optimizer.state_dict()["state"], untouched.state_dict()["state"], rtol=0, atol=0)


@each_class
def test_state_that_is_put_back_rewinds_the_run(make):
    model, optimizer = trained(make)
    weights, states = copy.deepcopy(model.state_dict()), {p: copy.deepcopy(s) for p, s in optimizer.state.items()}
    expected = train(model, optimizer)
    model.load_state_dict(weights)
    optimizer.state.update(states)
    assert torch.equal(train(model, optimizer), expected)


@each_psgd
@pytest.mark.parametrize("index", [0, 1])
def test_a_pruned_parameter_whose_state_is_dropped_trains(make, index):
    params = parameters([(6, 5), (7,), (3,)])
    optimizer = make(params)
    step(optimizer, lambda: bowl(params))
    del optimizer.state[params[index]]
    params[index] = optimizer.param_groups[0]["params"][index] = params[index].detach()[:4].clone().requires_grad_()
    before = bowl(params), params[index].clone()
    for _ in range(5):
        step(optimizer, lambda: bowl(params))
    assert bowl(params) < before[0] and not torch.equal(params[index], before[1])


@each_psgd
def test_state_follows_a_change_of_dtype(make):
    model, optimizer = trained(make)
    train(model.double(), optimizer)
    assert {x.dtype for x in tensors_in(optimizer.state)} == {torch.float64}


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("Kron", "dQ", "QUAD4P"),
        ("DenseNewton", "dQ", "EQ"),
        ("KronNewton", "preconditioner_max_size", 2),
        ("KronWhiten", "block_size", 4),
        ("blocked", "block_size", None),
        ("LRAWhiten", "rank_of_approximation", 2),
    ],
)
def test_a_structural_option_raises_until_the_state_is_cleared(name, option, value):
    model, optimizer = trained(PSGD[name])
    optimizer.param_groups[0][option] = value
    before = flat(model.parameters())
    with pytest.raises(ValueError, match="undo the change"):
        train(model, optimizer)
    assert torch.equal(flat(model.parameters()), before)
    optimizer.state.clear()
    train(model, optimizer)
    wanted = trained(partial(PSGD[name], **{option: value}))[1]
    assert [x.shape for x in tensors_in(optimizer.state)] == [x.shape for x in tensors_in(wanted.state)]


def test_other_structural_options_take_effect():
    params = parameters(dtype=torch.bfloat16)
    optimizer = psgd.Kron(params)
    step(optimizer, lambda: bowl(params))
    optimizer.param_groups[0].update(preconditioner_dtype=torch.float32, master_weights=True)
    step(optimizer, lambda: bowl(params))
    assert optimizer.state[params[0]]["Q"][0].dtype == optimizer.state[params[0]]["master"].dtype == torch.float32


@each_class
def test_reading_the_state_before_the_first_step_changes_nothing(make):
    model = net()
    optimizer = make(model.parameters())
    assert len(get_optimizer_state_dict(model, optimizer)["state"]) == 4
    assert torch.equal(train(model, optimizer), flat(trained(make)[0].parameters()))


def test_a_first_step_on_zero_gradients_still_decays():
    (p,) = parameters([(3,)])
    before, p.grad = p.detach().clone(), torch.zeros(3)
    psgd.Kron([p], lr=0.5, weight_decay=1.0).step()
    assert torch.equal(p, before / 2)


@each_class
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flatten", [False, True])
def test_a_distributed_checkpoint_resumes(make, flatten, tmp_path):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    model, optimizer = trained(make)
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer, options=options)}, checkpoint_id=tmp_path)
    twin = copy.deepcopy(model)
    other = make(twin.parameters())
    saved = {"optimizer": get_optimizer_state_dict(twin, other, options=options)}
    dcp.load(saved, checkpoint_id=tmp_path)
    set_optimizer_state_dict(twin, other, saved["optimizer"], options=options)
    assert torch.equal(train(model, optimizer), train(twin, other))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_of_format_1_resumes(tmp_path):
    kept = torch.load(Path(__file__).parents[1] / "fixtures/v1/optimizers.pt", weights_only=True)["KronWhiten"]
    model = nn.ParameterList(kept["params"])
    params, old = list(model), kept["state"]
    old["param_groups"][0]["params"] = list(map(str, old["param_groups"][0]["params"]))
    dcp.save({"optimizer": old}, checkpoint_id=tmp_path)
    optimizer = psgd.KronWhiten(params, momentum=old["param_groups"][0]["momentum"])
    saved = {"optimizer": get_optimizer_state_dict(model, optimizer)}
    dcp.load(saved, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_optimizer_state_dict(model, optimizer, saved["optimizer"])
    for _ in range(2):
        step(optimizer, lambda: bowl(params))
    torch.testing.assert_close(flat(params), kept["two_steps_later"], rtol=1e-3, atol=1e-4)


@pytest.fixture
def process_group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/meet", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@each_class
def test_zero_redundancy_resumes(make, process_group):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    cls, options = getattr(make, "func", make), dict(getattr(make, "keywords", {}))
    options |= {"exact_hessian_vector_product": False} if "Newton" in cls.__name__ else {}

    def run(model, optimizer):
        for _ in range(5):
            optimizer.zero_grad()
            optimizer.step(lambda: loss(model).backward())
        return flat(model.parameters())

    run(model := net(), optimizer := ZeroRedundancyOptimizer(model.parameters(), cls, **options))
    optimizer.consolidate_state_dict()
    other = ZeroRedundancyOptimizer((twin := copy.deepcopy(model)).parameters(), cls, **options)
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert torch.equal(run(model, optimizer), run(twin, other))


@each_class
def test_hooks_see_and_change_the_saved_form(make):
    _, optimizer = trained(make)
    seen = []
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"] | {"state": {}})
    optimizer.register_load_state_dict_post_hook(lambda loaded: seen.append(any(loaded.state.values())))
    saved = optimizer.state_dict()
    assert saved["wrapped"]["state"][0]["psgd"]["steps"] == 4
    optimizer.load_state_dict(saved)
    assert seen == [False]


@pytest.mark.parametrize("cls", [psgd.KronNewton, psgd.LRANewton, psgd.DenseNewton])
def test_finite_differences_leave_accumulated_gradients_out_of_the_product(cls):
    def preconditioned(accumulated):
        (x,) = parameters([(12,)], torch.float64)
        optimizer = cls([x], lr=0.0, exact_hessian_vector_product=False, seed=0)
        for _ in range(3):
            x.grad = torch.full_like(x, accumulated)
            optimizer.step(lambda: x.square().sum().backward())
            torch.testing.assert_close(x.grad, accumulated + 2 * x.detach())
        return optimizer.precondition(torch.ones_like(x))

    torch.testing.assert_close(preconditioned(5.0), preconditioned(0.0), rtol=1e-4, atol=0)


@each_class
def test_what_a_subclass_keeps_in_the_state_is_left_alone(make):
    model, optimizer = trained(make)
    optimizer.state[model[0].weight].update(own := {"history": [1, 2], "table": {}})
    optimizer.state["restarts"] = optimizer.state[-1] = 3
    optimizer.load_state_dict(optimizer.state_dict())
    train(model, optimizer, 1)
    assert optimizer.state[model[0].weight].items() >= own.items() and optimizer.state["restarts"] == 3
    assert optimizer.state[-1] == 3


def test_step_hooks_and_the_profiler_see_a_step():
    model, optimizer = trained(MAKERS["Kron"], 1)
    seen = []
    for register in (
        optimizer.register_step_pre_hook,
        optimizer.register_step_post_hook,
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ):
        with register(lambda *_: seen.append(optimizer.diagnostics().steps)):
            train(model, optimizer, 1)
    assert seen == [1, 3, 3, 5]
    with torch.autograd.profiler.profile() as profile:
        train(model, optimizer, 1)
    assert "Optimizer.step#Kron.step" in {event.name for event in profile.function_events}


@each_class
def test_params_by_keyword(make):
    assert len(make(params=net().parameters()).param_groups[0]["params"]) == 4


def test_learning_rates_keep_their_ratio_through_zero():
    a, b = parameters([(3,), (3,)])
    optimizer = psgd.KronWhiten([{"params": [a]}, {"params": [b], "lr": 0.002}])
    for rate in (0, 0, 0.01):
        optimizer.lr_params = rate
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.01, 0.02])


def test_the_originals_later_scripts():
    params, others = [*parameters(), torch.ones(1)], parameters()
    optimizer = psgd.KronWhiten(params, 9, 1.0, 1.0, 0.1, 0.1, 0.9, 1e-9, 0.0, (0.5, 0.6), seed=0)
    other = psgd.KronWhiten(others, 9, 1.0, 1.0, 0.1, grad_clip_max_amps=(0.5, 0.6), seed=0)
    step(optimizer, lambda: bowl(params[:-1])), step(other, lambda: bowl(others))
    assert torch.equal(flat(optimizer._params_with_grad), flat(others))


def test_exact_products_of_a_compiled_model():
    model, plain = net(), trained(partial(psgd.KronNewton, seed=0))[0]
    compiled, optimizer = torch.compile(model, backend="aot_eager"), psgd.KronNewton(model.parameters(), seed=0)
    for _ in range(4):
        optimizer.step(lambda: (compiled(X) - X.sum(1, keepdim=True) / 2).square().sum() / len(X))
    assert torch.equal(flat(model.parameters()), flat(plain.parameters()))


def test_an_operation_without_a_second_derivative_says_what_to_do():
    (x,) = parameters([(4, 3)])
    with pytest.raises(RuntimeError, match="set exact_hessian_vector_product=False"):
        psgd.KronNewton([x]).step(lambda: nn.functional.multi_margin_loss(x, torch.arange(4) % 3, p=2))


def test_flat_parameters_are_refused():
    (p,) = parameters([(12,)])
    p._is_flat_param = True
    with pytest.raises(ValueError, match="use fully_shard"):
        psgd.Kron([p])


@pytest.mark.slow
def test_pro4p_stays_positive_along_a_flat_direction():
    x = torch.randn(256, 4)
    x[:, 3] = x[:, 2]
    y = (x[:, :3] + 0.5 * torch.randn(256, 3)).argmax(1)
    w = (0.1 * torch.randn(4, 3)).requires_grad_()
    optimizer = psgd.KronWhiten([w], math.inf, 1.0, 1.0, 0.01, 0.3, momentum=0.9, grad_clip_max_amp=1.0, dQ="PRO4P")
    for index in range(8000):
        rows = slice(index % 8 * 32, index % 8 * 32 + 32)
        optimizer.step(lambda rows=rows: nn.functional.cross_entropy(x[rows] @ w, y[rows]))
        assert index < 1000 or nn.functional.cross_entropy(x @ w, y) < 0.6


@pytest.mark.parametrize("option", [{"master_weights": True}, {"preconditioner_dtype": torch.float32}])
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_that_loses_precision_says_so(tmp_path, option, recwarn):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

    model = torch.nn.Linear(3, 3).bfloat16()
    optimizer = psgd.Kron(model.parameters(), **option)
    model(torch.ones(3).bfloat16()).sum().backward()
    optimizer.step()
    model.zero_grad()
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)

    def warns(other, state=None):
        recwarn.clear()
        if state is None:
            dcp.load(state := get_optimizer_state_dict(model, other), checkpoint_id=tmp_path)
        set_optimizer_state_dict(model, other, state)
        return any("lost that precision" in str(each.message) for each in recwarn)

    assert not warns(psgd.Kron(model.parameters(), **option))
    without = {"master_weights": False} if "master_weights" in option else {}
    assert not warns(psgd.Kron(model.parameters(), **without), get_optimizer_state_dict(model, optimizer))
    assert warns(psgd.Kron(model.parameters(), **without))


@pytest.mark.parametrize("option", [{"maximize": True}, {"betas": (0.9, 0.99)}])
def test_an_option_of_adamw_in_a_group_is_not_ignored_in_silence(option):
    with pytest.warns(UserWarning, match=f"Kron has no option {next(iter(option))}"):
        psgd.Kron([{"params": [torch.ones(2, requires_grad=True)], **option}])


@pytest.mark.parametrize(
    "name", ["momentum", "lr_preconditioner", "grad_clip_max_amp", "grad_clip_max_element", "embedding_lr_scale"]
)
def test_a_bad_value_written_into_a_group_stops_the_step(name):
    value = 1.5 if name == "momentum" else -1
    p = torch.ones(2, requires_grad=True)
    p.grad, optimizer = torch.ones(2), psgd.Kron([p])
    optimizer.step()
    before, optimizer.param_groups[0][name] = p.clone(), value
    for _ in range(2):
        with pytest.raises(ValueError, match=f"{name} must be"):
            optimizer.step()
    assert torch.equal(p, before)
