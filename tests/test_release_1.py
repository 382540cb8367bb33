import csv
import io
import shutil

from harness_tools import FIXTURES, cli

from psgd_bench.results import load_results


def test_a_store_of_format_1_opens_whole(tmp_path):
    shutil.copy(FIXTURES / "results.sqlite", tmp_path)
    for name in ("trials", "curves", "summary"):
        exported = csv.DictReader(io.StringIO(cli("export", ".", "--table", name, cwd=tmp_path).stdout))
        with (FIXTURES / f"{name}.csv").open(encoding="utf-8") as file:
            for now, then in zip(exported, csv.DictReader(file), strict=True):
                assert then.items() <= now.items()
    assert load_results(tmp_path).report().is_file()
    assert "kron_whiten" in cli("history", ".", cwd=tmp_path).stdout


def test_a_baseline_of_format_1_still_checks(tmp_path):
    assert (
        "No regression in 3"
        in cli("check", FIXTURES / "suite.yaml", "--baseline", FIXTURES / "baseline.json", cwd=tmp_path).stdout
    )
