"""The gate's catches and false alarms: python -m benchmarks.gate --out DIR

It takes about two hours on two cores, and goes on from what DIR has. Empty DIR after a change to the code.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.common import command, hardware, quietly, table
from benchmarks.gate.conditions import ENVIRONMENTS, busy_machine, harmless
from benchmarks.gate.faults import tried
from psgd_bench.results.storage.baseline import read_baseline
from psgd_bench.results.text.check_output import details
from psgd_bench.runners.progress import console
from psgd_bench.runners.regression.checks import measure_against
from psgd_bench.runners.session import planned
from psgd_bench.suites import load_suite

HERE = Path(__file__).parent
SUITES = {"own": str(HERE / "own/suite.yaml"), "ci": "ci", "small": str(HERE / "own/small.yaml")}
MUTATED = ("own", "ci")
PARTS = ("faults", "slowdowns", "busy", "idle")
HARMLESS_CHECKS = {"own": 80, "ci": 20, "small": 100}
SLOWED = {"own": ("Kron", "DenseNewton", "AccSGD", "NoisySign"), "ci": ("LRAWhiten",)}


class Gated:
    """One suite, with its files in a folder of its own."""

    def __init__(self, name: str, out: Path) -> None:
        self.name, self.folder = name, (out / name).absolute()
        self.baseline = self.folder / "baseline.json"
        if not self.baseline.exists():
            quietly(command("baseline", SUITES[name], "--to", self.baseline, "--out", self.folder, "--device", "cpu"))
        self._log = self.folder / "checks.jsonl"
        self.known = dict(map(json.loads, self._log.read_text("utf-8").splitlines() if self._log.exists() else []))

    def _keep(self, key: str, record: dict[str, Any]) -> None:
        self.known[key] = record
        with self._log.open("a", encoding="utf-8") as log:
            print(json.dumps([key, record]), file=log)

    def fails(self, key: str, fault: dict[str, Any], timed: bool) -> list[str]:
        """The regressions that the `check` command finds with that fault planted."""
        if key not in self.known:
            shutil.copy(HERE / "own/mine.py", self.folder)
            added = f"imports: [benchmarks.gate.planting]\ntimed: {json.dumps(timed)}\n"
            (self.folder / "suite.yaml").write_text(load_suite(SUITES[self.name]).text + added, "utf-8")
            environment = os.environ | {"PLANTED_FAULT": json.dumps(fault), "PYTHONPATH": str(HERE.parents[1])}
            arguments = command("check", "suite.yaml", "--baseline", self.baseline, "--device", "cpu")
            start = time.monotonic()
            ran = subprocess.run(arguments, cwd=self.folder, env=environment, capture_output=True, text=True)
            if ran.returncode not in (0, 1) or "egression in" not in ran.stdout:
                raise SystemExit(ran.stderr)
            lines = [line for line in ran.stdout.replace("\n  ", " ").splitlines() if " on " in line and ": " in line]
            self._keep(key, {"failed": bool(ran.returncode), "lines": lines, "seconds": time.monotonic() - start})
        return self.known[key]["lines"] if self.known[key]["failed"] else []

    def faults(self, held_out: bool) -> None:
        file = self.folder / "mutants.jsonl"
        finding = [sys.executable, "-m", "benchmarks.gate.faults", SUITES[self.name], str(self.baseline), str(file)]
        subprocess.run(finding, check=True)
        candidates = tried(file)
        harmful = [(mutant, harm) for mutant, harm in candidates if harm]
        kinds, caught = Counter[str](), Counter[str]()
        for mutant, harm in harmful:
            if mutant.is_held_out == held_out:
                kinds[mutant.kind] += 1
                caught[mutant.kind] += (is_caught := bool(self.fails(str(mutant), asdict(mutant), timed=False)))
                if not is_caught:
                    print(f"missed {mutant}\n  {harm}", flush=True)
        half = "held-out" if held_out else "development"
        print(f"{self.name}: {len(harmful)} of {len(candidates)} mutants are harmful. Caught in the {half} half:")
        table(
            [*kinds, "all"], [[*(f"{caught[k]} of {kinds[k]}" for k in kinds), f"{caught.total()} of {kinds.total()}"]]
        )

    def slowdowns(self) -> None:
        faults = [{"optimizer": optimizer, "every": every} for optimizer in SLOWED[self.name] for every in (1, 10)]
        with busy_machine():
            found = [self.fails(str(fault), fault, timed=True) for fault in faults]
        caught = sum(any("speed worse" in line for line in lines) for lines in found)
        print(f"{self.name}: caught {caught} of {len(faults)} twofold slowdowns on a busy machine", flush=True)

    def _check_harmless(self, indices: list[int]) -> None:
        """They share their workers, which spares each the start-up."""
        baseline = read_baseline(self.baseline)
        with planned(load_suite(SUITES[self.name]), "cpu") as session:
            session.probes.examine(None)
            pool, entries = session.pool(None), {(e.problem.label, e.label): e for e in session.plan.entries}
            for index in indices:
                start, findings = time.monotonic(), measure_against(session, pool, harmless(baseline, index), entries)
                failed, noted = [f for f in findings if f.regressions], [f for f in findings if f.notes]
                record = {"failed": bool(failed), "lines": details(failed + noted), "seconds": time.monotonic() - start}
                self._keep(f"harmless {index}", record)

    def harmless(self, is_busy: bool) -> None:
        half = HARMLESS_CHECKS[self.name] // 2
        indices = range(100 * is_busy, 100 * is_busy + half)
        for turn, variables in enumerate(ENVIRONMENTS):
            if left := [i for i in indices[turn :: len(ENVIRONMENTS)] if f"harmless {i}" not in self.known]:
                with busy_machine(is_busy), patch.dict(os.environ, variables):
                    self._check_harmless(left)
        records = [self.known[f"harmless {index}"] for index in indices]
        failed, noted = (sum(bool(record[name]) for record in records) for name in ("failed", "lines"))
        print(*(line for record in records for line in record["lines"]), sep="\n")
        machine = "a busy" if is_busy else "an idle"
        print(f"{self.name}: {failed} of {half} harmless checks failed on {machine} machine", end="; ")
        print(f"{noted - failed} passed with a doubt", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--development", action="store_true", help="use the faults that are not held out")
    arguments = parser.parse_args()
    console.quiet = True
    print(hardware())
    for name in arguments.suites:
        gated = Gated(name, arguments.out)
        if "faults" in arguments.parts and name in MUTATED:
            gated.faults(held_out=not arguments.development)
        if "slowdowns" in arguments.parts and name in SLOWED:
            gated.slowdowns()
        for part in ("busy", "idle"):
            if part in arguments.parts:
                gated.harmless(is_busy=part == "busy")
