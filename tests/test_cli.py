import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest
from harness_tools import COMMAND, FIXTURES, ROOT, cli, write
from typer.main import get_command
from typer.testing import CliRunner

from psgd_bench.cli import app


def test_help_and_exports_import_no_torch(tmp_path):
    shutil.copy(FIXTURES / "results.sqlite", tmp_path)
    for arguments in (["--help"], ["--version"], ["export", "."]):
        imported = cli(*arguments, cwd=tmp_path, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}).stderr
        assert "typer" in imported and "torch" not in imported


def test_the_version_is_the_projects(tmp_path):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert cli("--version", cwd=tmp_path).stdout == f"psgd-bench {version}\n"


@pytest.mark.parametrize("name", ["", *get_command(app).commands])
def test_help_explains_everything_in_80_columns_without_pythons_types(name):
    command = get_command(app).commands[name] if name else get_command(app)
    assert all(parameter.help for parameter in command.params)
    said = CliRunner().invoke(app, [*name.split(), "--help"], prog_name="psgd-bench").stdout
    assert "--help" in said and max(map(len, said.splitlines())) <= 80
    assert not re.search(r"<[a-z ]+>|\b(TEXT|INTEGER|FLOAT|PATH)\b|[a-z`]\.\.\.", said)


def test_a_missing_argument_is_bad_input(tmp_path):
    assert "Missing argument" in cli("run", cwd=tmp_path, code=2).stderr


def test_smoke_in_a_folder_with_clashing_files(tmp_path):
    for name in ("cli", "results", "psgd", "runners", "suites"):
        write(tmp_path / f"{name}.py", "raise SystemExit('shadowed')")
    output = cli("run", "smoke", cwd=tmp_path)
    assert "kron_whiten" in output.stdout and "12 to run" in output.stderr
    made = {path.name for path in (tmp_path / "runs/smoke").rglob("*")}
    assert {"results.sqlite", "report.html", "rosenbrock-curves.png", "rosenbrock-curves.pdf"} <= made
    assert "wandb" not in made
    assert output.stderr.endswith("\nreport: runs/smoke/report.html\n") and output.stderr.count("report: ") == 1
    assert cli("show", "runs/smoke", cwd=tmp_path).stdout == output.stdout
    again = cli("run", "smoke", "--no-report", "--details", cwd=tmp_path)
    assert "report.html" not in again.stdout + again.stderr and "to target" in again.stdout


def test_init_and_list(tmp_path):
    cli("init", cwd=tmp_path)
    assert "File exists" in cli("init", cwd=tmp_path, code=2).stderr
    assert "in all: 21 to run" in cli("run", "suite.yaml", "--dry-run", cwd=tmp_path).stdout
    assert not (tmp_path / "runs").exists()
    assert "quickstart" in cli("list", "suites", cwd=tmp_path).stdout
    assert "0.9 (preset)" in cli("list", "optimizers", "KronWhiten", cwd=tmp_path).stdout
    assert "depth" in cli("list", "problems", "cifar_resnet", cwd=tmp_path).stdout
    assert "Did you mean 'adam'" in cli("list", "optimizers", "adan", cwd=tmp_path, code=2).stderr


@pytest.mark.parametrize(
    ("planted", "arguments"),
    [
        ("psgd_bench.results.text.export.export = lambda *_: 1 / 0", ["export", "."]),
        ("psgd_bench.results.text.export.export = lambda *_: sys.exit(1)", ["export", "."]),
        ("sys.modules['pydantic'] = None", ["run", "smoke"]),
    ],
)
def test_a_crash_exits_4(tmp_path, planted, arguments):
    shutil.copy(FIXTURES / "results.sqlite", tmp_path)
    loaded = "import psgd_bench.results.text.export\n" * ("export" in planted)
    script = f"import sys\n{loaded}{planted}\nfrom psgd_bench.cli import main\nmain()"
    assert subprocess.run([sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True).returncode == 4


def test_a_crash_in_a_worker_exits_4(tmp_path):
    write(tmp_path / "broken/torch.py", "raise RuntimeError('planted')")
    output = cli("run", "smoke", cwd=tmp_path, code=4, env={**os.environ, "PYTHONPATH": str(tmp_path / "broken")})
    assert "planted" in output.stderr and "psgd-bench crashed" in output.stderr


def test_a_closed_pipe_ends_quietly(tmp_path):
    shutil.copy(FIXTURES / "results.sqlite", tmp_path)
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        [COMMAND, "export", ".", "--table", "curves"], cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")
