import pytest
from harness_tools import header, write

from psgd_bench.results.analysis.direction import by_name
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.storage.migrations import add_directions
from psgd_bench.results.storage.records import Manifest, Outcome
from psgd_bench.results.storage.store import Store
from psgd_bench.results.text.ranking import rankings
from psgd_bench.results.wandb.runs import study_uploads
from psgd_bench.runners import regression, run_suite
from psgd_bench.runners.planning.probe import probe
from psgd_bench.runners.rounds.probes import adopt
from psgd_bench.suites import SuiteError, load_suite

NAMES = {
    True: "accuracy val_acc Acc@1 valAccuracy top5 token_accuracy val/f1 auc r2 IoU recall reward",
    False: "loss val_loss dice_loss top1_error acc_mse perplexity val-loss",
    None: "hit_rate map50 episode_return elbo neg_accuracy 1-acc val_1-acc inaccuracy accuracy_gap loss_drop score",
}


@pytest.mark.parametrize("direction", NAMES)
def test_plain_names(direction):
    assert {name: by_name(name) for name in NAMES[direction].split()} == dict.fromkeys(
        NAMES[direction].split(), direction
    )


SCORED = header("""
    from psgd_bench.suites.problems.rosenbrock import Rosenbrock
    class P(Rosenbrock):
        def __init__(self, names: list, value: float = 0.5, declared: bool | None = None):
            super().__init__()
            self.names, self.value, self.maximize = names, value, declared
        def evaluate(self, model):
            return dict.fromkeys(self.names, self.value)
""")


@pytest.mark.parametrize(
    ("options", "maximize"),
    [
        ("names: [accuracy]", True),
        ("names: [accuracy], value: -0.5", False),
        ("names: [r2], value: -0.5", True),
        ("names: [val_loss, accuracy], score: accuracy", True),
        ("names: [elbo], declared: true", True),
        ("names: [elbo], declared: true, score: elbo", True),
        ("names: [elbo, loss], declared: true, score: loss", False),
        ("names: [elbo], declared: true, maximize: false", False),
        ("names: [elbo, kl], declared: true, score: kl", None),
        ("names: [hit_rate]", None),
        ("names: [objective]", None),
    ],
)
def test_the_direction_is_settled_before_training_or_asked_for(entry, tmp_path, options, maximize):
    write(tmp_path / "p.py", SCORED)
    problem = entry("p.py:P", "sgd", options).problem
    found, _ = probe(problem, tmp_path, [], False)
    if maximize is None:
        with pytest.raises(SuiteError, match=r"better\? Add `maximize: true` or `maximize: false`"):
            adopt(problem, found, is_preview=False)
    else:
        adopt(problem, found, is_preview=False)
        assert problem.maximize is maximize


@pytest.mark.parametrize(
    ("name", "score", "maximize", "is_warned"),
    [
        *((name, 0.5, True, False) for name in ("val/f1_macro", "ROC_AUC", "F1-score", "mIoU", "mAP", "recall_at_10")),
        ("r2", -1, True, False),
        ("accuracy", -1, False, False),
        ("dice_loss", 0.5, False, False),
        *((name, 0.5, False, True) for name in ("hit_rate", "neg_accuracy", "1-acc", "top", "f")),
    ],
)
def test_a_store_of_format_2_keeps_the_direction_that_it_was_tuned_in(name, score, maximize, is_warned):
    manifest = Manifest("", "", {}, 0.01, {}, [], maximize={"p": None})
    add_directions(manifest, {"p": [Outcome("ok", score, score, name)]}, by_name)
    assert (manifest.maximize, bool(manifest.warnings["p"])) == ({"p": maximize}, is_warned)


MIRRORED = header("""
    from psgd_bench.suites.problems.logistic_regression import LogisticRegression
    class P(LogisticRegression):
        def evaluate(self, model):
            hits = super().evaluate(model)["val_accuracy"]
            return {"hits": hits, "misses": -hits}
    class Opt(torch.optim.SGD):
        def __init__(self, params, lr=0.1):
            super().__init__(params, lr * float(os.environ.get("HARM", 1)))
""")
SUITE = """
steps: 20
seeds: 6
timed: false
tuning: {seeds: 1, extend: false}
problems:
  - {name: "p.py:P", label: up, maximize: true}
  - {name: "p.py:P", label: down, score: misses, maximize: false}
  - {name: logistic_regression, label: named, score: val_accuracy, target: 0.8}
optimizers:
  - {name: sgd, label: good, tune: {lr: [1e-5, 0.1, 1e38]}}
  - {name: sgd, label: slow, lr: 1e-3}
  - {name: sgd, label: wild, lr: 1e38}
"""


def test_a_maximised_score_mirrors_its_minimised_negative(tmp_path):
    write(tmp_path / "p.py", MIRRORED)
    results = run_suite(write(tmp_path / "s.yaml", SUITE), tmp_path / "out", workers=1, report=False)
    summary, verdicts = results.summary().set_index(["problem", "optimizer"]), results.compare("good", "slow")
    up, down, named = (summary.loc[label] for label in ("up", "down", "named"))
    same = ["rank", "params", "reached", "steps_to_target", "diverged", "warnings"]
    assert list(up.index) == ["good", "slow", "wild"] and up[same].equals(down[same]) and up.score["good"] > 0.8
    assert (
        up[["score", "low", "high", "target"]].to_numpy().tolist()[:2]
        == (-down[["score", "high", "low", "target"]]).to_numpy().tolist()[:2]
    )
    assert (
        named.score.equals(up.score)
        and list(named.reached) == [6, 0, 0]
        and named.maximize.all()
        and not down.maximize.any()
    )
    assert list(verdicts.verdict[:2]) == ["better"] * 2 and verdicts.low[0] == -verdicts.high[1] > 0
    with Store(results.folder) as store:
        study = Study(store)
        assert ["higher is better" in table.caption for table in rankings(study)] == [True, False, True]
        runs = [upload.init["config"] for upload in study_uploads(study, set(), False)][:-1]
        assert {run["problem"] for run in runs if run["score_maximize"]} == {"up", "named"}
        (axes,) = results.plot("finals", problem="up").axes
        crosses = [x for line in axes.lines if line.get_marker() == "x" for x in line.get_xdata()]
        low, high = axes.get_xlim()
        assert len(crosses) == 6 and all(low < x < low + 0.02 * (high - low) for x in crosses)


@pytest.mark.slow
def test_the_gate_fails_on_a_fall_and_not_on_a_rise(tmp_path, monkeypatch):
    write(tmp_path / "p.py", MIRRORED)
    text = """
        steps: 20
        seeds: 6
        timed: false
        problems: [{name: "p.py:P", maximize: true}]
        optimizers: [{name: "p.py:Opt", lr: 0.02}]
    """
    suite, baseline = load_suite(write(tmp_path / "s.yaml", text)), tmp_path / "b.json"
    assert regression.make_baseline(suite, baseline, tmp_path / "out", 1, "cpu") == []
    for harm, sign in (("0.1", "-"), ("10", "+")):
        monkeypatch.setenv("HARM", harm)
        (finding,) = regression.check(suite, baseline, tmp_path / "out", 1, "cpu", "disabled")
        assert (bool(finding.regressions), bool(finding.improvements), finding.change[0]) == (
            sign == "-",
            sign == "+",
            sign,
        )


@pytest.mark.slow
def test_the_gate_refuses_a_baseline_tuned_the_other_way(tmp_path):
    write(tmp_path / "p.py", MIRRORED)
    text = """
        steps: 20
        seeds: 3
        timed: false
        tuning: {seeds: 1, extend: false}
        problems: [{name: "p.py:P", maximize: false}]
        optimizers: [{name: sgd, tune: {lr: [0.01, 0.03, 0.1]}}]
    """
    suite, baseline = load_suite(write(tmp_path / "s.yaml", text)), tmp_path / "b.json"
    regression.make_baseline(suite, baseline, tmp_path / "out", 1, "cpu")
    declared = load_suite(write(tmp_path / "s.yaml", text.replace("maximize: false", "maximize: true")))
    with pytest.raises(StoreError, match="for the lowest score, which is now the worst"):
        regression.check(declared, baseline, tmp_path / "out", 1, "cpu", "disabled")


def test_a_float32_score_meets_the_target_that_it_equals(tmp_path):
    ninety = """
        from psgd_bench.suites.problems.rosenbrock import Rosenbrock
        class P(Rosenbrock):
            def evaluate(self, model):
                return {"accuracy": torch.tensor(90.0) / 100}
    """
    write(tmp_path / "p.py", header(ninety))
    problems = [f'{{name: "p.py:P", label: "{x}", target: {x}, dtype: float32}}' for x in (0.9, 0.900001)]
    text = f"steps: 2\nseeds: 1\nproblems: [{', '.join(problems)}]\noptimizers: [{{name: sgd, lr: 1e-5}}]"
    results = run_suite(write(tmp_path / "s.yaml", text), tmp_path / "out", workers=1, report=False)
    assert list(results.summary().reached) == [1, 0]
