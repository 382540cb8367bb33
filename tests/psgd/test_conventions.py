"""The optimizers behave as torch's own do."""

import copy
import io
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from variants import (
    CLASSES,
    LOOPBACK,
    NEWTON_CLASSES,
    PSGD_CLASSES,
    VARIANTS,
    WHITENING_CLASSES,
    bowl,
    feed,
    flat,
    parameters,
    step,
)

import psgd


def run(optimizer, params, steps):
    for _ in range(steps):
        step(optimizer, lambda: bowl(params))
    return flat(params)


def test_import_is_light():
    code = (
        "import sys, torch, psgd; x = torch.ones(3, requires_grad=True); psgd.KronWhiten(x).step(x.sum);"
        "print(*sorted({'psgd_bench', 'pandas', 'scipy', 'torch._dynamo'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize("cls", PSGD_CLASSES)
def test_reference_style_script(cls, capsys):
    x, frozen = torch.ones(20, requires_grad=True), torch.ones(2)
    optimizer = cls([x, frozen], lr_params=0.1, momentum=0.9)
    assert isinstance(optimizer, torch.optim.Optimizer)
    assert optimizer.step(lambda: [bowl([x]), "extra"])[1] == "extra"
    assert x.grad is None
    optimizer.lr_params *= 0.5
    optimizer.momentum = 0.0
    optimizer.step(lambda: bowl([x]))
    assert optimizer.param_groups[0]["lr"] == 0.05
    assert "momentum" not in optimizer.state[x]
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("cls", PSGD_CLASSES)
@pytest.mark.parametrize("style", ["backward", "backward, detached", "zero in place", "zero only", "no closure"])
def test_closure_styles_agree(cls, style):
    options = {"exact_hessian_vector_product": False} if cls in NEWTON_CLASSES else {}
    expected_params, params = parameters(), parameters()
    expected = run(cls(expected_params, seed=0, **options), expected_params, 4)
    optimizer = cls(params, seed=0, **options)
    bowl(params).backward()

    def closure():
        optimizer.zero_grad(set_to_none="zero" not in style)
        loss = bowl(params)
        if style != "zero only":
            loss.backward()
        return loss.detach() if "detached" in style else loss

    if style == "no closure" and options:
        with pytest.raises(RuntimeError, match="need a closure"):
            optimizer.step()
        return
    for _ in range(4):
        if style == "no closure":
            closure()
        optimizer.step(None if style == "no closure" else closure)
    assert torch.equal(flat(params), expected)


@pytest.mark.parametrize("cls", NEWTON_CLASSES)
def test_exact_products_explain_a_closure_that_calls_backward(cls):
    params = parameters()
    with pytest.raises(RuntimeError, match="exact_hessian_vector_product=False"):
        cls(params).step(lambda: bowl(params).backward())


@pytest.mark.parametrize("cls", CLASSES)
def test_groups_and_schedulers(cls):
    a, b, late = parameters([(4, 3), (4, 3), (15,)])
    start = [p.detach().clone() for p in (a, b, late)]
    optimizer = cls([{"params": [a]}, {"params": [b], "lr": 0.0}], lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    run(optimizer, [a, b, late], 1)
    scheduler.step()
    optimizer.add_param_group({"params": [late]})
    run(optimizer, [a, b, late], 1)
    assert [group["lr"] for group in optimizer.param_groups] == [0.005, 0.0, 0.01]
    assert [torch.allclose(p, old, atol=1e-6) for p, old in zip((a, b, late), start)] == [False, True, False]
    with pytest.raises(ValueError, match="lr"):
        optimizer.add_param_group({"params": parameters(), "lr": -1})
    assert len(optimizer.param_groups) == 3


def test_lr_params_scales_all_groups():
    a, b = parameters([(3,), (3,)])
    optimizer = psgd.KronWhiten([{"params": [a]}, {"params": [b], "lr_params": 0.4}], lr=0.1)
    optimizer.lr_params *= 0.5
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.05, 0.2])


@pytest.mark.parametrize("cls", PSGD_CLASSES)
def test_weight_decay_is_decoupled(cls):
    plain, decayed = parameters(), parameters()
    difference = run(cls(plain, lr=0.1, seed=0), plain, 1) - run(
        cls(decayed, lr=0.1, weight_decay=0.5, seed=0), decayed, 1
    )
    torch.testing.assert_close(difference, 0.05 * flat(parameters()))


@pytest.mark.parametrize("cls", [*WHITENING_CLASSES, psgd.Apollo, psgd.AccSGD])
def test_grad_scaler_and_autocast(cls):
    ends = []
    for scale, step_inside in ((1.0, False), (1024.0, True)):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(6, 6), torch.randn(8, 6)
        optimizer, scaler = cls(model.parameters()), torch.amp.GradScaler("cpu", init_scale=scale)
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                loss = model(x).float().square().mean()
            scaler.scale(loss).backward()
            with torch.autocast("cpu", enabled=step_inside):
                scaler.step(optimizer)
            scaler.update()
        ends.append(flat(model.parameters()))
    assert torch.equal(*ends)


@pytest.mark.parametrize("cls", [psgd.KronWhiten, psgd.DenseNewton])
def test_update_probability_and_its_schedule(cls):
    params = parameters()
    optimizer = cls(params, preconditioner_update_probability=lambda step: 1.0 if step < 20 else 0.25)
    run(optimizer, params, 20)
    assert optimizer.diagnostics().fits == 20
    optimizer.load_state_dict(reloaded(optimizer.state_dict()))
    run(optimizer, params, 400)
    assert 80 < optimizer.diagnostics().fits - 20 < 120
    assert optimizer.diagnostics().hvps == (optimizer.diagnostics().fits if cls is psgd.DenseNewton else 0)


def reloaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.filterwarnings("ignore:.*risky")
@pytest.mark.parametrize("make", [*VARIANTS, psgd.Apollo, psgd.AccSGD])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_exact_resume(make, dtype):
    options = {} if make in CLASSES else {"momentum": 0.9, "preconditioner_update_probability": 0.7}
    params = parameters(dtype=dtype)
    optimizer = make(params, **options)
    run(optimizer, params, 5)
    copies = [copy.deepcopy((optimizer, params)), pickle.loads(pickle.dumps((optimizer, params)))]
    torch.manual_seed(99)
    fresh = copy.deepcopy(params)
    copies.append((make(fresh), fresh))
    saved = optimizer.state_dict()
    expected = run(optimizer, params, 5)
    copies[-1][0].load_state_dict(reloaded(saved))
    for other, other_params in copies:
        assert torch.equal(run(other, other_params, 5), expected)
        assert all(x.dtype == torch.float32 for state in other.state.values() for x in state.get("L", []))


def test_clearing_the_state_restarts_the_preconditioner():
    params = parameters()
    optimizer = psgd.KronWhiten(params, momentum=0.9)
    run(optimizer, params, 3)
    optimizer.state.clear()
    run(optimizer, params, 1)
    assert optimizer.state[params[0]]["momentum_steps"] == 1


def test_units_stay_small_however_large_the_model():
    params = [torch.zeros(shape, requires_grad=True) for shape in [(128, 512), (128, 128), (512,)] * 40]
    optimizer = psgd.KronWhiten(params, preconditioner_init_scale=1.0)
    optimizer.precondition(params)
    assert max(sum(len(b.indices) * b.size for b in unit.blocks) for unit in optimizer._arrangement.units) <= 2**20


def test_state_does_not_depend_on_stacking(monkeypatch):
    params = parameters([(4, 4)] * 3)
    optimizer = psgd.KronWhiten(params, momentum=0.9)
    run(optimizer, params, 3)
    saved, fresh = optimizer.state_dict(), copy.deepcopy(params)
    assert all(
        q.untyped_storage().nbytes() == q.nbytes for state in saved["state"].values() for q in state["Q"].values()
    )
    expected = run(optimizer, params, 3)
    monkeypatch.setattr("psgd._execution.layout._CPU_ENTRIES", 1)
    other = psgd.KronWhiten(fresh)
    other.load_state_dict(saved)
    torch.testing.assert_close(run(other, fresh, 3), expected)


@pytest.mark.parametrize("cls", CLASSES)
def test_state_of_format_1_still_resumes(cls):
    kept = torch.load(Path(__file__).parents[1] / "fixtures/v1/optimizers.pt", weights_only=True)[cls.__name__]
    params = [p.requires_grad_() for p in kept["params"]]
    optimizer = cls(params)
    optimizer.load_state_dict(kept["state"])
    torch.testing.assert_close(run(optimizer, params, 2), kept["two_steps_later"], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("cls", CLASSES)
def test_foreign_state_is_refused_and_changes_nothing(cls):
    params = parameters()
    optimizer = cls(params)
    run(optimizer, params, 1)
    newer = optimizer.state_dict()
    newer["param_groups"][0]["psgd"]["version"] = 99
    other = cls(parameters([(4, 3), (9, 3), (5,), ()]))
    for state, message in [
        (newer, "format 99"),
        (torch.optim.SGD(params).state_dict(), "another library"),
        (optimizer.state_dict(), "another shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            other.load_state_dict(state)
    assert not other.state_dict()["state"]


@pytest.mark.parametrize("cls", PSGD_CLASSES)
def test_looking_inside(cls):
    params = parameters()
    limit = "grad_clip_max_amp" if cls in WHITENING_CLASSES else "grad_clip_max_norm"
    optimizer = cls(params, lr=1.0, **{limit: 1e-3})
    with pytest.raises(RuntimeError, match="first step"):
        optimizer.precondition(params)
    gradients = [torch.ones_like(p) for p in params]
    feed(optimizer, params, gradients)
    setattr(optimizer, limit, float("inf"))
    before = flat(params)
    feed(optimizer, params, gradients)
    torch.testing.assert_close(before - flat(params), flat(optimizer.precondition(gradients)))
    report = optimizer.diagnostics()
    assert (report.steps, report.fits, report.skipped_steps, report.clipping_rate) == (2, 2, 0, 0.5)
    assert max(report.L[0]) > 0


REPLICA = """
import sys, torch, psgd, replica_checks
rank = int(sys.argv[1])
torch.distributed.init_process_group("gloo", init_method=f"file://{sys.argv[2]}/meet", rank=rank, world_size=2)
ends = {}
for name, options in [("KronWhiten", {"dQ": dQ}) for dQ in psgd.geometries()] + [
    ("LRAWhiten", {}), ("KronNewton", {"exact_hessian_vector_product": False})
]:
    torch.manual_seed(rank)
    layers = torch.nn.Linear(6, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), gradient_as_bucket_view=True)
    start = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = getattr(psgd, name)(model.parameters(), momentum=0.9, preconditioner_update_probability=0.5, **options)
    def closure():
        optimizer.zero_grad()
        model(torch.randn(8, 6)).square().mean().backward()
    for _ in range(20):
        optimizer.step(closure)
    ends[name + str(options)] = torch.nn.utils.parameters_to_vector(model.parameters()).detach() - start
replica_checks.on_two_ranks(rank)
torch.save(ends, f"{sys.argv[2]}/{rank}.pt")
torch.distributed.barrier()
torch.distributed.destroy_process_group()
from psgd_bench.common.gloo import let_gloo_finish
let_gloo_finish()
"""


def test_ddp_replicas_stay_identical(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, reversed(Path(__file__).parents[1:3]))))
    replicas = [subprocess.Popen([sys.executable, "-c", REPLICA, str(rank), tmp_path]) for rank in (0, 1)]
    try:
        assert [replica.wait(200) for replica in replicas] == [0, 0]
    finally:
        for replica in replicas:
            replica.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert len(first) == 9
    for name, moved in first.items():
        assert moved.norm() > 1e-3 and torch.equal(moved, second[name]), name
