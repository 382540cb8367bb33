"""Checks and times the project on a GPU, within ten minutes and without a network. README.md describes it."""

# This process uses only the standard library, as nothing may be installed yet.
import argparse
import importlib.util
import itertools
import os
import signal
import sys
import tempfile
import time
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.gpu import install, plan, report
from benchmarks.gpu.running import FAILED, PASSED, ROOT, Part, run

# Of the time given, this much is kept for ending the last part and clearing up.
_RESERVE = 25.0
_DEFAULT_MINUTES = 10.0


def claimed(path: Path) -> Path:
    """A new file at that path, or else a numbered one beside it. An earlier run's figures may be hard to get again."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file")
    path.parent.mkdir(parents=True, exist_ok=True)
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    free = next(each for each in itertools.chain([path], numbered) if not each.exists())
    free.touch(exist_ok=False)
    return free


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses at tiny sizes")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu.md"), help="the file of results; never replaced")
    parser.add_argument("--wheels", type=Path, help="install from here; if the project isn't installed, .wheels")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="PART", help="names, or patterns as 'tests-*'")
    parser.add_argument("--skip", nargs="+", default=[], metavar="PART")
    parser.add_argument("--minutes", type=float, default=_DEFAULT_MINUTES, help="for the whole run")
    parser.add_argument("--probability", type=float, default=0.1, help="the share of steps that fit, in the long run")
    arguments = parser.parse_args()
    if not (arguments.minutes >= 1 and 0 < arguments.probability <= 1):
        parser.error("--minutes must be at least 1, and --probability in (0, 1]")
    try:
        arguments.out = claimed(arguments.out)
    except OSError as error:
        parser.error(f"can't write --out: {error}")
    if not arguments.wheels and not importlib.util.find_spec("psgd_bench"):
        arguments.wheels = ROOT / ".wheels"
    return arguments


def _chosen(stages: list[plan.Stage], only: list[str], skip: list[str], minutes: float) -> list[plan.Stage]:
    """Their limits grow with the minutes, and to fill those if few parts are chosen."""
    names = [part.name for stage in stages for part in stage]
    for pattern in only:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ValueError(f"No part matches {pattern!r}. The parts are {', '.join(names)}.")
    taken, left = ({name for name in names for x in patterns if fnmatchcase(name, x)} for patterns in (only, skip))
    stages = [kept for stage in stages if (kept := [part for part in stage if part.name in taken - left])]
    if not stages:
        raise ValueError("--skip leaves no part to run.")
    planned = sum(max(part.limit for part in stage) for stage in stages)
    for part in (part for stage in stages for part in stage):
        part.limit *= max(1, 60 * minutes / min(planned, 60 * _DEFAULT_MINUTES))
    return stages


def _environment(device: str, folder: Path) -> dict[str, str]:
    variables = dict(os.environ, PSGD_TEST_DEVICE=device, PYTHONUNBUFFERED="1", PYTHONFAULTHANDLER="1")
    variables["OMP_NUM_THREADS"] = "1"  # Many parts run at once.
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's plugins may not suit our pytest.
    if variables.pop("PYTHONDONTWRITEBYTECODE", None):  # Every part would compile its imports anew.
        variables["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    return variables


def main(arguments: argparse.Namespace, folder: Path) -> bool:
    """Whether every part passed."""
    deadline = time.monotonic() + 60 * arguments.minutes - _RESERVE
    device, out, environment = arguments.device, arguments.out, _environment(arguments.device, folder)
    python, parts = sys.executable, []
    if arguments.wheels:
        command = [python, "-m", install.__name__, str(arguments.wheels.resolve()), str(folder)]
        python, parts = install.python_of(folder), [Part("install", command, 120)]
    parts.append(plan.measuring("machine", 120, python, device, "machine"))

    def save() -> None:
        draft = out.with_name(out.name + ".part")
        draft.write_text(report.summary(parts, device, arguments.probability) + "\n" + report.details(parts), "utf-8")
        draft.replace(out)

    def changed(part: Part) -> None:
        save()
        print(f"{part.name}: {part.status}" + f" after {part.seconds:.0f} s" * bool(part.seconds), flush=True)

    print(f"The results go to {out}.", flush=True)
    for part in parts:
        run([part], environment, deadline, changed)
        if part.status != PASSED and not report.records_of(parts, "machine"):  # Nothing else could run.
            print(part.output, file=sys.stderr)
            return False
    peers = [peer["name"] for peer in report.records_of(parts, "peer") if peer["is_installed"]]
    stages = plan.stages(python, device, peers, arguments.probability)
    try:
        stages = _chosen(stages, arguments.only, arguments.skip, arguments.minutes)
    except ValueError as error:
        parts.append(Part("choice of parts", [], 0, FAILED, output=str(error)))
        save()
        print(error, file=sys.stderr)
        return False
    parts += [part for stage in stages for part in stage]
    save()
    for stage in stages:
        run(stage, environment, deadline, changed, at_once=max(1, len(os.sched_getaffinity(0)) - 1))
    print(f"\n{report.summary(parts, device, arguments.probability)}\n{out} also has the versions and each failure.")
    return all(part.status == PASSED for part in parts)


if __name__ == "__main__":
    # The parts have their own sessions, so they must be ended from here. They also inherit no ignored SIGINT then.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="psgd-gpu-") as scratch:
        sys.exit(not main(_arguments(), Path(scratch)))
