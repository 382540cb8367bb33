"""Commands for a reader to paste into a shell."""

import shlex
from pathlib import Path

from psgd_bench.results.analysis.study import Study


def _typed(path: Path) -> str:
    """Relative, if it is under the working directory. A name that starts with a dash would be read as an option."""
    path, here = path.resolve(), Path.cwd()
    text = str(path.relative_to(here) if path.is_relative_to(here) else path)
    return f"./{text}" if text.startswith("-") else text


def suite_argument(study: Study) -> str:
    manifest = study.manifest
    if manifest.is_shipped:
        return Path(manifest.file).stem
    return _typed(study.store.folder / manifest.folder / manifest.file) if manifest.folder else manifest.file


def around_trial_id(study: Study, problem: str, label: str) -> tuple[str, str]:
    """The text before and after a trial's id, in the command that replays it."""
    before, after = ([], ["--", label]) if label.startswith("-") else ([label], [])
    words = ["trial", suite_argument(study), *before, "--problem", problem, "--out", _typed(study.store.folder)]
    return f"psgd-bench {shlex.join(words)} --id ", f" {shlex.join(after)}".rstrip()
