"""Gathers the wheels that `python -m benchmarks.gpu` needs on a machine without a network.

They are all that pyproject.toml asks for, with its baselines, but for what that machine is taken to have.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Iterable
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu.running import ROOT

# They are too large to carry, and most machines with torch have them.
PRESENT = ["torch", "torchvision", "numpy", "scipy", "pandas", "scikit-learn", "matplotlib", "pillow"]
FOR_TESTS = ["pytest", "hypothesis"]
MOST_MEGABYTES = 60
_NEWEST_GLIBC = 28


def _requirements() -> list[str]:
    file = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    own = file["project"]["dependencies"] + file["project"]["optional-dependencies"]["baselines"]
    return [*own, *file["build-system"]["requires"], *FOR_TESTS]


def _needs(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        (info,) = [path for path in zipfile.Path(archive).iterdir() if path.name.endswith(".dist-info")]
        return PathDistribution(info).requires or []


def _applying(lines: Iterable[str], python: str, machine: str, extras: Iterable[str] = ()) -> list[Requirement]:
    target = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": machine}
    target |= {"sys_platform": "linux", "platform_system": "Linux", "os_name": "posix"}
    return [
        each
        for each in map(Requirement, lines)
        if not each.marker or any(each.marker.evaluate(target | {"extra": extra}) for extra in ("", *extras))
    ]


def gather(folder: Path, python: str, machine: str, present: list[str]) -> None:
    """pip can't leave a package out of its resolution, and would fetch gigabytes for torch. So this walks the needs."""
    tags = [f"manylinux_2_{minor}" for minor in range(_NEWEST_GLIBC, 16, -1)] + ["manylinux2014"]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:", f"--dest={folder}"]
    pip += [f"--python-version={python}", *(f"--platform={tag}_{machine}" for tag in tags)]
    left_out = set(map(canonicalize_name, present))
    wanted: dict[str, Requirement] = {}
    found = _applying(_requirements(), python, machine)
    while found:
        changed = set()
        for each in found:
            if (name := canonicalize_name(each.name)) in left_out:
                continue
            before = str(wanted.get(name))
            merged = wanted.setdefault(name, Requirement(name))
            merged.specifier &= each.specifier
            merged.extras |= each.extras
            if str(merged) != before:
                changed.add(name)
        for name in changed:
            for wheel in _wheels_of(folder, name):
                wheel.unlink()
        if changed:
            subprocess.run([*pip, *(str(wanted[name]) for name in sorted(changed))], check=True)
        found = [
            need
            for name in changed
            for wheel in _wheels_of(folder, name)
            for need in _applying(_needs(wheel), python, machine, wanted[name].extras)
        ]


def _wheels_of(folder: Path, name: str) -> list[Path]:
    return [path for path in folder.glob("*.whl") if canonicalize_name(path.name.partition("-")[0]) == name]


def main(to: Path, python: str, machine: str, without: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        gather(Path(folder), python, machine, PRESENT + without)
        for old in to.glob("*.whl"):  # Two versions of one package would stop the install.
            old.unlink()
        to.mkdir(parents=True, exist_ok=True)
        sizes = [Path(shutil.copy(wheel, to)).stat().st_size / 1e6 for wheel in Path(folder).glob("*.whl")]
    print(f"{to} has {len(sizes)} wheels of {sum(sizes):.1f} MB in all.")
    if sum(sizes) >= MOST_MEGABYTES:
        raise SystemExit(f"That is over {MOST_MEGABYTES} MB. --without leaves out more that the machine has.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--to", type=Path, default=ROOT / ".wheels", help="the wheels that are there are replaced")
    parser.add_argument("--python", default="3.12", help="that machine's version")
    parser.add_argument("--machine", default="x86_64", help="its processor")
    parser.add_argument("--without", nargs="+", default=[], metavar="NAME", help=f"besides {', '.join(PRESENT)}")
    main(**vars(parser.parse_args()))
