"""The gate's false alarms and catches: python -m benchmarks.gate

It uses the `ci` suite with the default tolerances, and one geometry for each class unless --all-geometries.
"""

import argparse
import os
import re
import tempfile
from pathlib import Path

from benchmarks import faults
from benchmarks.common import hardware
from psgd_bench.results.storage.baseline import Baseline, read_baseline
from psgd_bench.results.text.check_output import details
from psgd_bench.runners.progress import console
from psgd_bench.runners.regression import make_baseline, measure_against
from psgd_bench.runners.session import planned
from psgd_bench.suites import Suite, load_suite


def _harmless(baseline: Baseline, index: int) -> Baseline:
    """Odd checks get another noise stream. All get other rounding, from a learning rate that is off by a few ulps."""
    changed = baseline.model_copy(deep=True)
    for entry in changed.entries:
        entry.options["lr"] *= 1 + (index + 1) * 1.2e-7
        if index % 2 and re.match("kron|lra|dense", entry.optimizer):
            entry.options["seed"] = index
    return changed


def _alarms(suite: Suite, baselines: list[Baseline]) -> list[list[str]]:
    """For each baseline's settings, the regressions that a check finds."""
    found = []
    with planned(suite, "cpu") as session:
        pool, entries = session.pool(None), session.plan.entries
        for baseline in baselines:
            findings = measure_against(session, pool, baseline, {(e.problem.label, e.label): e for e in entries})
            found.append(details([finding for finding in findings if finding.regressions]))
    return found


def main(checks: int, only: str, all_geometries: bool, folder: Path) -> None:
    text = re.sub(r"(?m)^tolerances:.*", "", load_suite("ci").text) + f"imports: ['{faults.__file__}']\n"
    (folder / "suite.yaml").write_text(text if all_geometries else text.replace("dQ: all", "dQ: [Q0.5EQ1.5]"), "utf-8")
    suite = load_suite(folder / "suite.yaml")
    make_baseline(suite, folder / "baseline.json", folder, None, "cpu")
    baseline, caught = read_baseline(folder / "baseline.json"), 0
    names = [name for name in faults.FAULTS if re.search(only, name)]
    for name in names:
        os.environ["PLANTED_FAULT"] = name
        (lines,) = _alarms(suite, [baseline])
        caught += bool(lines)
        print(f"{name}: {lines[0] if lines else 'MISSED'}", flush=True)
    del os.environ["PLANTED_FAULT"]
    print(f"caught {caught} of {len(names)} faults", flush=True)
    alarms = [lines for lines in _alarms(suite, [_harmless(baseline, index) for index in range(checks)]) if lines]
    print(*alarms, f"{len(alarms)} false alarms in {checks} checks of {len(baseline.entries)} results", sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checks", type=int, default=200)
    parser.add_argument("--faults", default="", help="a pattern for their names")
    parser.add_argument("--all-geometries", action="store_true")
    arguments = parser.parse_args()
    console.quiet = True
    print(hardware())
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.checks, arguments.faults, arguments.all_geometries, Path(scratch))
