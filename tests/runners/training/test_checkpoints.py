from types import SimpleNamespace

import pytest
import torch
from harness_tools import SPY, header, slowest, without_seconds, write

from psgd_bench.results.storage.errors import StoreError
from psgd_bench.runners.optimizers.registry import OPTIMIZERS
from psgd_bench.runners.training import checkpoints, jobs
from psgd_bench.runners.training.building import make_problem, new_model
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
    assert (jobs.Resumed(11) in events) == (optimizer != "shampoo")
    unbroken = run(trial)[0]
    assert without_seconds(resumed.curve[1:]) == without_seconds(unbroken.curve[1:])


@pytest.mark.parametrize("optimizer", ["kron_newton", "lra_whiten", "adamw", "sgd, momentum: 0.9"])
def test_a_stack_resumes_too(entry, run, tmp_path, optimizer):
    made, events = entry("cifar_resnet", optimizer, "eval_every: 3", top="steps: 6\nschedule: linear"), []
    trials = [made.trial({"lr": 0.01 * (seed + 1)}, seed, "final") for seed in range(3)]
    unbroken = run(*trials, checkpoints=tmp_path, checkpoint_every=0)
    assert run(*trials, emit=events.append, checkpoints=tmp_path) == unbroken
    assert jobs.Resumed(4) in events and all(unbroken) and not dropped(events)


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


STATEFUL = """
    import itertools, random, numpy
    class Base(torch.optim.Optimizer):
        def __init__(self, params, lr=0.01):
            super().__init__(params, {"lr": lr})
            self.start()
        def start(self):
            pass
        @torch.no_grad()
        def step(self):
            for p in self.param_groups[0]["params"]:
                p -= (self.param_groups[0]["lr"] * self.direction(p)).to(p.dtype)
    class Wide(Base):
        def direction(self, p):
            state = self.state[p]
            state.setdefault("sums", [torch.zeros_like(p, dtype=torch.float32)])[0].add_(p.grad / 3)
            return state["sums"][0] * len(state.setdefault("word", "ab"))
    class Counting(Base):
        def start(self):
            self.count, self.noise = 0, torch.Generator().manual_seed(1)
        def direction(self, p):
            self.count += 1
            return p.grad * torch.rand((), generator=self.noise) / self.count
    class Drawing(Base):
        def direction(self, p):
            return p.grad * random.random() * numpy.random.rand()
    class Unsaveable(Base):
        def start(self):
            self.sums = {}
        def direction(self, p):
            self.sums[p] = self.sums.get(p, 0) + p.grad
            return self.sums[p]
    class OnParameter(Base):
        def direction(self, p):
            p.total = getattr(p, "total", 0) + p.grad
            return p.total
    class Enclosed(Base):
        def start(self):
            count = 0
            def direction(p):
                nonlocal count
                count += 1
                return p.grad / count
            self.direction = direction
    class Hidden(Base):
        def start(self):
            self.counts = itertools.count(1)
        def direction(self, p):
            return p.grad * next(self.counts)
    class Unloadable(Drawing):
        def load_state_dict(self, saved):
            raise KeyError("planted")
    class Spoiled(Drawing):
        def load_state_dict(self, saved):
            self.direction = None
    class Annealed(torch.nn.Linear):
        calls = 0
        def forward(self, x):
            self.calls += 1
            return super().forward(x) / self.calls
    class Line(Problem):
        def model(self):
            return Annealed(3, 1)
        def batch(self, step, generator):
            return (torch.randn(8, 3, generator=generator) + (float(open("early.txt").read()) if step == 3 else 0),)
        def loss(self, model, batch):
            return (model(batch[0]) - 1).square().mean()
"""


@pytest.fixture
def interrupted(entry, run, tmp_path):
    """A bfloat16 trial that has left a checkpoint at step 6."""

    def interrupted(optimizer):
        write(tmp_path / "s.py", header(STATEFUL))
        write(tmp_path / "early.txt", "1")
        made = entry("s.py:Line", f"'{optimizer}', lr: 0.01", "eval_every: 5, dtype: bfloat16", top="steps: 20")
        trial = made.trial({}, 0, "final")
        with pytest.raises(Stop):
            run(trial, emit=interrupt_at(10), checkpoints=tmp_path / "kept", checkpoint_every=0)
        return trial

    return interrupted


def dropped(events):
    return " ".join(event.cause for event in events if isinstance(event, jobs.DroppedCheckpoint))


@pytest.mark.parametrize(
    ("optimizer", "cause"),
    [
        ("s.py:Wide", ""),
        ("s.py:Counting", ""),
        ("s.py:Drawing", ""),
        ("s.py:OnParameter", ""),
        ("s.py:Enclosed", "Enclosed.direction.count can't be restored"),
        ("s.py:Hidden", "the steps after it didn't repeat, so it doesn't hold all the state"),
        ("pytorch_optimizer:Kron", ""),
        ("s.py:Unsaveable", "Unsaveable.sums[0] can't be restored"),
        ("s.py:Unloadable", "KeyError: 'planted'"),
        ("s.py:Spoiled", "TypeError: 'NoneType' object is not callable"),
    ],
)
def test_a_trial_ends_as_the_unbroken_one_or_starts_over(interrupted, run, tmp_path, optimizer, cause):
    trial, events = interrupted(optimizer), []
    (resumed,) = run(trial, emit=events.append, checkpoints=tmp_path / "kept")
    assert dropped(events) == cause and (cause or jobs.Resumed(6) in events)
    assert without_seconds(resumed.curve) == without_seconds(run(trial)[0].curve)
    assert "file:early.txt" in resumed.inputs["data"]


LEAKING = """
    import itertools
    CALLS, COUNTS = 0, itertools.count(1)
    def in_global():
        global CALLS
        CALLS += 1
        return CALLS
    def enclosing(calls=0):
        def count():
            nonlocal calls
            calls += 1
            return calls
        return count
    in_closure, in_c = enclosing(), COUNTS.__next__
    class Opt(torch.optim.SGD):
        def step(self):
            n = COUNT()
            self.param_groups[0]["params"][0].data += GAIN
    class Sum(Problem):
        def model(self):
            return torch.nn.ParameterList([torch.zeros(())])
        def loss(self, model, batch):
            return model[0] + 1
"""


@pytest.mark.parametrize("count", ["in_global", "in_closure", "in_c"])
@pytest.mark.parametrize("gain", ["n", "n * (n > 15)"])
def test_state_outside_the_optimizer_starts_clean_in_every_trial(entry, run, tmp_path, count, gain):
    write(tmp_path / "s.py", header(LEAKING.replace("COUNT()", f"{count}()").replace("GAIN", gain)))
    trial, events = entry("s.py:Sum", "'s.py:Opt', lr: 0.1", "eval_every: 5", "steps: 20").trial({}, 0, "final"), []
    with pytest.raises(Stop):
        run(trial, emit=interrupt_at(10), checkpoints=tmp_path / "kept", checkpoint_every=0)
    (resumed,) = run(trial, emit=events.append, checkpoints=tmp_path / "kept")
    in_a_plain_loop = 1 + sum(eval(gain, {"n": n}) for n in range(1, 21))
    assert [result.outcome.score for result in (resumed, *run(trial), *run(trial))] == [in_a_plain_loop] * 3
    assert dropped(events)


AVERAGING = """
    import copy
    class Eager(Problem):
        average = None
        def model(self):
            model = torch.nn.Linear(2000, 1, bias=False)
            self.average = self.first_average(model)
            return model
        def first_average(self, model):
            return copy.deepcopy(model).requires_grad_(False)
        def loss(self, model, batch):
            self.average = self.average or Eager.first_average(self, model)
            self.average.weight.data.lerp_(model.weight.data, 0.1)
            return model.weight.sum()
        def evaluate(self, model):
            return {"loss": (self.average or model).weight.sum()}
    class Lazy(Eager):
        def first_average(self, model):
            return None
"""


@pytest.mark.parametrize("name", ["Eager", "Lazy"])
def test_weights_that_the_problem_averages_are_not_lost(entry, run, tmp_path, name):
    write(tmp_path / "s.py", header(AVERAGING))
    trial, events = entry(f"s.py:{name}", "sgd, lr: 0.1", "eval_every: 5", "steps: 20").trial({}, 0, "final"), []
    with pytest.raises(Stop):
        run(trial, emit=interrupt_at(10), checkpoints=tmp_path / "kept", checkpoint_every=0)
    (resumed,) = run(trial, emit=events.append, checkpoints=tmp_path / "kept")
    assert resumed.outcome.score == run(trial)[0].outcome.score and dropped(events)


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_the_harness_own_passes_leave_such_weights_alone(entry, run, tmp_path, optimizer):
    write(tmp_path / "s.py", header(AVERAGING))
    planned = entry("s.py:Eager", f"{optimizer}, lr: 0.1")
    (gauged,) = run(planned.trial({}, 1, "final"), yardstick_threads=1)
    problem = type(make_problem("s.py:Eager", {}, "float32", "cpu", tmp_path))()
    model = new_model(problem, 1)
    plain = torch.optim.SGD if optimizer == "sgd" else torch.optim.AdamW
    options = {"momentum": 0.9} if optimizer == "sgd" else {"betas": (0.9, 0.95)}
    by_hand = plain(model.parameters(), 0.1, weight_decay=0, **options)
    for _ in range(8):
        by_hand.zero_grad()
        problem.loss(model, ()).backward()
        by_hand.step()
    assert gauged.outcome.score == pytest.approx(problem.evaluate(model)["loss"].item(), rel=1e-5)


def test_stateful_code_that_loads_only_once_is_told_what_to_do(entry, run, tmp_path):
    once = "    os.mkdir('registered')\n"
    write(tmp_path / "s.py", header(LEAKING.replace("COUNT()", "in_global()").replace("GAIN", "n") + once))
    with pytest.raises(jobs.TrialFailed, match=r"loaded anew .* `imports`"):
        run(entry("s.py:Sum", "'s.py:Opt', lr: 0.1").trial({}, 0, "final"))


def test_a_checkpoint_of_format_2_opens_and_its_trial_starts_over(interrupted, run, tmp_path, monkeypatch):
    trial, events = interrupted("sgd"), []
    (path,) = (tmp_path / "kept").iterdir()
    whole = checkpoints.load(path)
    with monkeypatch.context() as earlier:
        earlier.setattr(checkpoints, "VERSION", 2)
        checkpoints.save(path, SimpleNamespace(state=whole.state, inputs=whole.inputs, seconds_waiting=0.0))
    assert checkpoints.load(path).state["step"] == 6
    assert run(trial, emit=events.append, checkpoints=tmp_path / "kept")[0].outcome.status == "ok"
    assert "an earlier release" in dropped(events)


def test_a_checkpoint_whose_inputs_changed_is_dropped(interrupted, run, tmp_path):
    trial, events = interrupted("sgd"), []
    write(tmp_path / "early.txt", "2")
    run(trial, emit=events.append, checkpoints=tmp_path / "kept")
    assert dropped(events) == "early.txt changed"


def test_a_trial_that_moved_names_both_machines(interrupted, run, tmp_path, monkeypatch):
    trial = interrupted("sgd")
    monkeypatch.setattr("psgd_bench.runners.training.execution.describe_machine", lambda device: "another")
    assert run(trial, checkpoints=tmp_path / "kept")[0].outcome.machine.endswith("1 thread, then another")


def test_no_damaged_byte_gets_through(tmp_path):
    path, state = tmp_path / "kept/c.pt", {"x": torch.arange(50.0), "step": 7}
    checkpoints.save(path, checkpoints.Checkpoint(checkpoints.frozen(state)))
    whole = path.read_bytes()
    assert torch.equal(checkpoints.load(path).state["x"], state["x"])
    flipped = [whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :] for at in range(len(whole))]
    for damaged in (*flipped, whole[:-30], whole[:100], b""):
        path.write_bytes(damaged)
        with pytest.raises(NotResumable, match="damaged"):
            checkpoints.load(path)
