"""The built-in baselines against their libraries, set up as their authors advise, in a plain loop."""

import contextlib
import math

import heavyball
import pytest
import pytorch_optimizer
import torch
from harness_tools import assert_resumes_exactly, write
from torch.utils._python_dispatch import TorchDispatchMode

from psgd_bench.runners import KLSOAP, Muon, NorMuon, build_optimizer
from psgd_bench.runners.optimizers import precision
from psgd_bench.runners.planning.models import load_problem
from psgd_bench.runners.training.building import Stream, make_model, stream_seed

STEPS, WARMUP = 24, 4
TOP = f"steps: {STEPS}\nwarmup: {WARMUP}\nschedule: cosine"
pytestmark = pytest.mark.filterwarnings("ignore:Learning rate changed")


def by_use_muon(model, **rest):
    hidden = [p for name, p in model.named_parameters() if p.ndim == 2 and ".layers." in name]
    others = [p for p in model.parameters() if all(p is not q for q in hidden)]
    return [{"params": hidden, "use_muon": True}, {"params": others, "use_muon": False, **rest}]


LIBRARIES = {
    "normuon": lambda model, lr: pytorch_optimizer.NorMuon(
        by_use_muon(model), lr, 0.95, 0.95, 0.1, update_scale="match_rms", adamw_lr=lr, adamw_wd=0.1
    ),
    "kl_soap": lambda model, lr: heavyball.KLSOAP(
        model.parameters(), lr, (0.9, 0.98), 0.98, weight_decay=0.1, precondition_frequency=10
    ),
    "ademamix": lambda model, lr: pytorch_optimizer.AdEMAMix(
        model.parameters(), lr, (0.9, 0.999, 0.999), 0.1, weight_decouple=True, alpha=8, t_alpha_beta3=STEPS
    ),
    "lion": lambda model, lr: pytorch_optimizer.Lion(model.parameters(), lr, (0.9, 0.99), 0.1),
    "prodigy": lambda model, lr: pytorch_optimizer.Prodigy(
        model.parameters(), lr, weight_decay=0.1, safeguard_warmup=True
    ),
    "pytorch_optimizer:Muon": lambda model, lr: pytorch_optimizer.Muon(by_use_muon(model), lr, weight_decay=0.1),
    "pytorch_optimizer:AdaMuon": lambda model, lr: pytorch_optimizer.AdaMuon(by_use_muon(model), lr, weight_decay=0.1),
}
# As Muon's and NorMuon's authors write theirs.
ONLY_GROUPS = """
    import torch
    class WithAux(torch.optim.Optimizer):
        def __init__(self, param_groups):
            for group in param_groups:
                own = {"lr": 0.02, "momentum": 0.95} if group["use_muon"] else {"lr": 3e-4, "betas": (0.9, 0.95)}
                group.update(own | {"weight_decay": 0} | group)
                assert set(group) == {"params", "use_muon", "weight_decay", *own}
            super().__init__(param_groups, {})
        def step(self):
            for group in self.param_groups:
                for p in group["params"]:
                    assert p.ndim == 2 or not group["use_muon"]
                    p.data -= group["lr"] * (p.grad * group["momentum"] if group["use_muon"] else p.grad.sign())
"""


def plain_loop(planned, folder, make):
    problem = load_problem(planned.problem, folder)
    model, generator = make_model(problem, 0), torch.Generator().manual_seed(stream_seed(0, Stream.BATCHES))
    optimizer = make(model)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda t: (t + 1) / WARMUP if t < WARMUP else (1 + math.cos(math.pi * (t - WARMUP) / (STEPS - WARMUP))) / 2,
    )
    with torch.compiler.set_stance("force_eager"):
        for step in range(STEPS):
            model.zero_grad()
            problem.loss(model, problem.batch(step, generator)).backward()
            optimizer.step()
            scheduler.step()
    return problem.evaluate(model.eval())["val_loss"].item()


@pytest.mark.parametrize("name", LIBRARIES)
def test_it_is_the_librarys(entry, run, tmp_path, monkeypatch, name):
    monkeypatch.setattr(precision, "has_bfloat16", lambda: True)
    lr = 10.0 if name == "prodigy" else 0.02
    planned = entry("gpt", f"'{name}', lr: {lr}, weight_decay: 0.1", top=TOP)
    outcome = run(planned.trial({}, 0, "final", with_curve=False))[0].outcome
    assert outcome.score == pytest.approx(plain_loop(planned, tmp_path, lambda m: LIBRARIES[name](m, lr)), rel=1e-6)
    assert outcome.score < 0.995 * outcome.initial_score


@pytest.mark.parametrize("name", [name for name in LIBRARIES if ":" not in name])
def test_it_resumes_exactly(entry, run, tmp_path, name):
    planned = entry("gpt", name, top=TOP, has_defaults=True)
    assert_resumes_exactly(run, planned.trial(planned.start | planned.starts[0], 0, "final"), tmp_path, after=12)


def test_a_class_that_takes_nothing_but_groups_is_routed_and_tuned(entry, run, tmp_path):
    write(tmp_path / "m.py", ONLY_GROUPS)
    planned = entry("gpt", "m.py:WithAux", top=TOP, has_defaults=True)
    assert list(planned.axes)[:5] == ["lr", "momentum", "betas.0", "betas.1", "weight_decay"]
    assert planned.routing["adamw trains"][0] == "0.weight" and len(planned.routing["WithAux trains"]) == 4
    first, second = (run(planned.trial(planned.start | {"momentum": x}, 0, "tune"))[0].outcome for x in (0.1, 0.9))
    assert second.score < first.score < first.initial_score


class Products(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.dtypes |= {args[0].dtype} if "mm" in function.__name__ else set()
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize("cls", [Muon, NorMuon])
def test_muon_multiplies_in_float32_where_bfloat16_is_emulated(monkeypatch, cls, nesterov):
    moves = []
    for has_it, dtype in ((True, torch.bfloat16), (False, torch.float32)):
        monkeypatch.setattr(precision, "has_bfloat16", lambda has_it=has_it: has_it)
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(24, 8), torch.nn.Linear(8, 2))
        optimizer, start = build_optimizer(model, cls, {"lr": 0.1, "nesterov": nesterov}), model[0].weight.detach() + 0
        for step in range(3):
            for p in model.parameters():
                p.grad = torch.randn_like(p)
            with Products() if step == 2 else contextlib.nullcontext() as products:
                optimizer.step()
        assert products.dtypes == {dtype}
        moves.append(model[0].weight.detach() - start)
    assert torch.dist(*moves) < 0.03 * moves[0].norm()


def test_shampoo_preconditions_small_matrices_and_decouples_its_decay(entry):
    options = entry("gpt", "shampoo, lr: 0.1, weight_decay: 0.5").options
    p = torch.nn.Parameter(torch.ones(8, 8))
    optimizer, p.grad = pytorch_optimizer.ScalableShampoo([p], **options), torch.zeros(8, 8)
    optimizer.step()
    assert len(optimizer.state[p]["pre_conditioner"].pre_conditioners) == 2
    torch.testing.assert_close(p.detach(), torch.full((8, 8), 0.95))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_kl_soap_trains_a_scalar_in_any_dtype(dtype):
    params = [torch.nn.Parameter(torch.randn(shape).to(dtype)) for shape in ((), (3,), (4, 3))]
    optimizer, losses = KLSOAP(params, lr=0.05), []
    for _ in range(12):
        optimizer.zero_grad()
        losses.append(torch.stack([(p - 5).square().mean() for p in params]))
        losses[-1].sum().backward()
        optimizer.step()
    assert (losses[-1] < losses[0]).all() and params[0].shape == ()
