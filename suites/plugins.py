"""Loading classes by `file.py:Name` or `package.module:Name`, and finding the source they depend on."""

import ast
import contextlib
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from psgd_bench.suites.errors import unknown

_INSTALLED = [Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")]
_OURS = ("psgd", "psgd_bench")
_OUR_FOLDERS = [Path(__file__).resolve().parents[1] / name for name in ("suites", "runners", "results", "psgd")]
_loaded: dict[tuple[str, Path], ModuleType] = {}


def _search_last(folder: Path) -> None:
    """Let users' modules import their neighbours, which must never shadow ours."""
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _load_file(path: Path) -> ModuleType:
    name = f"_user_{path.stem}_{hashlib.sha256(os.fsencode(path)).hexdigest()[:8]}"
    if name not in sys.modules:
        if not path.is_file():
            raise FileNotFoundError(f"there is no file {path}")
        _search_last(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def load_module(source: str, folder: Path) -> ModuleType:
    """The module that `file.py` or `package.module` names, with paths taken from `folder`."""
    if (source, folder) not in _loaded:
        importlib.import_module("psgd")  # Before the user's folder, which may have a psgd.py, is searched.
        _ignore_users_bytecode()
        if source.endswith(".py"):
            module = _load_file((folder / os.path.expanduser(source)).resolve())
        else:
            if source.split(".")[0] not in (*_OURS, "torch") and importlib.util.find_spec(source.split(".")[0]) is None:
                _search_last(folder)
            module = importlib.import_module(source)
        _loaded[source, folder] = module
    return _loaded[source, folder]


def load(reference: str, folder: Path) -> Any:
    source, _, name = reference.rpartition(":")
    module = load_module(source, folder)
    if not hasattr(module, name):
        raise LookupError(unknown("name", name, [n for n, x in vars(module).items() if callable(x)]))
    return getattr(module, name)


@cache
def _ignore_users_bytecode() -> None:
    """Python trusts bytecode if size and second agree, so it could miss a quick edit that the hashes see."""
    loader = importlib.machinery.SourceFileLoader
    cached = loader.get_code

    def get_code(self: Any, fullname: str) -> Any:
        if not is_users(Path(self.path)):
            return cached(self, fullname)
        return self.source_to_code(self.get_data(self.path), self.path)

    loader.get_code = get_code  # type: ignore[method-assign]


def is_users(path: Path) -> bool:
    """Whether this is a file of the user's, rather than of ours, Python's or an installed package's."""
    if not path.is_absolute() or {"site-packages", "dist-packages"} & set(path.parts):
        return False
    return not any(path.is_relative_to(root) for root in (*_INSTALLED, *_OUR_FOLDERS))


def users_files() -> list[Path]:
    """The user's files behind everything loaded so far."""
    modules = [module.__name__ for module in _loaded.values() if is_users(Path(module.__file__ or ""))]
    return sorted({path for module in modules for path in source_files(module).values() if is_users(path)})


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


@cache
def _imported_names(path: Path, package: str) -> list[str]:
    """Every import in the file, those inside functions too."""
    names: list[str] = []
    with contextlib.suppress(SyntaxError, ImportError):  # A broken file can't have been imported.
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and (package or not node.level):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names += [f"{base}.{alias.name}" for alias in node.names]
            elif isinstance(node, ast.Call) and _called(node) in ("import_module", "__import__"):
                spelt = node.args[0].value if node.args and isinstance(node.args[0], ast.Constant) else None
                if isinstance(spelt, str):
                    names.append(importlib.util.resolve_name(spelt, package))
                elif is_users(path):  # A computed name could be any of its neighbours.
                    names += [f"{package}.{file.stem}".lstrip(".") for file in path.parent.glob("*.py")]
    return names


def _files_of(name: str) -> Iterator[tuple[str, Path]]:
    """The modules that importing `name` runs, found without running them."""
    parts, search = name.split("."), None
    for end in range(1, len(parts) + 1):
        prefix = ".".join(parts[:end])
        if prefix in sys.modules:
            spec = getattr(sys.modules[prefix], "__spec__", None)
        else:
            spec = (
                importlib.machinery.PathFinder.find_spec(prefix, search) if search else importlib.util.find_spec(prefix)
            )
        if spec is None:
            return
        if spec.has_location and spec.origin:
            yield prefix, Path(spec.origin)
        if not spec.submodule_search_locations:
            return
        search = list(spec.submodule_search_locations)


@cache
def source_files(module: str, without: str = "") -> dict[str, Path]:
    """By module name, the files of `module` and what it imports: ours, the user's, and its own package's."""
    own_package = module.split(".")[0]
    found: dict[str, Path] = {}
    waiting = [module]
    while waiting:
        name = waiting.pop()
        top = name.split(".")[0]
        if top in ("torch", without) or top in sys.stdlib_module_names:  # torch's version stands for it.
            continue
        chain = list(_files_of(name))
        # The __init__ files of a library would drag in all of it, so they count only when named.
        for found_name, path in chain if chain and is_users(chain[-1][1]) else chain[-1:]:
            if found_name in found or not (is_users(path) or top in (*_OURS, own_package)):
                continue
            if found_name == "psgd_bench.suites":  # Imported for Problem, and not for the suite format.
                waiting.append("psgd_bench.suites.problem")
                continue
            found[found_name] = path
            if path.suffix == ".py":
                waiting += _imported_names(
                    path, found_name if path.stem == "__init__" else found_name.rpartition(".")[0]
                )
    return found


def module_of(reference: str, folder: Path) -> str:
    """The module to hash for `reference`: the user's file, or for a library, the one that defines the class."""
    module = load_module(reference.rpartition(":")[0], folder)
    if is_users(Path(module.__file__ or "")):
        return module.__name__
    return getattr(load(reference, folder), "__module__", module.__name__)


@cache
def source_hash(*modules: str, without: str = "") -> str:
    """A hash of the modules' source that doesn't depend on where the files are, or on their line ends."""
    paths = {path for module in modules for path in source_files(module, without).values()}
    digests = sorted(hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).digest() for path in paths)
    return hashlib.sha256(b"".join(digests)).hexdigest()[:16]
