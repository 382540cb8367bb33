"""The harness on a stand-in for a GPU."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from harness_tools import PROBLEMS, slowest, write
from stand_in import Traffic, on_meta, tensors

import psgd
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.planning.planner import make_plan
from psgd_bench.runners.planning.preflight import stack_budget
from psgd_bench.runners.rounds.stacking import partition
from psgd_bench.runners.training import timing
from psgd_bench.runners.training.building import make_problem
from psgd_bench.runners.training.jobs import Job, TrialFailed
from psgd_bench.runners.training.parts import load_classes, problem_reference
from psgd_bench.runners.training.solo import Solo
from psgd_bench.runners.training.stack import Stack
from psgd_bench.runners.workers.worker import Worker
from psgd_bench.suites import load_suite
from psgd_bench.suites.batches import map_tensors

# For a step of `kron`, with the model's passes: uploads for each seed, and kernels when it is lean and by default.
BUDGETS = {
    "streaming_regression": (1, 80, 150),
    "rosenbrock": (0, 90, 165),
    "logistic_regression": (1, 220, 295),
    "quadratic": (3, 160, 170),
    "tensor_decomposition": (1, 270, 510),
    "delayed_xor": (2, 300, 385),
    "cifar_resnet": (2, 1020, 1400),
    "vit": (2, 620, 1020),
    "gpt": (1, 620, 960),
    "llama": (1, 500, 750),
    "pinn": (1, 500, 590),
}
LEAN = "kron, nesterov: false, coast: false, grad_clip_max_element: .inf, preconditioner_max_skew: 1, merge_dims: false"
LEAN += ", parameter_roles: {}"


def traffic_of_a_step(planned, monkeypatch, folder, seeds=(0,)):
    trials = [slowest(planned, seed) for seed in seeds]
    first, classes = trials[0], load_classes(trials[0], folder)
    with on_meta(monkeypatch) as traffic:
        problem = make_problem(problem_reference(first.problem), first.problem_options, first.dtype, "meta", folder)
        if len(trials) == 1:
            trainee = Solo(problem, first, classes)
        else:
            trainee = Stack(problem, trials, classes, load_classes(first, folder, stacked=True))
        trainee.step(0)
        trainee.evaluate(1, test=True)
        traffic.clear()
        trainee.step(1)
    return traffic


@pytest.mark.parametrize("seeds", [(0,), (0, 0, 1)], ids=["solo", "stack"])
@pytest.mark.parametrize("problem", PROBLEMS)
@pytest.mark.parametrize("is_lean", [True, False], ids=["lean", "default"])
def test_every_problem_keeps_to_its_budget(entry, monkeypatch, tmp_path, problem, seeds, is_lean):
    traffic = traffic_of_a_step(entry(problem, LEAN if is_lean else "kron"), monkeypatch, tmp_path, seeds)
    uploads, kernels = BUDGETS[problem][0], BUDGETS[problem][1 if is_lean else 2]
    assert traffic["reads"] <= 2 and traffic["uploads"] <= uploads * len(set(seeds))
    assert 0 < traffic["kernels"] <= kernels


@pytest.mark.parametrize("optimizer", [name for name in OPTIMIZERS if name != "kron"])  # That has its own, above.
def test_every_optimizer_keeps_to_its_budget(entry, monkeypatch, tmp_path, optimizer):
    traffic = traffic_of_a_step(entry("logistic_regression", optimizer), monkeypatch, tmp_path)
    reads = 3 if optimizer == "lbfgs" else 2  # Its line search is on the host.
    assert traffic["reads"] <= reads and traffic["uploads"] <= 1 and 0 < traffic["kernels"] <= 230


def test_the_stand_in_catches_mixed_devices(monkeypatch):
    with on_meta(monkeypatch), pytest.raises((AssertionError, RuntimeError), match="device"):
        torch.ones(2, 2, device="meta").index_select(0, torch.tensor([0]))


@pytest.mark.parametrize(("more", "device"), [("", "cpu"), (", {name: gpt, dataset: python_docs}", "cuda")])
def test_auto_leaves_tiny_problems_to_the_cores(tmp_path, monkeypatch, capsys, more, device):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("", (), {"total_memory": 2**34}))
    suite = load_suite(write(tmp_path / "s.yaml", f"problems: [logistic_regression{more}]\noptimizers: [accsgd]"))
    assert {problem.context["device"] for problem in make_plan(suite, "auto", False).problems} == {device}
    assert ("runs on the CPU" in capsys.readouterr().err) == (device == "cpu")


@pytest.mark.parametrize(("device", "restarts"), [("cpu", 0), ("cuda", 1)])
def test_a_failure_on_a_gpu_restarts_the_worker(entry, monkeypatch, tmp_path, device, restarts):
    def fail(*_):
        raise TrialFailed("CUDA error: device-side assert triggered")

    worker, stops, trial = Worker(), [], slowest(entry("rosenbrock", "accsgd"))
    monkeypatch.setattr(worker, "_answer", fail)
    monkeypatch.setattr(worker, "stop", lambda: stops.append(1))
    (result,) = worker.run(Job([replace(trial, context={"device": device})], tmp_path, tmp_path), print)
    assert result.outcome.status == "failed" and len(stops) == restarts


def test_only_a_tuning_trial_that_runs_away_is_stopped(entry, run):
    planned = entry("quadratic", "accsgd", "dtype: float64", top="steps: 20")
    tuning, final = (run(planned.trial({"lr": 50.0}, *each))[0].outcome for each in ((10_000, "tune"), (0, "final")))
    assert tuning.status == "diverged" and 4 <= tuning.steps < 12
    assert final.steps == 20 and final.judged(False).status == "diverged"


def test_an_option_that_brings_set_up_gets_its_own_warm_up(entry, run, monkeypatch):
    monkeypatch.setattr(timing, "_warmed", set())
    planned = entry("rosenbrock", "kron")
    for setting in ({"lr": 0.1}, {"lr": 0.2}, {"lr": 0.1, "capturable": True}):
        run(planned.trial(setting, 0, "final"))
    assert len(timing._warmed) == 2


@pytest.mark.parametrize("optimizer", ["adamw", "sgd", "kron"])
def test_a_stack_resumes_with_its_options_on_the_device(entry, monkeypatch, tmp_path, optimizer):
    def options(x):
        return {"lr": x} | ({"betas": [x, 0.99]} if optimizer == "adamw" else {"weight_decay": x})

    planned = entry("rosenbrock", optimizer)
    trials = [planned.trial(options(x), 0, "tune") for x in (0.1, 0.2, 0.3)]
    classes = [load_classes(trials[0], tmp_path, stacked=stacked) for stacked in (False, True)]
    with on_meta(monkeypatch) as traffic:
        problem = make_problem(problem_reference("rosenbrock"), {}, "float32", "meta", tmp_path)
        unbroken, resumed = (Stack(problem, trials, *classes) for _ in range(2))
        unbroken.step(0)
        resumed.load_state_dict(map_tensors(torch.Tensor.cpu, unbroken.state_dict()))  # As a checkpoint is loaded.
        resumed.step(1)
        traffic.clear()
        resumed.step(2)
    assert set(resumed.adapter.options_on_device()[0]) == set(options(0)) and not traffic["uploads"]


def test_stacks_are_sized_from_the_gpus_memory(entry, tmp_path):
    planned = entry("rosenbrock", "adamw")
    trials = [(planned, planned.trial({"lr": 0.01 * (i + 1)}, 0, "tune")) for i in range(32)]

    def sizes(memory):
        problem = replace(planned.problem, memory=memory, context=planned.problem.context | {"device": "cuda"})
        budget = stack_budget(problem, tmp_path)._replace(activations=190 << 20, parameters=270_000)  # ResNet-20's
        return [len(stack) for _, stack in partition(trials, lambda _: True, lambda _: budget)]

    assert (sizes(80 << 30), sizes(8 << 30), sizes(2 << 30)) == ([32], [5] * 6 + [1, 1], [1] * 32)
    assert sizes(math.inf) == [8] * 4  # On a cluster.


@pytest.mark.parametrize(
    "cls", [psgd.Kron, psgd.KronWhiten, psgd.LRAWhiten, psgd.DenseNewton, psgd.Apollo, psgd.AccSGD]
)
def test_no_float64_reaches_a_device_that_may_lack_it(monkeypatch, cls):
    class WithoutDoubles(Traffic):
        def __torch_dispatch__(self, function, *rest, **named):
            result = super().__torch_dispatch__(function, *rest, **named)
            assert not any(x.is_meta and x.dtype is torch.float64 for x in tensors(result)), function
            return result

    monkeypatch.setattr("stand_in.Traffic", WithoutDoubles)
    with on_meta(monkeypatch):
        params = [torch.ones(3, 4, device="meta", requires_grad=True) for _ in range(2)]
        optimizer = cls(params, lr=0.01, **({"momentum": 0.9} if "Whiten" in cls.__name__ else {}))

        def closure(used):
            loss = sum(p.pow(3).sum() for p in params[:used])
            return loss if cls is psgd.DenseNewton else loss.backward()

        for used in (1, 2, 2):
            optimizer.step(partial(closure, used))
