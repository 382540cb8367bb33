import os
from dataclasses import replace

import pytest
import torch
from harness_tools import header, slowest, write

from psgd_bench.results.storage.records import Outcome
from psgd_bench.runners import replay
from psgd_bench.runners.provenance import gpu_modes, machine
from psgd_bench.runners.training.building import make_model, make_problem
from psgd_bench.runners.training.jobs import Job
from psgd_bench.runners.workers import calls
from psgd_bench.runners.workers.worker import Worker

backends = torch.backends


@pytest.fixture(autouse=True)
def restored(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", True)
    backends.cuda.matmul.fp32_precision = "none"
    yield
    backends.fp32_precision = backends.cudnn.fp32_precision = backends.cuda.matmul.fp32_precision = "none"
    backends.cudnn.allow_tf32, backends.cudnn.deterministic = True, False
    backends.cuda.enable_cudnn_sdp(True)
    torch.set_deterministic_debug_mode("default")


@pytest.mark.parametrize("in_model", [False, True])
@pytest.mark.parametrize(
    ("switch", "value", "rounded"),
    [
        ("", "ieee", "no TF32"),
        ("", "tf32", "TF32 products and convolutions"),
        (".cudnn", "tf32", "TF32 products and convolutions"),
        (".cudnn.conv", "tf32", "TF32 convolutions"),
        (".cuda.matmul", "tf32", "TF32 products"),
    ],
)
def test_a_problems_precision_holds_and_is_recorded(tmp_path, switch, value, rounded, in_model):
    gpu_modes.make_gpu_exact()
    assert "(no TF32, deterministic cuDNN)" in machine.describe_machine("cuda")
    source = f"""
        def choose():
            torch.backends{switch}.fp32_precision = {value!r}
        {in_model} or choose()
        class P(Problem):
            def model(self):
                {in_model} and choose()
                return torch.nn.Linear(1, 1)
    """
    write(tmp_path / "p.py", header(source))
    make_model(make_problem("p.py:P", {}, "float32", "cpu", tmp_path), 0)
    with backends.cudnn.flags(enabled=False):
        pass
    assert f"({rounded}, " in machine.describe_machine("cuda")


def test_one_problems_modes_dont_reach_another(entry, run, monkeypatch, tmp_path):
    worker, stops = Worker(), []
    monkeypatch.setattr(worker, "_child", True)
    monkeypatch.setattr(worker, "_answer", lambda asked, *_: asked[0] is calls.execute or asked[0](*asked[1]))
    monkeypatch.setattr(worker, "stop", lambda: stops.append(1))
    monkeypatch.setattr(gpu_modes, "_known", {})
    plain, rounded = (slowest(entry(name, "accsgd")) for name in ("rosenbrock", "streaming_regression"))

    def restarts(trial):
        stops.clear()
        worker.run(Job([replace(trial, context={"device": "cuda"})], tmp_path, tmp_path), print)
        return bool(stops)

    gpu_modes.make_gpu_exact()
    assert not restarts(plain) and not restarts(rounded)
    backends.cuda.matmul.fp32_precision = "tf32"
    run(rounded)
    assert restarts(plain) and not restarts(rounded)


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_gpu_sums_in_order_where_that_fails_no_model(monkeypatch, gpus):
    made = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(gpu_modes, "_make_strict", lambda names, backend: made.extend(names))
    gpu_modes.make_gpu_exact()
    assert torch.get_deterministic_debug_mode() == gpus and len(made) == 2 * gpus
    assert torch.utils.deterministic.fill_uninitialized_memory == backends.cuda.cudnn_sdp_enabled() == (not gpus)
    for name in made if backends.cuda.is_built() else ():
        torch.library.get_kernel(name, "CUDA")  # It raises if torch has renamed it.


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize(("mode", "within"), [(1, 2), (0, 0)])
def test_only_attentions_backward_pass_is_strict(mode, within):
    name, seen = "aten::_scaled_dot_product_flash_attention_for_cpu_backward", []
    kernel, x = torch.library.get_kernel(name, "CPU"), torch.randn(1, 2, 3, 4, requires_grad=True)

    def gradient():
        return torch.autograd.grad(torch.nn.functional.scaled_dot_product_attention(x, x, x).square().sum(), x)[0]

    def spy(*arguments, **options):
        seen.append(torch.get_deterministic_debug_mode())
        return kernel.call_boxed(*arguments, **options)

    plain, libraries = gradient(), [torch.library.Library("aten", "IMPL")]
    libraries[0].impl(name, spy, "CPU", with_keyset=True)
    libraries.append(gpu_modes._make_strict.__wrapped__((name,), "CPU"))
    torch.set_deterministic_debug_mode(mode)
    try:
        assert torch.equal(gradient(), plain) and seen == [within] and torch.get_deterministic_debug_mode() == mode
    finally:
        for library in reversed(libraries):
            library._destroy()


@pytest.mark.parametrize(("device", "cause"), [("cpu", "its code, data or machine"), ("cuda", "sum in any order")])
def test_a_replay_on_a_gpu_blames_nobody(device, cause):
    now, stored = (Outcome("ok", score, seconds=1.0) for score in (0.1, 0.1001))
    assert cause in replay._conclusion(now, stored, None, device)
