"""Installs the wheels and the project offline: python -m benchmarks.gpu.install WHEELS ENVIRONMENT

The new environment borrows this interpreter's packages, such as torch, and changes none of them.
"""

import os
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from benchmarks.gpu.records import emit
from benchmarks.gpu.running import ROOT


def python_of(environment: Path) -> str:
    return str(environment / "bin/python")


def main(wheels: Path, environment: Path) -> None:
    # setuptools only builds the project, and torch may want another version of it.
    files = [str(path) for path in sorted(wheels.glob("*.whl")) if not path.name.startswith("setuptools-")]
    if not files:
        raise SystemExit(f"{wheels} has no wheels. `python -m benchmarks.gpu.wheels` gathers them, given a network.")
    venv.create(environment, symlinks=True)
    # `system_site_packages` would miss them if this interpreter is itself in a virtual environment.
    borrowed = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in borrowed]
    (packages / "borrowed.pth").write_text("".join(lines), "utf-8")
    # pip's own settings could name other folders, or another place to install to.
    variables = {name: x for name, x in os.environ.items() if not name.startswith("PIP_")}
    variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    pip = [python_of(environment), "-m", "pip"]
    flags = ["--no-index", "--no-deps", "--ignore-installed", "--no-compile", "--no-cache-dir"]
    install = [*pip, "install", *flags, f"--find-links={wheels}", *files, f"--editable={ROOT}"]
    subprocess.run(install, env=variables, check=True)
    # A package of the machine's that is too old may well do, so it is only noted.
    check = subprocess.run([*pip, "check"], env=variables, capture_output=True, text=True)
    for line in check.stdout.splitlines() if check.returncode else ():
        emit("unmet", text=line)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
