"""Loading classes by `file.py:Name` or `package.module:Name`."""

import hashlib
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from psgd_bench.common.names import unknown
from psgd_bench.suites.plugins import homes, importing

_loaded: dict[tuple[str, Path], ModuleType] = {}


def source_of(reference: str) -> str:
    """The `file.py` or `package.module` of a reference to a class."""
    return reference.rpartition(":")[0]


def _load_file(path: Path) -> ModuleType:
    name = f"_user_{path.stem}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        if not path.is_file():
            raise FileNotFoundError(f"there is no file {path}")
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            with importing.on_behalf_of(homes.home_at(str(path.parent))):
                spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _load_named(name: str, folder: Path) -> ModuleType:
    """An installed module, or else one beside the suite."""
    top = name.partition(".")[0]
    if top in (*homes.OURS, "torch"):
        return importlib.import_module(name)
    is_installed = homes.find_installed(top) is not None
    home = homes.NOWHERE if is_installed else homes.home_at(os.path.realpath(folder))
    if not is_installed:
        homes.share(home)
    with importing.on_behalf_of(home), importing.as_seen_from(home, top):
        return importlib.import_module(name)


def load_module(source: str, folder: Path) -> ModuleType:
    """The module that `file.py` or `package.module` names, with paths taken from `folder`."""
    if (source, folder) not in _loaded:
        if source.endswith(".py"):
            _loaded[source, folder] = _load_file((folder / os.path.expanduser(source)).resolve())
        else:
            _loaded[source, folder] = _load_named(source, folder)
    return _loaded[source, folder]


def load_shared(source: str, folder: Path) -> ModuleType:
    """A module of a suite's `imports`. All the user's code may then import its neighbours."""
    module = load_module(source, folder)
    if file := importing.user_files.get(getattr(module, "__file__", None) or ""):
        homes.share(file.home)
    return module


def load(reference: str, folder: Path) -> Any:
    source, _, name = reference.rpartition(":")
    module = load_module(source, folder)
    if not hasattr(module, name):
        raise LookupError(unknown("name", name, [n for n, x in vars(module).items() if callable(x)]))
    return getattr(module, name)
