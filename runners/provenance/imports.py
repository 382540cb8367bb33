"""Noting in the ledger what users' code imports."""

import os
import sys
from collections.abc import Sequence
from types import FrameType, ModuleType

from psgd_bench.runners.provenance.callers import Callers, callers_of, scope
from psgd_bench.runners.provenance.ledger import LEDGER, Reader
from psgd_bench.runners.provenance.names import Kind
from psgd_bench.suites.plugins import homes, importing
from psgd_bench.suites.plugins.importing import UserFile, user_files


def _option_naming(module: str, callers: Callers) -> str | None:
    naming = [] if callers.at_import else [text for text in scope().texts if text and module.endswith(text)]
    return max(naming, key=len, default=None)


def note_module(reader: Reader, module: ModuleType | None, option: str | None = None) -> None:
    path = getattr(module, "__dict__", {}).get("__file__") or ""
    if path in user_files:
        LEDGER.note([reader], (Kind.CODE, path), option)
    elif homes.is_users(path):  # A compiled extension.
        LEDGER.note([reader], (Kind.FILE, path), option)
        LEDGER.note_opaque([reader])


def _defining_module(name: str, member: str) -> str:
    """Where in the same library the member of a module comes from. A package's front would stand for all of it."""
    value = getattr(sys.modules.get(name), member, None)
    defining = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    is_near = isinstance(defining, str) and defining.startswith(f"{name}.") and defining in sys.modules
    return str(defining) if is_near else name


class ImportListener(importing.Listener):
    def __init__(self) -> None:
        self._heard: set[tuple[str, str, tuple[str, ...]]] = set()

    def compiled(self, file: UserFile, caller: FrameType) -> None:
        LEDGER.version += file.source is None  # It has been edited since it last ran.
        callers = callers_of(caller, through_imports=True)
        stem = file.path.removesuffix(".py").removesuffix(f"{os.sep}__init__")
        option = _option_naming(stem, callers) or _option_naming(file.path, callers)
        LEDGER.note(callers.readers[:1], (Kind.CODE, file.path), option)

    def imported(self, importer: UserFile, name: str, members: Sequence[str], caller: FrameType | None) -> None:
        if caller is None:  # A statement in a step runs again and again.
            if (statement := (importer.path, name, tuple(members))) in self._heard:
                return
            self._heard.add(statement)
        option = _option_naming(name, callers_of(caller, through_imports=True)) if caller else None
        reader, parts = importer.path, name.split(".")
        LEDGER.note([reader], (Kind.IMPORT, f"{name}@{importer.home.folder or ''}"), option)
        if homes.is_users_module(getattr(sys.modules.get(parts[0]), "__spec__", None)):
            listed = getattr(sys.modules.get(name), "__all__", ()) if "*" in members else members
            inner = [f"{name}.{member}" for member in listed] if hasattr(sys.modules.get(name), "__path__") else []
            for module in inner:  # One that is absent now may be there next time.
                LEDGER.note([reader], (Kind.IMPORT, f"{module}@{importer.home.folder or ''}"), option)
            for module in [*(".".join(parts[:end]) for end in range(1, len(parts) + 1)), *inner]:
                note_module(reader, sys.modules.get(module), option)
        elif parts[0] == "multiprocessing" or name.startswith("concurrent.futures.process"):
            LEDGER.note_opaque([reader])
        elif name in sys.modules and parts[0] != "torch" and parts[0] not in sys.stdlib_module_names:
            for module in {_defining_module(name, member) for member in members} or {name}:
                LEDGER.note([reader], (Kind.MODULE, module), option)
