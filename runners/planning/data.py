"""A digest of a problem's data, by which a baseline knows that it is checked on what it was made with."""

import contextlib
import hashlib
import os
import sys
import traceback
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from stat import S_ISREG
from typing import Any
from unittest import mock

import torch
from torch.utils.data import DataLoader

from psgd_bench.results.storage.records import digest
from psgd_bench.runners.planning.models import load_problem
from psgd_bench.runners.planning.plan import PlannedProblem
from psgd_bench.runners.provenance import observer, paths
from psgd_bench.runners.provenance.names import Kind
from psgd_bench.runners.provenance.watch import Watch
from psgd_bench.runners.training.behaviour import Behaviour
from psgd_bench.runners.training.building import data_context, make_model
from psgd_bench.runners.training.parts import problem_part
from psgd_bench.suites.plugins.importing import user_files
from psgd_bench.suites.problem import Problem
from psgd_bench.suites.variables import expanded

_ASKING_PRESENCE = {"exists", "lexists", "isfile", "isdir", "islink", "is_file", "is_dir", "is_symlink"}
_SPELLING_A_PATH = {"realpath", "_joinrealpath", "resolve", "makedirs", "mkdir"}


def _content_digest(path: Path) -> str:
    """Baselines hold digests made this way, so it must not change."""
    found = hashlib.sha256()
    for file in sorted(path.rglob("*")) if path.is_dir() else [path]:
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts):
            with file.open("rb") as stream:
                found.update(os.fsencode(file.relative_to(path)) + hashlib.file_digest(stream, "sha256").digest())
    return found.hexdigest()


@contextlib.contextmanager
def _noting_probes(uses: set[observer.Use]) -> Iterator[None]:
    """Baselines' digests also have the files whose size the code asks for, and those that a package checks for."""
    plain = os.stat

    def stat(path: Any, *arguments: Any, **options: Any) -> os.stat_result:
        found, caller = plain(path, *arguments, **options), sys._getframe(1)
        if observer.readers_of(caller)[0] and (absolute := observer.users_path(path)) and absolute not in user_files:
            frames = (frame for frame, _ in traceback.walk_stack(caller))
            between = list(takewhile(lambda frame: frame.f_code.co_filename not in user_files, frames))
            functions = {frame.f_code.co_name for frame in between}
            modules = {frame.f_globals["__name__"].partition(".")[0] for frame in between}
            only_presence = functions & _ASKING_PRESENCE and modules <= sys.stdlib_module_names
            if not functions & _SPELLING_A_PATH:
                uses.add((Kind.FILE if S_ISREG(found.st_mode) and not only_presence else "path", absolute))
        return found

    with mock.patch("os.stat", stat):
        yield


def _try_out(problem: Problem) -> None:
    """Data may be read only when it is needed, and is seen only in this process. Trials will show any error."""
    no_workers = mock.patch.object(DataLoader, "num_workers", property(lambda _: 0, lambda *_: None), create=True)
    with contextlib.suppress(Exception), torch.no_grad(), no_workers:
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
        options = expanded(planned.options)
        values = [x for value in options.values() for x in (value if isinstance(value, list) else [value])]
        named = [Path(x).absolute() for x in values if isinstance(x, str) and os.path.exists(x)]
        folders = [] if part.built_in else [path for path in watch.option_paths() if os.path.isdir(path)]
        probed: set[observer.Use] = set()
        if folders:
            Behaviour.load_anew()
            with _noting_probes(probed):
                _try_out(load_problem(planned, folder))
    files = "".join(_content_digest(path) for path in named if path.is_file() and not part.built_in)
    uses = [use for use in probed | watch.read_by(part) if any(observer.is_below(use[1], base) for base in folders)]
    data = [use for use in paths.condensed(uses, watch.is_workplace) if use[0] in (Kind.FILE, Kind.TREE)]
    read = dict(map(watch.stamped, data))
    present = data_context(files + (digest(read) if read else ""))
    if frozen and frozen != present and frozen == data_context("".join(map(_content_digest, named))):
        return frozen
    return present
