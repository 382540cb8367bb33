"""Loading classes by `file.py:Name` or `package.module:Name`."""

import hashlib
import importlib
import importlib.util
import os
import random
import sys
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from psgd_bench.common.names import unknown
from psgd_bench.suites.plugins import homes, importing

_loaded: dict[tuple[str, Path], ModuleType] = {}
# By the name of its module, each file that a suite has named.
_files: dict[str, str] = {}
# The files that ran for a suite's `imports`. What they register, they can register only once.
_shared: set[str] = set()
_references: WeakKeyDictionary[Any, tuple[str, Path]] = WeakKeyDictionary()


class _FileLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        with importing.on_behalf_of(homes.home_at(os.path.dirname(self.path))):
            super().exec_module(module)


class _FileFinder:
    @staticmethod
    def find_spec(name: str, *_: Any) -> ModuleSpec | None:
        if name not in _files:
            return None
        return importlib.util.spec_from_file_location(name, _files[name], loader=_FileLoader(name, _files[name]))


class _Inheritance(str):
    """An entry of sys.path, which multiprocessing pickles for a process that it doesn't fork. There it makes the
    named files importable, and becomes the folder of the code that started the process."""

    def __reduce__(self) -> tuple[Any, ...]:
        starter = importing.nearest_user(sys._getframe())
        return _add_files, (_files, (starter and starter.home.folder) or str(self))


_INHERITANCE = _Inheritance(os.path.join(os.path.dirname(__file__), "nowhere"))


def _add_files(files: dict[str, str], entry: str = "") -> str:
    if _FileFinder not in sys.meta_path:
        sys.meta_path.append(_FileFinder)
    _files.update(files)
    return entry


def _load_file(path: Path) -> ModuleType:
    name = f"_user_{path.stem.replace('.', '_')}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    _add_files({name: str(path)})
    return importlib.import_module(name)


def _load_named(name: str, folder: Path) -> ModuleType:
    """An installed module, or else one beside the suite."""
    top = name.partition(".")[0]
    if top in (*homes.OURS, "torch"):
        return importlib.import_module(name)
    is_installed = homes.find_installed(top) is not None
    home = homes.NOWHERE if is_installed else homes.home_at(os.path.realpath(folder))
    if not is_installed:
        homes.share(home)
    try:
        with importing.on_behalf_of(home), importing.as_seen_from(home, top):
            return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != top:
            raise
        places = f"is neither installed nor in {folder}; install it, or move the suite beside it"
        raise ModuleNotFoundError(f"{error}: it {places}", name=top) from None


def _seed_generators() -> None:
    """Data that a module draws as it is imported must be the same in every process."""
    import numpy
    import torch

    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)


def load_module(source: str, folder: Path) -> ModuleType:
    """The module that `file.py` or `package.module` names, with paths taken from `folder`."""
    if (source, folder) not in _loaded:
        if source.partition(".")[0] not in (*homes.OURS, "torch") and _INHERITANCE not in sys.path:
            sys.path.append(_INHERITANCE)
        _seed_generators()
        if source.endswith(".py"):
            _loaded[source, folder] = _load_file((folder / os.path.expanduser(source)).resolve())
        else:
            _loaded[source, folder] = _load_named(source, folder)
    return _loaded[source, folder]


def load_shared(source: str, folder: Path) -> ModuleType:
    """A module of a suite's `imports`. All the user's code may then import its neighbours."""
    before = set(importing.user_files)
    module = load_module(source, folder)
    _shared.update(importing.user_files.keys() - before)
    if file := importing.user_files.get(getattr(module, "__file__", None) or ""):
        homes.share(file.home)
    return module


def forget() -> None:
    """Users' modules will run anew when they are next loaded, without the state that they have gathered."""
    _loaded.clear()
    importing.forget_modules(kept=_shared)


def load(reference: str, folder: Path) -> Any:
    source, _, name = reference.rpartition(":")
    module = load_module(source, folder)
    if not hasattr(module, name):
        raise LookupError(unknown("name", name, [n for n, x in vars(module).items() if callable(x)]))
    with suppress(TypeError):  # It is no class or function, which the caller will say.
        _references[getattr(module, name)] = reference, folder
    return getattr(module, name)


def identity(loaded: Any) -> Any:
    """The same for a class that is loaded anew, and another for its namesake in another folder."""
    return _references.get(loaded, loaded)
