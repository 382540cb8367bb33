import pytest
import torch
from harness_tools import SPY, slowest, without_seconds, write

from psgd_bench.results.storage.errors import StoreError
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.training import checkpoints, jobs
from psgd_bench.runners.training.snapshots import NotResumable


class Stop(BaseException):
    pass


def interrupt_at(step):
    def emit(event):
        if isinstance(event, jobs.Evaluated) and event.point["step"] == step:
            raise Stop

    return emit


@pytest.mark.parametrize("optimizer", [*OPTIMIZERS, "'spy.py:Noisy'"])
def test_a_trial_resumes_from_its_checkpoint_bit_for_bit(entry, run, tmp_path, optimizer):
    write(tmp_path / "spy.py", SPY)
    trial, events = slowest(entry("spy.py:Spy", optimizer, "eval_every: 5", top="steps: 25\nschedule: cosine")), []
    with pytest.raises(Stop):
        run(trial, emit=interrupt_at(15), checkpoints=tmp_path, checkpoint_every=0)
    (resumed,) = run(trial, emit=events.append, checkpoints=tmp_path)
    # Shampoo's state holds objects, which a checkpoint may not load, so it starts over.
    assert (jobs.Resumed(14) in events) == (optimizer != "shampoo")
    unbroken = run(trial)[0]
    assert without_seconds(resumed.curve[1:]) == without_seconds(unbroken.curve[1:])


@pytest.mark.parametrize("optimizer", ["kron_newton", "lra_whiten", "adamw"])
def test_a_stack_resumes_too(entry, run, tmp_path, optimizer):
    made, events = entry("cifar_resnet", optimizer, "eval_every: 3", top="steps: 6\nschedule: linear"), []
    trials = [made.trial({"lr": 0.01 * (seed + 1)}, seed, "final") for seed in range(3)]
    unbroken = run(*trials, checkpoints=tmp_path, checkpoint_every=0)
    assert run(*trials, emit=events.append, checkpoints=tmp_path) == unbroken
    assert jobs.Resumed(5) in events and all(unbroken)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_checkpoints_run_no_code_and_newer_ones_are_left_alone(tmp_path):
    path = tmp_path / "c.pt"
    torch.save({"version": 1, "state": Payload(tmp_path / "ran")}, path)
    with pytest.raises(NotResumable, match="more than tensors"):
        checkpoints.load(path)
    assert not (tmp_path / "ran").exists()
    torch.save({"version": 99}, path)
    with pytest.raises(StoreError, match="newer"):
        checkpoints.load(path)
