import pytest
from harness_tools import header, write

from psgd_bench.results.analysis.direction import by_name, is_maximised
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.errors import StoreError
from psgd_bench.results.storage.records import Outcome
from psgd_bench.results.storage.store import Store
from psgd_bench.results.text.ranking import rankings
from psgd_bench.results.wandb.runs import study_uploads
from psgd_bench.runners import regression, run_suite
from psgd_bench.suites import load_suite

NAMES = {
    True: "accuracy val_acc Acc@1 valAccuracy top5 val/f1_macro ROC_AUC auc f1 F1-score r2 mIoU mAP recall_at_10",
    False: "loss val_loss dice_loss top1_error acc_mse perplexity",
    None: "objective val_hits neg_accuracy 1-acc inaccuracy accuracy_gap f r top score acceleration",
}


@pytest.mark.parametrize("direction", NAMES)
def test_plain_names(direction):
    assert {name: by_name(name) for name in NAMES[direction].split()} == dict.fromkeys(
        NAMES[direction].split(), direction
    )


def test_a_negated_accuracy_stays_minimised_but_r2_may_be_negative():
    accuracy, r2 = ([Outcome("ok", -0.9, -0.1, name)] for name in ("accuracy", "r2"))
    assert not is_maximised(None, accuracy) and is_maximised(None, r2) and is_maximised(True, accuracy)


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
  - {name: "p.py:P", label: down, score: misses}
  - {name: "p.py:P", label: unsure}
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
    assert [
        ("`maximize: true`" in str(summary.loc[label].warnings.iloc[0])) for label in ("unsure", "up", "named")
    ] == [1, 0, 0]
    with Store(results.folder) as store:
        study = Study(store)
        assert ["higher is better" in table.caption for table in rankings(study)] == [True, False, False, True]
        runs = [upload.init["config"] for upload in study_uploads(study, set(), False)][:-1]
        assert {run["problem"] for run in runs if run["score_maximize"]} == {"up", "named"}
        (axes,) = results.plot("finals", problem="up").axes
        crosses = [x for line in axes.lines if line.get_marker() == "x" for x in line.get_xdata()]
        assert crosses == [axes.get_xlim()[0]] * 6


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
def test_the_gate_recalls_a_doubt_and_refuses_a_baseline_tuned_the_other_way(tmp_path, capsys):
    write(tmp_path / "p.py", MIRRORED)
    text = """
        steps: 20
        seeds: 3
        timed: false
        tuning: {seeds: 1, extend: false}
        problems: [{name: "p.py:P"}]
        optimizers: [{name: sgd, tune: {lr: [0.01, 0.03, 0.1]}}]
    """
    suite, baseline = load_suite(write(tmp_path / "s.yaml", text)), tmp_path / "b.json"
    regression.make_baseline(suite, baseline, tmp_path / "out", 1, "cpu")
    capsys.readouterr()
    regression.check(suite, baseline, tmp_path / "out", 1, "cpu", "disabled")
    assert "`maximize: true`" in capsys.readouterr().err
    declared = load_suite(write(tmp_path / "s.yaml", text.replace('"p.py:P"', '"p.py:P", maximize: true')))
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
