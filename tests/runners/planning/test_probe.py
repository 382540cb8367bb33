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
        def evaluate(self, model):
            return {"loss": self.loss(model, (X,))}
    class EvaluatesOnItsIterator(Cycles):
        evaluate = Problem.evaluate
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
            self.calls += model.training
            return super().loss(model, batch) * self.calls
    class CountsEvaluations(Counts):
        def loss(self, model, batch):
            self.calls += not model.training
            return super().loss(model, batch)
    class InitialisesItself(Sound):
        def loss(self, model, batch):
            if not vars(model).setdefault("is_ready", False):
                model.bias.data, model.is_ready = batch[0].mean()[None], True
            return super().loss(model, batch)
    class Curriculum(Sound):
        drawn = 0
        def batch(self, step, generator):
            self.drawn += 1
            return (super().batch(step, generator)[0] + (self.drawn > 100),)
    class MixesLate(Sound):
        def batch(self, step, generator):
            return (*super().batch(step, generator), step > 5)
        def loss(self, model, batch):
            return super().loss(model, batch) * (numpy.random.rand() if batch[1] else 1)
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
    class MeansToOverlap(Leaks):
        splits_overlap = True
    class Double(Sound):
        def model(self):
            return super().model().double()
    class ListOfLayers(Sound):
        def model(self):
            model = super().model()
            model.more = [nn.Linear(1, 1)]
            model.register_forward_hook(lambda model, _, y: model.more[0](y))
            return model
    class BuildsItself(Sound):
        def loss(self, model, batch):
            model.gain = getattr(model, "gain", nn.Parameter(torch.ones(())))
            return model.gain * super().loss(model, batch)
    class Constant(Sound):
        def loss(self, model, batch):
            return torch.ones((), requires_grad=True)
    class SleepingBackbone(Sound):
        def model(self):
            return nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.Dropout()).eval(), nn.Linear(4, 1))
    class NoScore(Sound):
        def evaluate(self, model):
            return {"loss": float("nan")}
    class Raises(Sound):
        def test(self, model):
            return {}["missing"]
    class Misspelt(Drawn):
        def metric(self, model, batch): ...
    class Renamed(Drawn):
        def compute_metrics(self, model, batch): ...
    class British(Sound):
        maximise = True
    class MetricsOfNoDataset(Sound):
        def metrics(self, model, batch): ...
    class HasHelpers(Drawn):
        test_size, weight = 3, torch.ones(2)
        def metric(self, model, batch):
            return self.loss(model, batch)
        def evaluate(self, model):
            return {"loss": self.metric(model, (X,))}
    class PadsWithZero(DatasetProblem):
        def dataset(self, split):
            x = torch.randint(1, 9, (64, 12))
            return torch.utils.data.TensorDataset(x, x * (torch.arange(12) <= torch.randint(12, (64, 1))))
        def model(self):
            return nn.Embedding(9, 9)
        def loss(self, model, batch):
            return nn.functional.cross_entropy(model(batch[0]).mT, batch[1], ignore_index=0)
    class Masks(PadsWithZero):
        def loss(self, model, batch):
            return (model(batch[0]).square().mean(2) * (batch[1] > 0)).sum() / (batch[1] > 0).sum()
    class ByExamples(PadsWithZero):
        def loss(self, model, batch):
            return nn.functional.cross_entropy(model(batch[0]).mT, batch[1])
    class Contrasts(PadsWithZero):
        def loss(self, model, batch):
            x = model(batch[0]).mean(1)
            return nn.functional.cross_entropy(x @ x.T, torch.arange(len(x)))
    class Squared(Drawn):
        def metrics(self, model, batch):
            return {"mse": 2 * self.loss(model, batch)}
    class Rooted(Drawn):
        def metrics(self, model, batch):
            return {"rmse": self.loss(model, batch).sqrt()}
    class Denoises(Drawn):
        def metrics(self, model, batch):
            noise = torch.randn(batch[0].shape, generator=torch.Generator().manual_seed(0))
            return {"mse": self.loss(model, [batch[0] + noise])}
    class ContrastsAndSaysSo(Contrasts):
        def metrics(self, model, batch):
            return {"loss": self.loss(model, batch)}
    class BySequences(ByExamples):
        def collate_fn(self, rows):
            x, y = torch.utils.data.default_collate(rows)
            return x, y.masked_fill(y == 0, -100)
        def metrics(self, model, batch):
            return {"nll": nn.functional.cross_entropy(model(batch[0]).mT, batch[1], reduction="sum") / len(batch[0])}
    class Numbered(torch.utils.data.TensorDataset):
        def __init__(self, names):
            super().__init__(torch.randn(9, 4))
            self.class_to_idx = {name: number for number, name in enumerate(names)}
    class LacksAClass(Drawn):
        def dataset(self, split):
            return torch.utils.data.Subset(Numbered("abc" if split == "train" else "ac"), range(5))
    class OneBadBatch(Sound):
        def batch(self, step, generator):
            return (super().batch(step, generator)[0] / (step != 5),)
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
        *((name, None, None) for name in ("TakesMore", "MeansToOverlap", "HasHelpers", "ByExamples", "Contrasts")),
        *((name, None, None) for name in ("Squared", "Denoises", "ContrastsAndSaysSo")),
        ("Cycles", "every seed the same batches", "changes as it is used"),
        ("RunsOut", "every seed the same batches", "changes as it is used"),
        ("Counts", None, "changes as it is used"),
        ("IgnoresTheSeed", "every seed the same batches", None),
        ("Reseeds", "sets torch's seed", None),
        ("AllTheSame", "the same trial", None),
        ("Loose", None, "Linear.shift differs between seeds"),
        ("Closes", None, "`loss` gives other values in a stack"),
        ("Branches", None, "vmap"),
    ],
)
def test_what_the_probe_finds(made, tmp_path, name, warning, unstackable):
    found, _ = probe(made(name).problem, tmp_path, [], False)
    assert re.search(warning, found.warnings[0]) if warning else found.warnings == []
    assert unstackable in found.unstackable if unstackable else found.unstackable is None


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("Unseeded", "`model` gives other weights.*np.random.randint"),
        ("NoisyScore", "`evaluate` gives other values"),
        ("Asleep", r"the model is in eval mode.*\.train\(\)"),
        ("SleepingBackbone", r"its 0 is in eval mode.*\.train\(\)"),
        ("OtherModel", "the model doesn't hold"),
        ("ListOfLayers", "nn.ModuleList"),
        ("BuildsItself", "gain was made or unfrozen"),
        ("Constant", "nothing trains"),
        ("Broadcasts", r"broadcasts its target.*\[8\].*\[8, 1\]"),
        ("Leaks", "same examples for validation as for train.*splits_overlap = True"),
        ("Double", "Add `dtype: float64`"),
        ("NoScore", "loss is nan before the first step"),
        ("Raises", r"KeyError: 'missing' \(at .*p.py:\d+\)"),
        ("Misspelt", "`metric`. Rename it `metrics`"),
        ("Renamed", "`compute_metrics`. Rename it `metrics`"),
        ("British", "`maximise`. Rename it `maximize`"),
        ("MetricsOfNoDataset", r"evaluate\(model\)"),
        ("PadsWithZero", "def weight"),
        ("Masks", "def weight"),
        ("CountsEvaluations", "an evaluation changes the training.*`if model.training`"),
        ("InitialisesItself", "an evaluation changes the training"),
        ("EvaluatesOnItsIterator", r"give evaluate\(model\) data of its own"),
        ("Rooted", r"val_rmse can't be averaged.*evaluate\(model\)"),
        ("BySequences", "val_nll can't be averaged.*def weight"),
        ("LacksAClass", "the class 'c' is number 2 in train and 1 in validation"),
    ],
)
def test_what_would_give_a_wrong_answer_is_refused_with_its_cure(made, tmp_path, name, cure):
    with pytest.raises(SuiteError, match=cure):
        probe(made(name).problem, tmp_path, [], False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_dtype_in_the_suite_settles_that_of_the_model(made, tmp_path, dtype):
    assert probe(made("Double", more=f"dtype: {dtype}").problem, tmp_path, [], False)[0].complete


@pytest.mark.parametrize("seeds", [1, 3])
def test_a_faulty_batch_is_not_a_divergence(made, run, seeds):
    with pytest.raises(TrialFailed, match="step 5 is not finite, even for an untrained model"):
        run(*(made("OneBadBatch").trial({"lr": 0.1}, seed, "final") for seed in range(seeds)))
    diverged = run(*(made("Sound").trial({"lr": 1e30}, seed, "final") for seed in range(seeds)))
    assert {result.outcome.status for result in diverged} == {"diverged"}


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


@pytest.mark.parametrize(("name", "cause"), [("Curriculum", "keeps state"), ("MixesLate", "draws random numbers")])
def test_a_stack_refuses_what_its_trials_would_share_late(made, run, name, cause):
    with pytest.raises(TrialFailed, match=cause):
        run(*(made(name).trial({"lr": 0.1}, seed, "final") for seed in range(3)))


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
