import math

import pytest
from harness_tools import header, write

from psgd_bench.results.analysis.power_laws import power_laws
from psgd_bench.results.analysis.study import Study
from psgd_bench.results.report.page import write_report
from psgd_bench.results.storage.store import Store
from psgd_bench.results.text.power_laws import exponent_tables
from psgd_bench.runners import run_suite
from psgd_bench.runners.planning.planner import make_plan
from psgd_bench.suites import SuiteError, load_suite

# With lr 1, a step of SGD multiplies the loss by exp(−speed/size²), where the seed sets the speed.
SHRINKING = header("""
    import math

    class Shrinking(Problem):
        def __init__(self, size: float = 1.0, kind: str = "a"):
            self.size = size

        def model(self):
            model = torch.nn.ParameterList([torch.ones(1)])
            model.speed = 1 + float(torch.rand(()))
            return model

        def loss(self, model, batch):
            return -math.expm1(-model.speed / self.size**2 / 2) * model[0].square().sum() / 2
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
    assert "&lt;plain&gt;</th><td>2.000</td>" in page and (results.folder / "figures/power-law.png").is_file()
    marks, line = results.plot("power_law", size=(3.25, 2.4)).axes[0].lines
    assert list(marks.get_ydata()) == plain.steps and math.isclose(line.get_ydata()[-1], plain.steps[-1])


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
    ],
)
def test_a_mistake_is_refused_with_its_line(tmp_path, monkeypatch, old, new, cause):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "p.py", SHRINKING)
    with pytest.raises(SuiteError, match=rf"s.yaml:\d+.*{cause}"):
        make_plan(load_suite(write(tmp_path / "s.yaml", SUITE.replace(old, new))), "cpu", False)
