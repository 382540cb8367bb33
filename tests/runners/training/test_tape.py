import gc
import itertools
import subprocess
import sys
import weakref
from dataclasses import replace

import pytest
import torch
from harness_tools import PROBLEMS, TOKENS, assert_resumes_exactly, slowest, without_seconds, write
from torch.nn import functional as F

from psgd import _torch_private
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.training.tape import Tape, TapedGradient

NEWTON = {"kron_newton", "dense_newton", "lra_newton"}


@pytest.fixture
def plays(monkeypatch):
    seen, play = [], Tape.play
    monkeypatch.setattr(Tape, "play", lambda tape: seen.append(1) or play(tape))
    return seen


def tuning(made, seed=0):
    return replace(slowest(made, seed), phase="tune")


def assert_same_without_a_tape(run, trials, plays):
    def results(**job):
        return [(r.outcome.status, r.outcome.state_bytes, without_seconds(r.curve)) for r in run(*trials, **job)]

    plain = results(may_tape=False)
    assert not plays and plain[0][0] == "ok" and results() == plain


@pytest.mark.parametrize("seeds", [(0,), (0, 0, 1)], ids=["solo", "stack"])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_tape_changes_no_problems_result(entry, run, plays, problem, seeds):
    made = entry(problem, "kron_whiten")
    assert_same_without_a_tape(run, [tuning(made, seed) for seed in seeds], plays)
    assert not plays if problem == "cifar_resnet" else len(plays) >= 7  # BatchNorm has buffers.


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_tape_changes_no_optimizers_result_and_resumes(entry, run, plays, tmp_path, optimizer):
    trial = tuning(entry("gpt", optimizer, top="steps: 12"))
    assert_same_without_a_tape(run, [trial], plays)
    if optimizer in ("kron", "adamw", "soap", "schedule_free_adamw"):
        assert_resumes_exactly(run, trial, tmp_path, after=4)
    assert bool(plays) == (optimizer not in NEWTON)


@pytest.mark.parametrize("optimizer", ["kron", "muon"])
@pytest.mark.parametrize(
    ("recipe", "is_taped"),
    [
        ("clip: 0.01", True),
        ("autocast: bfloat16", True),
        ("clip: 0.01, groups: [{params: [embedding, head], optimizer: adamw}]", True),
        ("groups: [{params: [embedding], optimizer: kron_whiten}]", True),
        # The others hold the first gradient while it asks for more.
        ("groups: [{params: [head], optimizer: lbfgs}]", True),
        ("groups: [{params: [embedding], optimizer: kron_newton}]", False),
        ("accumulate: 2", False),
    ],
)
def test_a_tape_changes_no_recipes_result(entry, run, plays, optimizer, recipe, is_taped):
    made = entry("gpt", optimizer, top=f"steps: 5\nrecipe: {{{recipe}}}")
    assert_same_without_a_tape(run, [tuning(made)], plays)
    assert len(plays) >= 4 if is_taped else not plays


def test_seconds_that_count_and_users_code_have_no_tape(entry, run, plays, tmp_path):
    write(tmp_path / "own.py", TOKENS + "class Own(torch.optim.SGD): pass\n")
    made = entry("gpt", "adamw")
    trials = [replace(slowest(made), phase=phase) for phase in ("final", "pilot", "speedup")]
    trials += [tuning(entry("own.py:Tokens", "adamw")), tuning(entry("gpt", "'own.py:Own'"))]
    trials += [tuning(entry("gpt", "adamw", "dropout: 0.1"))]
    assert [run(trial)[0].outcome.status for trial in trials] == ["ok"] * 6 and not plays


def is_proven_and_right(loss, batches, between=lambda w: None):
    """`loss(w, x, step)`"""
    w, unused = torch.randn(3, 4, requires_grad=True), torch.ones(1, requires_grad=True)
    taped = TapedGradient([w, unused])
    for step, x in enumerate(batches):
        value = taped.backward(lambda batch, step=step: loss(w, *batch, step), [x])
        expected = loss(w, x, step)
        assert torch.equal(value, expected) and torch.equal(w.grad, *torch.autograd.grad(expected, w))
        assert unused.grad is None and w.grad.is_contiguous() and not w.grad.is_inference()
        with torch.no_grad():
            w.sub_(w.grad, alpha=0.01)
        between(w)
    return taped.is_proven


def written_in_place(w, x, _):
    y = x @ w.T
    y[1:, 0] *= 2
    return torch.cat([y[2:], y.T]).square().sum()


# The loss, and whether a tape can repeat it.
LOSSES = {
    "views": (lambda w, x, _: (w.T[1:] @ (x @ w.T)[1:].T).unbind()[1].sin().sum(), True),
    "a write to a view": (lambda w, x, _: written_in_place(w, x[:3], _), True),
    "a constant": (lambda w, x, _: (F.linear(x, w) * torch.tensor([1.0, 2.0, 3.0])).sin().mean(), True),
    "a number that changes": (lambda w, x, step: (x @ w.T).square().sum() * (step + 1), False),
    "a branch": (lambda w, x, _: w.square().sum() if x.sum() > -100 else w.sum(), False),
    "a shape changed in place": (lambda w, x, _: (x @ w.T).t_()[1].sin().sum(), False),
    "a mask": (lambda w, x, _: w[w > -100].square().sum(), False),
    "another dtype's view": (lambda w, x, _: torch.view_as_complex((w * x[0]).view(6, 2)).abs().sum(), False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_only_a_tape_that_repeats_autograd_is_kept(name):
    loss, is_repeatable = LOSSES[name]
    assert is_proven_and_right(loss, torch.randn(5, 5, 4)) == is_repeatable


def test_other_shapes_and_moved_parameters_go_to_autograd():
    loss, steps = LOSSES["views"][0], itertools.count()

    def move_later(w):
        if next(steps) == 2:
            w.data = w.data + 1

    assert is_proven_and_right(loss, [torch.randn(rows, 4) for rows in (5, 5, 5, 7, 5)])
    assert is_proven_and_right(loss, torch.randn(5, 5, 4), move_later)


def test_without_torchs_private_interface_there_is_no_tape(monkeypatch):
    monkeypatch.setattr(_torch_private, "HAS_DISPATCH_MODES", False)
    assert not is_proven_and_right(LOSSES["views"][0], torch.randn(3, 5, 4))


def test_a_result_is_freed_after_its_last_use():
    made, alive = [], []

    def count(kernel, arguments, options, result, writes):
        alive.append(sum(x() is not None for x in made))
        made.append(weakref.ref(result))

    def chain(x):
        for _ in range(10):
            x = x.sin()
        return [x]

    tape = Tape(lambda: chain(torch.ones(3)))
    with _torch_private.observing_kernels(count):
        tape.play()
    assert len(alive) == 11 and max(alive) == 1


def test_a_finished_trials_tape_is_freed_at_once(entry, run, monkeypatch):
    tapes, play = weakref.WeakSet(), Tape.play
    monkeypatch.setattr(Tape, "play", lambda tape: tapes.add(tape) or play(tape))
    made = entry("gpt", "kron")
    gc.disable()
    try:
        run(tuning(made)), run(*(tuning(made, seed) for seed in range(3)))
        assert not tapes
    finally:
        gc.enable()


def test_recording_leaves_the_compiler_unimported():
    code = "import sys, torch; from psgd_bench.runners.training.tape import Tape; t = Tape(lambda: [torch.ones(1)])"
    subprocess.run(
        [sys.executable, "-c", f"{code}; assert t.is_usable and 'torch._dynamo' not in sys.modules"], check=True
    )
