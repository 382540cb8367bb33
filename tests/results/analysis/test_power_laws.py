import math
import re

import numpy as np
import pytest
from harness_tools import header, write

from psgd_bench.results.analysis.power_laws import _levels_off, power_laws
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.report.page import write_report
from psgd_bench.results.storage.records import Entry, Manifest
from psgd_bench.results.storage.store import Store
from psgd_bench.results.text.power_laws import exponent_tables
from psgd_bench.runners import run_suite
from psgd_bench.runners.planning.planner import make_plan
from psgd_bench.suites import SuiteError, load_suite

# With lr 1, a step of SGD multiplies the loss by exp(−speed/size²), where the seed sets the speed.
SHRINKING = header("""
    import math

    class Shrinking(Problem):
        def __init__(self, size: float = 1.0, kind: str = "a", floor: float = 0.0):
            self.size, self.floor = size, floor

        def model(self):
            model = torch.nn.ParameterList([torch.ones(1)])
            model.speed = 1 + float(torch.rand(()))
            return model

        def loss(self, model, batch):
            return -math.expm1(-model.speed / self.size**2 / 2) * model[0].square().sum() / 2 + self.floor
""")
SUITE = """
    steps: 10
    seeds: 4
    problems: [{name: p.py:Shrinking, dtype: float64, sweep: {size: [4, 1, 2]}}]
    optimizers:
      - {name: sgd, label: "<plain>", lr: 1, momentum: 0}
      - {name: sgd, label: wild, lr: 1e200, momentum: 0}
      - {name: sgd, label: still, lr: 0}
    power_law: {option: size, published: {"<plain>": 1.9}}
"""


def test_a_known_exponent_is_found_and_the_others_say_why_not(tmp_path):
    write(tmp_path / "p.py", SHRINKING)
    results = run_suite(write(tmp_path / "s.yaml", SUITE), tmp_path / "out", workers=1, report=False)
    with Store(results.folder) as store:
        plain, wild, still = power_laws(study := Study(store))
        (table,) = exponent_tables(study)
        page = write_report(study, only="<plain>").read_text("utf-8")
    assert plain.options == [1, 2, 4] and 0.5 < plain.factor < 1
    assert (plain.exponent, *plain.interval) == pytest.approx([2, 2, 2])
    assert wild.exponent is None and "no finite" in wild.obstacle and "doesn't fall" in still.obstacle
    assert table.rows[0] == ["1", "<plain>", "2.000", "2.000 – 2.000", "1.9"] and len(table.warnings) == 2
    assert re.search(r"&lt;plain&gt;(</span>)*</th><td>2\.000</td>", page)
    assert (results.folder / "figures/power-law.png").is_file()
    marks, line = results.plot("power_law", size=(3.25, 2.4)).axes[0].lines
    assert list(marks.get_ydata()) == plain.steps and math.isclose(line.get_ydata()[-1], plain.steps[-1])


@pytest.mark.parametrize(
    ("options", "schedule", "has_floor"),
    [
        ("floor: 1e-3", "constant", True),
        ("floor: 1e-3", "cosine", True),
        ("floor: 1", "cosine", True),
        ("floor: 1e-30", "constant", True),
        ("floor: 0", "cosine", False),
    ],
)
def test_a_floor_is_told_from_a_decaying_schedule(entry, run, tmp_path, options, schedule, has_floor):
    write(tmp_path / "p.py", SHRINKING)
    text = SUITE.replace("steps: 10", f"steps: 200\n    schedule: {schedule}").replace("float64", f"float64, {options}")
    plan = make_plan(load_suite(write(tmp_path / "s.yaml", text.replace("4, 1, 2", "1, 2"))), "cpu", False)
    with Store(tmp_path, create=True) as store:
        entries = []
        for planned in (each for each in plan.entries if each.label == "<plain>"):
            results = [run(planned.trial({}, seed, "final"))[0] for seed in range(4)]
            store.add([(result.trial.key, result) for result in results])
            entries.append(Entry(planned.problem.label, planned.label, final_ids=[r.trial.key for r in results]))
        targets = dict.fromkeys(each.problem for each in entries)
        store.set_manifest(Manifest("s", text, {}, 0.01, targets, entries, power_law=plan.power_law))
        (law,) = power_laws(Study(store))
    if has_floor:
        assert law.exponent is None and "levels off on Shrinking[size=1], as a loss with a floor" in law.obstacle
    else:
        assert law.exponent == pytest.approx(2, abs=0.2)


@pytest.mark.parametrize(
    ("scores", "is_refused"),
    [
        ((4.6, 2.85, 2.69, 2.55, 2.4), True),
        ((1, 4e-3, 2.4e-3, 2.1e-3, 1.5e-4), True),
        ((1, 1e-4, 4e-5, 1.7e-5, 7e-6), False),
        ((1, 0.9, 0.81, 0.73, 0.66), False),
    ],
    ids=["a language model", "noise that is annealed", "deep after a quick start", "shallow and straight"],
)
def test_which_falls_count_as_geometric(scores, is_refused):
    assert _levels_off(np.log([scores])) == is_refused


def test_a_score_that_the_probe_finds_to_be_maximised_is_refused_before_training(tmp_path):
    write(tmp_path / "p.py", SHRINKING + "\n    def evaluate(self, model): return {'accuracy': 0.5}")
    with pytest.raises(SuiteError, match="towards zero, but its score is maximised"):
        run_suite(write(tmp_path / "s.yaml", SUITE), tmp_path / "out", workers=1)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("option: size, ", "", "say which option"),
        ("option: size", "option: sise", "size"),
        ("option: size", "option: kind", "positive number"),
        ("[4, 1, 2]", "[4]", "two or more"),
        ("[4, 1, 2]", "[4, 1], kind: [a, b]", "of its own"),
        ('{"<plain>": 1.9}', "{plane: 1.9}", "plane"),
        ("1.9}", "inf}", "finite"),
        ("float64", "float64, maximize: true", "towards zero, but its score is maximised"),
        ("float64", "float64, eval_every: 5", "4 evaluations"),
    ],
)
def test_a_mistake_is_refused_with_its_line(tmp_path, monkeypatch, old, new, cause):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "p.py", SHRINKING)
    with pytest.raises(SuiteError, match=rf"s.yaml:\d+.*{cause}"):
        make_plan(load_suite(write(tmp_path / "s.yaml", SUITE.replace(old, new))), "cpu", False)


def test_a_built_in_loss_on_held_out_data_is_refused(tmp_path):
    problems = "problems: [{name: logistic_regression, sweep: {batch_size: [8, 16]}}]"
    suite = write(tmp_path / "s.yaml", f"{problems}\noptimizers: [sgd]\npower_law: {{option: batch_size}}")
    with pytest.raises(SuiteError, match=r"s.yaml:1.*held-out data, so it has a floor"):
        make_plan(load_suite(suite), "cpu", False)
