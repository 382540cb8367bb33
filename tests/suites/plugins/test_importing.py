"""Each folder of users' code sees what `python file.py` would see there."""

import os
import subprocess
import sys

import pytest
from harness_tools import cli, header, table, write

from psgd_bench.suites import plugins

# By name: how a problem finds its value, and the files beside it that hold the value.
WAYS = {
    "top": ("from helpers import X\ndef value(): return X", ["helpers.py"]),
    "late": ("def value():\n    import late\n    return late.X", ["late.py"]),
    "package": ("import kit.inner\ndef value(): return kit.inner.X", ["kit/__init__.py", "kit/inner.py"]),
    "namespace": ("def value():\n    from bare import inner\n    return inner.X", ["bare/inner.py"]),
    "computed": ("import importlib\ndef value(): return importlib.import_module('na' + 'med').X", ["named.py"]),
    "own_psgd": ("import psgd\ndef value(): return psgd.X", ["psgd.py"]),
    "like_pythons": ("import colorsys, statistics\ndef value(): return statistics.X", ["statistics.py"]),
    "pickled": ("import pickle\ndef value(): return pickle.loads(b'cpickled\\nX\\n.')", ["pickled.py"]),
    "inserted": (
        "import sys\nsys.path.insert(0, os.path.dirname(__file__) + '/lib')\nimport tool\ndef value(): return tool.X",
        ["lib/tool.py"],
    ),
    "optional": ("try:\n    from only_new import X\nexcept ImportError:\n    X = 1\ndef value(): return X", []),
}
PROBLEM = """
class P(Problem):
    def model(self):
        return torch.nn.ParameterList([torch.zeros(1)])

    def loss(self, model, batch):
        return value() + 0 * model[0].sum()
"""


def test_folders_keep_their_own_modules(tmp_path):
    expected, items = {}, []
    for way, (code, files) in WAYS.items():
        for folder, value in (("new", 2), ("old", 1)):
            write(tmp_path / folder / f"p_{way}.py", header(code + PROBLEM))
            for file in files:
                write(tmp_path / folder / file, f"X = {value}")
            items.append(f"{{name: '{folder}/p_{way}.py:P', label: {folder}_{way}}}")
            expected[f"{folder}_{way}"] = value
    write(tmp_path / "new/only_new.py", "X = 2")
    # A folder without a psgd.py gets ours, also after the others have had theirs.
    write(tmp_path / "p.py", header("def value():\n    import psgd\n    return len(psgd.geometries())" + PROBLEM))
    items.append("{name: 'p.py:P', label: ours}")
    write(tmp_path / "heavy.py", "X = 1")
    stub = "import sys, types\nsys.modules['heavy'] = types.SimpleNamespace(X=5)\n"
    stub += "import heavy\ndef value(): return heavy.X"
    write(tmp_path / "stub.py", header(stub + PROBLEM))
    items.append("{name: 'stub.py:P', label: stub}")
    problems = ", ".join(items)
    write(tmp_path / "s.yaml", f"{{steps: 2, seeds: 2, problems: [{problems}], optimizers: [{{name: accsgd, lr: 1}}]}}")
    cli("run", "s.yaml", "--out", "out", "--no-report", "--workers", "2", cwd=tmp_path)
    found = {(row["problem"], row["score"]) for row in table(tmp_path / "out", "trials")}
    assert found == {*expected.items(), ("ours", 7), ("stub", 5)}


def test_a_file_among_installed_packages_is_still_the_users(tmp_path):
    write(tmp_path / "site-packages/p.py", header("def value():\n    import near\n    return near.X" + PROBLEM))
    write(
        tmp_path / "s.yaml",
        "{steps: 2, seeds: 1, problems: [site-packages/p.py:P], optimizers: [{name: accsgd, lr: 1}]}",
    )
    for value in (1, 2):
        write(tmp_path / "site-packages/near.py", f"X = {value}")
        cli("run", "s.yaml", "--out", "out", "--no-report", "--workers", "1", cwd=tmp_path)
        assert table(tmp_path / "out", "trials")[0]["score"] == value


def test_a_suites_imports_lend_their_neighbours_to_all(tmp_path):
    write(tmp_path / "shared/setup.py", "")
    write(tmp_path / "shared/tools.py", "X = 3")
    write(tmp_path / "mine/p.py", "from tools import X")
    script = (
        "from pathlib import Path; from psgd_bench.suites import plugins\n"
        "plugins.load_shared('shared/setup.py', Path.cwd()); print(plugins.load('mine/p.py:X', Path.cwd()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=os.environ, text=True) == "3\n"


LOADER = """
import helpers
class Rows(helpers.Rows):
    pass
def value():
    rows = torch.utils.data.ConcatDataset([helpers.Rows(), Rows()])
    return sum(torch.utils.data.DataLoader(rows, num_workers=1, multiprocessing_context="METHOD"))
"""


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_process_that_is_not_forked_finds_the_same_modules(tmp_path, method):
    for value, folder in enumerate(("old", "new"), 1):
        write(tmp_path / folder / "p.py", header(LOADER.replace("METHOD", method)))
        rows = f"class Rows:\n    def __len__(self): return 1\n    def __getitem__(self, i): return {value}"
        write(tmp_path / folder / "helpers.py", rows)
    script = (
        "from pathlib import Path; from psgd_bench.suites import plugins\n"
        "values = [plugins.load(f'{name}/p.py:value', Path.cwd()) for name in ('old', 'new')]\n"
        "print([int(value()) for value in values])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True) == "[2, 4]\n"


def test_data_that_is_drawn_on_import_is_the_same_every_time(tmp_path):
    source = "import numpy, random, torch\nX = [random.random(), numpy.random.rand(), torch.rand(()).item()]"
    for name in ("first.py", "second.py"):
        (tmp_path / name).write_text(source)
    assert plugins.load("first.py:X", tmp_path) == plugins.load("second.py:X", tmp_path)


def test_a_missing_package_names_where_it_was_looked_for_but_its_own_missing_import_does_not(tmp_path):
    with pytest.raises(ModuleNotFoundError, match="'elsewhere': it is neither installed nor in"):
        plugins.load("elsewhere.core:Opt", tmp_path)
    write(tmp_path / "needy.py", "import elsewhere")
    with pytest.raises(ModuleNotFoundError, match=r"'elsewhere'$"):
        plugins.load("needy:Opt", tmp_path)
