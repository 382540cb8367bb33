"""Natural mistakes in a user's problem are mended, or found before the run."""

import re

import pytest
from harness_tools import assert_stack_matches_solo, header, write

from psgd_bench.runners.planning.probe import probe
from psgd_bench.runners.training.jobs import TrialFailed
from psgd_bench.suites import SuiteError

PROBLEMS = header("""
    import itertools, numpy
    from torch import nn
    from psgd_bench.suites import DatasetProblem
    X = torch.randn(70, 4, generator=torch.Generator().manual_seed(9))
    class Sound(Problem):
        stackable = True
        def model(self):
            return nn.Linear(4, 1)
        def batch(self, step, generator):
            return (torch.randn(8, 4, generator=generator),)
        def loss(self, model, batch):
            return (model(batch[0]) - batch[0][:, :1].sin()).square().mean()
    class Global(Sound):
        def batch(self, step, generator):
            return (torch.randn(8, 4) + numpy.random.rand(),)
    class WholeBatch(Sound):
        def batch(self, step, generator):
            return (X,)
    class SharesItsWeights(Sound):
        def __init__(self):
            self.backbone, self.start = nn.Linear(4, 4), torch.ones(1)
        def model(self):
            model = nn.Sequential(self.backbone, nn.Linear(4, 1))
            model[1].bias = nn.Parameter(self.start)
            return model
    class Cycles(Sound):
        def __init__(self):
            self.batches = itertools.cycle(X.split(10))
        def batch(self, step, generator):
            return (next(self.batches),)
    class RunsOut(Cycles):
        def __init__(self):
            self.batches = iter(X.split(10))
    class IgnoresTheSeed(Sound):
        def batch(self, step, generator):
            return (X[step:],)
    class Reseeds(Sound):
        def model(self):
            torch.manual_seed(42)
            return super().model()
    class AllTheSame(Reseeds, WholeBatch):
        pass
    class Unseeded(Sound):
        def model(self):
            model = super().model()
            model.bias.data += numpy.random.default_rng().random()
            return model
    class Counts(Sound):
        calls = 0
        def loss(self, model, batch):
            self.calls += 1
            return super().loss(model, batch) * self.calls
    class NoisyScore(Sound):
        def evaluate(self, model):
            return {"loss": numpy.random.default_rng().random()}
    class Asleep(Sound):
        stackable = False
        def model(self):
            return nn.Sequential(nn.Dropout(), nn.Linear(4, 1)).eval()
    class OtherModel(Sound):
        net, stackable = nn.Linear(4, 1), False
        def loss(self, model, batch):
            return super().loss(self.net, batch)
    class Loose(Sound):
        def model(self):
            model = super().model()
            model.shift = torch.randn(1)
            return model
    class Closes(Sound):
        def model(self):
            self.scale = torch.rand(())
            return super().model()
        def loss(self, model, batch):
            return self.scale * super().loss(model, batch)
    class Branches(Sound):
        def loss(self, model, batch):
            return max(super().loss(model, batch), 0)
    class Leaks(DatasetProblem):
        model, loss = Sound.model, Sound.loss
        def dataset(self, split):
            parts = torch.utils.data.random_split(torch.utils.data.TensorDataset(X), [0.7, 0.3])
            return {"train": parts[0], "validation": parts[1]}[split]
    class Drawn(Leaks):
        def dataset(self, split):
            return torch.utils.data.TensorDataset(torch.randn(50, 4))
    class Frozen(Sound):
        def model(self):
            return nn.Sequential(nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4), nn.Linear(4, 1))
        def evaluate(self, model):
            return {"frozen": model[0].num_batches_tracked, "live": model[1].num_batches_tracked}
    class Physics(Sound):
        def loss(self, model, batch):
            x = batch[0].clone().requires_grad_()
            return (torch.autograd.grad(model(x).sum(), x, create_graph=True)[0] - 1).square().mean()
    class Clashes(Sound):
        def evaluate(self, model):
            return {"train_loss": 1, "step": 2, "eval_step": 3, "loss": 4}
        def test(self, model):
            return {"loss": 5, "test_loss": 6, "seconds": 7}
    class Broadcasts(Sound):
        def loss(self, model, batch):
            return nn.functional.mse_loss(model(batch[0]), batch[0][:, 0])
    class ForgetsTheModel(Sound):
        def loss(self, batch): ...
    class ForgetsSelf(Sound):
        def model(): ...
    class TakesMore(Sound):
        @staticmethod
        def model(width=4):
            return nn.Linear(width, 1)
        def loss(self, *arguments, scale=1):
            return super().loss(*arguments)
    class Normalised(WholeBatch):
        def model(self):
            return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        def evaluate(self, model):
            return {"lag": (model[0](X).mean(0) - model[1].running_mean).abs().max()}
""")


@pytest.fixture
def made(entry, tmp_path):
    write(tmp_path / "p.py", PROBLEMS)
    return lambda name, optimizer="sgd", more="": entry(f"p.py:{name}", optimizer, more)


@pytest.mark.parametrize(
    ("name", "warning", "unstackable"),
    [
        *((name, None, None) for name in ("Sound", "Global", "WholeBatch", "SharesItsWeights", "Drawn", "Frozen")),
        ("Cycles", "`batch` gives other data.*DatasetProblem", "batches"),
        ("RunsOut", "`batch` gives other data.*DatasetProblem", "batches"),
        ("IgnoresTheSeed", "every seed the same batches", None),
        ("Reseeds", "sets torch's seed", None),
        ("AllTheSame", "the same trial", None),
        ("Unseeded", "other weights for the same seed", "models"),
        ("Counts", "`loss` gives other values", "repeat"),
        ("NoisyScore", "`evaluate` gives other values", "repeat"),
        ("Asleep", "all in eval mode", None),
        ("OtherModel", "nothing trains", None),
        ("TakesMore", None, None),
        ("Broadcasts", r"broadcasts its target.*\[8\].*\[8, 1\]", None),
        ("Leaks", "same examples for validation as for train", None),
        ("Loose", None, "Linear.shift differs between seeds"),
        ("Closes", None, "`loss` gives other values in a stack"),
        ("Branches", None, "vmap"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a target size")
def test_what_the_probe_finds(made, tmp_path, name, warning, unstackable):
    found, _ = probe(made(name).problem, tmp_path, [], False)
    assert re.search(warning, found.warnings[0]) if warning else found.warnings == []
    assert unstackable in found.unstackable if unstackable else found.unstackable is None


@pytest.mark.parametrize(
    ("name", "message"),
    [("ForgetsTheModel", "loss must take (self, model, batch)"), ("ForgetsSelf", "model must take (self)")],
)
def test_a_method_with_the_wrong_arguments_is_refused_before_the_run(made, name, message):
    with pytest.raises(SuiteError, match=re.escape(f"{name}.{message}")):
        made(name)


def test_an_unknown_score_is_refused_before_the_run(made, entry, tmp_path):
    for planned in (made("Sound", more="score: objectiv"), entry("logistic_regression", "sgd", "score: val_acuracy")):
        with pytest.raises(SuiteError, match=r"Did you mean '(objective|val_accuracy)'"):
            probe(planned.problem, tmp_path, [], False)


@pytest.mark.parametrize("name", ["Sound", "Global", "SharesItsWeights", "Frozen"])
def test_mended_problems_repeat_and_stack(made, run, name):
    trials = [made(name, more="dtype: float64").trial({"lr": 0.1}, seed, "final") for seed in range(3)]
    assert_stack_matches_solo(run, trials)
    assert len({run(trial)[0].outcome.first_loss for trial in trials * 2}) == 3


def test_a_stack_refuses_a_tensor_that_it_would_share(made, run):
    with pytest.raises(TrialFailed, match="no parameter or buffer"):
        run(*(made("Loose").trial({"lr": 0.1}, seed, "final") for seed in range(3)))


def last(run, made):
    return run(made.trial({"lr": 0.1}, 0, "final"))[0]


def test_a_module_left_in_eval_mode_stays_there(made, run):
    point = last(run, made("Frozen")).curve[-1]
    assert (point["frozen"], point["live"]) == (0, 8)


def test_a_loss_that_differentiates_the_model_is_evaluated(made, run):
    outcome = last(run, made("Physics")).outcome
    assert outcome.score < outcome.initial_score / 2


def test_metrics_never_take_each_others_names(made, run):
    result = last(run, made("Clashes"))
    names = ["eval_train_loss", "eval_eval_step", "eval_step", "loss", "test_test_loss", "test_loss", "test_seconds"]
    assert [result.curve[-1][name] for name in names] == [1, 2, 3, 4, 5, 6, 7]
    assert (result.outcome.metric, result.outcome.score, result.curve[-1]["step"]) == ("eval_train_loss", 1, 8)


def test_schedule_free_weights_are_judged_with_their_own_statistics(made, run):
    assert last(run, made("Normalised", "schedule_free_adamw")).outcome.score < 1e-6
    assert last(run, made("Normalised", "adamw")).outcome.score > 1e-2
