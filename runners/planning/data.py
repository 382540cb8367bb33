"""A digest of a problem's data, by which a baseline knows that it is checked on what it was made with."""

import contextlib
import hashlib
import os
from pathlib import Path

import torch

from psgd_bench.results.storage.records import digest
from psgd_bench.runners.planning.models import load_problem
from psgd_bench.runners.planning.plan import PlannedProblem
from psgd_bench.runners.provenance.watch import Watch
from psgd_bench.runners.training.building import data_context, make_model
from psgd_bench.runners.training.parts import problem_part
from psgd_bench.suites.problem import Problem


def _content_digest(path: Path) -> str:
    """Baselines hold digests made this way, so it must not change."""
    found = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
            with file.open("rb") as stream:
                found.update(os.fsencode(file.relative_to(path)) + hashlib.file_digest(stream, "sha256").digest())
    return found.hexdigest()


def _try_out(problem: Problem) -> None:
    """Data may be read only when it is needed. If this fails, the trials will show why."""
    with contextlib.suppress(Exception), torch.no_grad():
        model = make_model(problem, 0)
        problem.batch(0, torch.Generator().manual_seed(0))
        problem.evaluate(model.eval())


def data_digest(planned: PlannedProblem, folder: Path, frozen: str | None) -> str:
    """Of the fingerprint; without one, of the files that options name, and of those read from folders that they name.

    `frozen` is a baseline's digest. Earlier releases hashed such folders whole, so it is returned if it is that one.
    """
    part = problem_part(planned.name, planned.options)
    watch = Watch([part], folder, folder)
    with watch.observing():
        problem = load_problem(planned, folder)
        if fingerprint := problem.fingerprint():
            return data_context(fingerprint)
        values = [x for value in planned.options.values() for x in (value if isinstance(value, list) else [value])]
        named = [Path(x).absolute() for x in values if isinstance(x, str) and os.path.exists(x)]
        if any(path.is_dir() for path in named):
            _try_out(problem)
    files = "".join(_content_digest(path) for path in named if path.is_file() and not part.built_in)
    read = watch.read_from_named_folders()
    present = data_context(files + (digest(read) if read else ""))
    if frozen and frozen != present and frozen == data_context("".join(map(_content_digest, named))):
        return frozen
    return present
