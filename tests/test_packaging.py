import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from harness_tools import ROOT, cli, header, write


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(".*", "runs", "__pycache__", "*.egg-info", "build")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def test_the_wheel_holds_exactly_the_two_packages(tmp_path, source):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    names = {name for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist() if "dist-info" not in name}
    tops = ("psgd", "common", "suites", "runners", "results")
    files = [path.relative_to(source) for top in tops for path in (source / top).rglob("*") if path.is_file()]
    expected = {str(path) if path.parts[0] == "psgd" else f"psgd_bench/{path}" for path in files}
    assert names == expected | {"psgd_bench/cli.py", "psgd_bench/py.typed"}


@pytest.mark.slow
def test_a_strict_editable_install_runs_and_sees_edits(tmp_path, source):
    build = "from setuptools import build_meta; build_meta.build_editable('..', {'editable_mode': 'strict'})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    (links,) = source.glob("build/__editable__*")
    environment = {**os.environ, "PYTHONPATH": str(links), "PYTHONDONTWRITEBYTECODE": "1"}
    write(tmp_path / "p.py", header("from psgd_bench.suites.problems.rosenbrock import Rosenbrock"))
    write(
        tmp_path / "s.yaml", "{steps: 2, seeds: 1, problems: [p.py:Rosenbrock], optimizers: [{name: accsgd, lr: 1e-5}]}"
    )
    run = ("run", "s.yaml", "--no-report", "--workers", "1")
    cli(*run, cwd=tmp_path, env=environment)
    edited = source / "suites/problems/rosenbrock.py"
    edited.write_text(edited.read_text("utf-8").replace("100 *", "10 *"), "utf-8")
    assert "changed: psgd_bench.suites.problems.rosenbrock\n" in cli(*run, cwd=tmp_path, env=environment).stderr
