import shutil
import subprocess
import sys

from harness_tools import ROOT


def test_the_wheel_holds_exactly_the_two_packages(tmp_path):
    import zipfile

    root = ROOT
    source = shutil.copytree(
        root, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "runs", "__pycache__", "*.egg-info", "build")
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source],
        check=True,
        capture_output=True,
    )
    names = {name for name in zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist() if "dist-info" not in name}
    files = [
        path.relative_to(source)
        for top in ("psgd", "common", "suites", "runners", "results")
        for path in (source / top).rglob("*")
        if path.is_file()
    ]
    assert names == {
        "psgd_bench/cli.py",
        "psgd_bench/py.typed",
        *(str(path) if path.parts[0] == "psgd" else f"psgd_bench/{path}" for path in files),
    }
