"""`compile` and `capturable` give the plain step's result."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from stand_in import Replay, on_meta

import psgd
from psgd._execution import compiled
from psgd._linalg import products

SHAPES = [(6, 5), (6, 5), (7,), (4, 3, 2, 2), (1, 9), ()]


def make(cls=psgd.Kron, shapes=SHAPES, dtype=torch.float64, device="cpu", **options):
    params = [torch.ones(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]
    for p in params:
        p.grad = torch.zeros_like(p)
    return cls(params, **({"lr": 0.01, "momentum": 0.7, "weight_decay": 0.1, "seed": 3} | options))


def train(optimizer, steps, step=None, broken=(), scale=1.0):
    params = optimizer.param_groups[0]["params"]
    for index in steps:
        generator = torch.Generator().manual_seed(index)
        for p in params:
            p.grad.copy_(scale * (torch.randn(p.shape, dtype=p.dtype, generator=generator) + p.detach()))
        if index in broken:
            params[-1].grad.view(-1)[0] = torch.nan
        (step or optimizer.step)()
    return torch.cat([p.detach().reshape(-1) for p in params])


def counts(optimizer):
    report = optimizer.diagnostics()
    return report.steps, report.skipped_steps, report.fits, round(report.clipping_rate, 9)


@pytest.fixture
def built(monkeypatch):
    """Kernels are traced, but run as they are: compiling one takes ten seconds."""
    graphs = []
    monkeypatch.setattr(compiled, "_kernels", {})
    monkeypatch.setattr(compiled, "compiled", lambda graph, _: graphs.append(graph) or graph)
    return graphs


@pytest.mark.parametrize("dQ", psgd.geometries())
def test_the_kernel_is_the_plain_fit_with_the_same_noise(built, dQ):
    options = {"shapes": SHAPES[:3], "cls": psgd.KronWhiten, "dQ": dQ, "damping": 0.1, "preconditioner_max_skew": 2}
    plain, fast = make(**options), make(compile=True, **options)
    for index in range(4):
        for optimizer in (plain, fast):
            optimizer.param_groups[0].update(lr=0.01 / (1 + index), lr_preconditioner=0.5 / (1 + index))
        torch.testing.assert_close(train(fast, [index]), train(plain, [index]), rtol=1e-10, atol=0)
    train(make(compile=True, **options), range(2))
    assert len(built) == 1


def state_of(optimizer):
    saved = optimizer.state_dict()["state"].values()
    return [x for state in saved for x in torch.utils._pytree.tree_leaves(state) if isinstance(x, torch.Tensor)]


@pytest.mark.parametrize(
    ("options", "kernels"),
    [
        ({"preconditioner_update_probability": 0.5}, 2),
        ({"update_preconditioner_first": False, "whiten_grad": False}, 1),
        ({"cls": psgd.KronWhiten, "grad_clip_max_amps": (0.5, 0.6)}, 1),
        ({"cls": psgd.KronWhiten, "momentum": 0.0, "grad_clip_max_amp": float("inf")}, 1),
        ({"block_size": 4, "merge_dims": True, "shapes": SHAPES[2:4]}, 1),
        ({"dtype": torch.bfloat16, "master_weights": True, "preconditioner_dtype": torch.float64}, 1),
        # Noise from bytes and Gaussian noise, of sizes that are drawn together and that aren't.
        ({"shapes": [(64, 40), (64, 40), (48, 64), (45, 47), (48,), (48,), (32,), (16,), (20,)], "damping": 0.1}, 1),
        ({"capturable": True, "preconditioner_update_probability": 0.5}, 1),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*skipped a step")
def test_the_kernel_follows_every_option(built, options, kernels):
    plain, fast = (make(compile=flag, **{"shapes": SHAPES[:3]} | options) for flag in (False, True))
    torch.testing.assert_close(*(train(each, range(8), broken=[4]) for each in (fast, plain)))
    torch.testing.assert_close(state_of(fast), state_of(plain))
    assert counts(fast) == counts(plain) and len(built) == kernels


def test_scheduled_options_reach_the_kernel_and_compile_nothing(built):
    plain, fast = (make(shapes=SHAPES[:3], compile=flag) for flag in (False, True))
    for index in range(1, 5):
        for optimizer in (plain, fast):
            changing = ("momentum", "betaL", "damping", "weight_decay", "grad_clip_max_amp")
            optimizer.param_groups[0].update(dict.fromkeys(changing, 0.4 / index))
        torch.testing.assert_close(train(fast, [index]), train(plain, [index]), rtol=1e-10, atol=0)
    assert counts(fast) == counts(plain) and len(built) == 1


def test_the_kernel_sees_factors_that_were_changed_between_steps(built):
    plain, fast = (make(shapes=[(6, 40)], compile=flag) for flag in (False, True))
    for optimizer in (plain, fast):
        train(optimizer, range(2))
        next(iter(optimizer.state.values()))["Q"][0].mul_(0.1)
    torch.testing.assert_close(train(fast, range(2, 4)), train(plain, range(2, 4)), rtol=1e-10, atol=0)


def test_the_kernel_takes_huge_gradients_as_the_plain_step_does(built):
    plain, fast = (make(shapes=SHAPES[:1], dtype=torch.float32, compile=flag) for flag in (False, True))
    for steps, scale in ((range(2), 1.0), (range(2, 4), 1e30)):
        torch.testing.assert_close(train(fast, steps, scale=scale), train(plain, steps, scale=scale))


def test_a_missing_compiler_is_named_before_anything_changes():
    from torch._inductor import config

    optimizer = make(shapes=[(2,)], compile=True)
    with config.patch({"cpp.cxx": ("no-such-compiler",)}), pytest.raises(RuntimeError, match=r"apt install g\+\+"):
        train(optimizer, [0])
    assert not any(optimizer.state.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{}, {"capturable": True}, {"dQ": "EQ", "dtype": torch.bfloat16}, {"cls": psgd.KronWhiten, "dQ": "PRO4P"}],
    ids=str,
)
def test_a_real_compiler_agrees(options):
    options = {"dtype": torch.float32} | options
    fast, plain = (train(make(compile=flag, **options), range(5)) for flag in (True, False))
    torch.testing.assert_close(fast, plain)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch is built without oneDNN")
@pytest.mark.slow
def test_a_real_compiler_takes_the_large_products_of_onednn(monkeypatch):
    monkeypatch.setattr(products, "_HAS_ONEDNN", True)
    monkeypatch.setattr(products, "_KERNELS_MIN_MULTIPLIES", products._ONEDNN_MIN_MULTIPLIES)
    fast, plain = (make(shapes=[(128, 160)], dtype=torch.float32, compile=flag) for flag in (True, False))
    torch.testing.assert_close(train(fast, range(3)), train(plain, range(3)))


COUNT_CACHE_HITS = """
import torch, psgd
from torch._dynamo.utils import counters
def trained(**options):
    p = torch.ones(208, 224, requires_grad=True)
    optimizer = psgd.Kron([p], lr=0.01, seed=0, **options)
    for step in range(3):
        p.grad = torch.randn(p.shape, generator=torch.Generator().manual_seed(step))
        optimizer.step()
    return p
torch.testing.assert_close(trained(compile=True), trained())
print(counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""


@pytest.mark.slow
def test_a_second_process_finds_every_kernel_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    first, second = (subprocess.check_output([sys.executable, "-c", COUNT_CACHE_HITS], text=True) for _ in range(2))
    assert (first.split(), second.split()) == (["0", "1"], ["1", "0"])


def test_a_step_can_be_wrapped_in_torch_compile():
    optimizer, graphs = make(), []
    step = torch.compile(lambda: optimizer.step(), backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(train(optimizer, range(3), step), train(make(), range(3))) and not graphs


@pytest.mark.filterwarnings("ignore:.*skipped a step")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"preconditioner_update_probability": 0.5, "update_preconditioner_first": False},
        {"cls": psgd.KronWhiten, "momentum": 0.0, "dQ": "PRO4P"},
        {"dQ": "QEP", "block_size": 4, "merge_dims": True},
        {"dtype": torch.complex128},
    ],
    ids=str,
)
def test_a_replayed_step_is_the_plain_one_and_skips_as_it_does(options):
    options = {"damping": 0.0, "preconditioner_max_skew": 0.9} | options  # The two draw other noise.
    plain, captured = make(**options), make(capturable=True, **options)
    train(captured, range(2), broken=[0])
    graph = Replay()
    train(captured, [2], lambda: record(graph, captured.step))
    replayed = train(captured, range(3, 12), graph.replay, broken=[5, 6])
    torch.testing.assert_close(replayed, train(plain, range(12), broken=[0, 5, 6]), rtol=1e-7, atol=0)
    assert counts(captured) == counts(plain) and captured.skipped_steps == 3
    torch.save(captured.state_dict(), file := io.BytesIO())
    twin = copy.deepcopy(captured)
    plain.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for p in twin.param_groups[0]["params"]:
        p.grad = torch.zeros_like(p)
    torch.testing.assert_close(train(twin, range(12, 15)), train(plain, range(12, 15)), rtol=1e-7, atol=0)


def record(graph, step):
    with graph:
        step()


def test_a_replay_draws_new_noise_and_follows_a_tensor_lr():
    results = []
    for replays in (False, True):
        lr, graph = torch.tensor(0.01), Replay()
        optimizer = make(dQ="EQ", capturable=True, lr=lr)
        train(optimizer, [0])
        train(optimizer, [1], lambda graph=graph, optimizer=optimizer: record(graph, optimizer.step))
        lr.fill_(0.03)
        results.append(train(optimizer, range(2, 6), graph.replay if replays else None))
    assert torch.equal(*results)
    noise, draws = optimizer._noise, []
    for _ in range(2000):
        optimizer._counters.steps += 1
        noise.restart(0)
        draws.append(noise.normal(torch.empty(1, 8))[0])
    torch.testing.assert_close(torch.stack(draws).T @ torch.stack(draws) / 2000, torch.eye(8), rtol=0, atol=0.1)


@pytest.mark.parametrize("dQ", psgd.geometries())
def test_a_capturable_step_neither_reads_nor_uploads(monkeypatch, dQ):
    with on_meta(monkeypatch) as traffic:
        optimizer = make(
            dQ=dQ, device="meta", dtype=torch.bfloat16, capturable=True, master_weights=True, shapes=SHAPES[1:4]
        )
        optimizer.step()
        traffic.clear()
        optimizer.step()
    assert traffic.keys() == {"kernels"}


def test_a_tensor_lr_stays_the_callers_through_a_load():
    optimizer = make(capturable=True, lr=(lr := torch.tensor(0.01)))
    optimizer.load_state_dict(make(lr=0.5).state_dict())
    assert optimizer.param_groups[0]["lr"] is lr and lr == 0.5


def test_what_cannot_be_captured_is_refused():
    with pytest.raises(AttributeError):
        make().capturable = True
    with pytest.raises(ValueError, match="shard=True"):
        make(capturable=True, shard=True)
    with pytest.raises(ValueError, match="can't call a function"):
        train(make(capturable=True, preconditioner_update_probability=lambda step: 1.0), [0])
    with pytest.raises(ValueError, match="can't be set in a group"):
        psgd.Kron([{"params": [torch.ones(2)], "compile": True}])
