"""What `vmap` would drop in silence. Each effect here is too slight for the check before a run to see."""

import pytest
from harness_tools import Killed, assert_stack_matches_solo, without_seconds, write

from psgd_bench.runners.training import jobs

MODELS = """
    import torch
    from torch import nn
    from psgd_bench.suites import Problem
    class Net(nn.Module):
        def __init__(self, kind):
            super().__init__()
            self.kind, self.calls, self.layer = kind, 0, nn.Linear(3, 3)
            self.frozen = nn.Parameter(torch.ones(3), requires_grad=False)
            self.register_buffer("mean", torch.zeros(3))
            self.register_buffer("later", None)
            if kind == "hook":
                self.layer.weight.register_hook(lambda g: g.clamp(-9, 9))
            if kind == "hook_after":
                self.layer.bias.register_post_accumulate_grad_hook(lambda p: None)
            if kind == "module_hook":
                self.layer.register_full_backward_pre_hook(lambda module, gs: (gs[0].clamp(-9, 9),))
        def forward(self, x):
            h = self.layer(x)
            if self.kind == "activation_hook" and h.requires_grad:
                h.register_hook(lambda g: g.clamp(-9, 9))
            if self.kind == "in_place":
                self.mean.add_(1e-3 * h.detach().mean(0))
            if self.kind == "counter":
                self.calls += 1
            if self.kind in ("mean", "later"):
                setattr(self, self.kind, self.mean + 1e-3 * h.detach().mean(0))
            return h - self.mean + 1e-3 * self.calls
    class Mine(Problem):
        stackable = True
        def __init__(self, kind: str):
            self.kind = kind
        def model(self):
            return Net(self.kind)
        def loss(self, model, batch):
            loss = model(torch.eye(3, dtype=self.dtype)).square().mean()
            if self.kind == "penalty":
                loss = loss + 1e-4 * sum(p.square().sum() for p in model.parameters() if p.requires_grad)
            if self.kind == "last_gradient" and model.layer.bias.grad is not None:
                loss = loss + 1e-4 * model.layer.bias.grad.sum()
            return loss
"""


@pytest.fixture
def trials(entry, tmp_path):
    def make(kind):
        write(tmp_path / "mine.py", MODELS)
        made = entry("mine.py:Mine", "adamw", f"kind: {kind}, dtype: float64", top="steps: 6")
        return [made.trial({"lr": 0.01}, seed, "final") for seed in range(3)]

    return make


@pytest.mark.parametrize("kind", ["penalty", "in_place", "counter"])
def test_these_stack_and_match_their_solo_runs(trials, run, kind):
    assert_stack_matches_solo(run, trials(kind))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("hook", "layer.weight has a gradient hook"),
        ("hook_after", "layer.bias has a gradient hook"),
        ("module_hook", "vmap|stack hides"),
        ("activation_hook", "cannot register a hook"),
        ("mean", "assigns a new tensor to mean"),
        ("later", "assigns a new tensor to later"),
        ("last_gradient", "reads a tensor's grad"),
    ],
)
def test_these_are_refused_by_a_stack_and_run_alone(trials, run, kind, cause):
    with pytest.raises(jobs.TrialFailed, match=f"Error: .*({cause})"):
        run(*trials(kind))
    assert run(trials(kind)[0])[0].outcome.status == "ok"


@pytest.mark.parametrize(("kind", "resumes"), [("in_place", True), ("counter", False)])
def test_a_stopped_stack_ends_as_an_unbroken_one(trials, run, tmp_path, kind, resumes):
    events, saving = [], {"checkpoints": tmp_path / "checkpoints", "checkpoint_every": 0}
    (tmp_path / "checkpoints").mkdir()

    def emit(event):
        events.append(event)
        if isinstance(event, jobs.Checkpointed) and events.count(event) == 3:
            raise Killed

    with pytest.raises(Killed):
        run(*trials(kind), emit=emit, **saving)
    again, unbroken = run(*trials(kind), emit=emit, **saving), run(*trials(kind))
    assert (jobs.Resumed(3) in events) == resumes
    assert [without_seconds(result.curve) for result in again] == [without_seconds(each.curve) for each in unbroken]
