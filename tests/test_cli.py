import os
import shutil

from harness_tools import FIXTURES, cli, write


def test_help_and_exports_import_no_torch(tmp_path):
    shutil.copy(FIXTURES / "results.sqlite", tmp_path)
    for arguments in (["--help"], ["export", "."]):
        imported = cli(*arguments, cwd=tmp_path, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}).stderr
        assert "typer" in imported and "torch" not in imported


def test_smoke_in_a_folder_with_clashing_files(tmp_path):
    for name in ("cli", "results", "psgd", "runners", "suites"):
        write(tmp_path / f"{name}.py", "raise SystemExit('shadowed')")
    output = cli("run", "smoke", cwd=tmp_path)
    assert "kron_whiten" in output.stdout and "12 to run" in output.stderr
    made = {path.name for path in (tmp_path / "runs/smoke").rglob("*")}
    assert {"results.sqlite", "report.html", "rosenbrock-curves.png", "rosenbrock-curves.pdf"} <= made
    assert "wandb" not in made


def test_init_and_list(tmp_path):
    cli("init", cwd=tmp_path)
    assert "File exists" in cli("init", cwd=tmp_path, code=2).stderr
    assert "in all: 80 to run" in cli("run", "suite.yaml", "--dry-run", cwd=tmp_path).stdout
    assert not (tmp_path / "runs").exists()
    assert "quickstart" in cli("list", "suites", cwd=tmp_path).stdout
    assert "0.9 (preset)" in cli("list", "optimizers", "KronWhiten", cwd=tmp_path).stdout
    assert "depth" in cli("list", "problems", "cifar_resnet", cwd=tmp_path).stdout
    assert "Did you mean 'adam'" in cli("list", "optimizers", "adan", cwd=tmp_path, code=2).stderr
