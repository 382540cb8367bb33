"""Running a suite from a benchmark."""

import json
from pathlib import Path
from typing import Any

from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.store import Store
from psgd_bench.runners import run_suite
from psgd_bench.suites.errors import SuiteError


def written(folder: Path, **suite: Any) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / "suite.yaml").write_text(json.dumps(suite), "utf-8")
    return path


def run_in(folder: Path, **suite: Any) -> Study:
    """Run a suite with those keys on the CPU. The folder keeps its trials for the next time."""
    try:
        run_suite(written(folder, **suite), folder, device="cpu", report=False)
    except SuiteError as error:
        raise SystemExit(f"These arguments make a suite that can't run: {error}") from None
    return Study(Store(folder))
