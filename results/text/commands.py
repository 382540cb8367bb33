"""Commands for a reader to paste into a shell."""

import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from psgd_bench.results.analysis.study import Study
from psgd_bench.results.storage.records import Manifest


def _typed(path: Path) -> str:
    """Relative, if it is under the working directory."""
    path, here = path.resolve(), Path.cwd()
    return path_argument(path.relative_to(here) if path.is_relative_to(here) else path)


def path_argument(path: Path) -> str:
    """A name that starts with a dash would be read as an option."""
    return f"./{path}" if str(path).startswith("-") else str(path)


def option(name: str, value: str) -> str:
    return f"--{name}={shlex.quote(value)}"


def plot_command(kind: str, options: dict[str, str], file: str) -> str:
    """For the folder of the results."""
    return " ".join(["psgd-bench plot .", kind, *(option(*each) for each in (options | {"to": file}).items())])


def _around_options(suite: str, problem: str, label: str) -> tuple[str, str]:
    before, after = ([], ["--", label]) if label.startswith("-") else ([label], [])
    return (
        f"psgd-bench {shlex.join(['trial', suite, *before, '--problem', problem])} ",
        f" {shlex.join(after)}".rstrip(),
    )


def _suite(manifest: Manifest, typed: Callable[[Path], str]) -> str:
    """A shipped one's name, or else its file. `typed` gets that as a path from the folder of the results."""
    return Path(manifest.file).stem if manifest.is_shipped else typed(Path(manifest.folder or "", manifest.file))


def around_trial_id(study: Study, problem: str, label: str) -> tuple[str, str]:
    """The text before and after a trial's id, in the command that replays it from the folder of the results."""
    before, after = _around_options(_suite(study.manifest, path_argument), problem, label)
    return f"{before}--out . --id ", after


def trial_by_id(study: Study, problem: str, label: str, trial_id: str) -> str:
    """For the working directory."""
    folder = study.store.folder
    before, after = _around_options(_suite(study.manifest, lambda file: _typed(folder / file)), problem, label)
    return before + shlex.join(["--out", _typed(folder), "--id", trial_id]) + after


def trial_with(suite: Path | str, problem: str, label: str, seed: int, settings: dict[str, Any]) -> str:
    """It needs no stored results. `suite` is a file, or the name of a shipped one."""
    before, after = _around_options(_typed(suite) if isinstance(suite, Path) else suite, problem, label)
    values = {name: json.dumps(value).replace("Infinity", "inf") for name, value in settings.items()}
    words = [word for name, value in values.items() for word in ("--set", f"{name}={value}")]
    return before + shlex.join(["--seed", str(seed), *words]) + after
