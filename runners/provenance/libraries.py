"""The modules and versions of this project and of installed packages, found without importing them."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Iterator
from functools import cache
from importlib.machinery import ModuleSpec
from pathlib import Path

from psgd_bench.runners.provenance.source import summarise
from psgd_bench.suites.plugins import homes

# torch's version is in every trial's key, and ours is told by its modules.
_NOT_LISTED = ("torch", "psgd-bench")


def descend(spec: ModuleSpec | None, name: str) -> ModuleSpec | None:
    """From the spec of a top-level package, to that of the module `name` in it."""
    for part in name.split(".")[1:]:
        spec = homes.find_in(part, list(spec.submodule_search_locations or [])) if spec else None
    return spec


_installed = cache(homes.find_installed)


@cache
def _locate(module: str) -> ModuleSpec | None:
    return descend(_installed(module.partition(".")[0]), module)


@cache
def content(module: str) -> bytes | None:
    """The module's file as this process first saw it, which is what it runs whatever is edited later."""
    spec = _locate(module)
    with contextlib.suppress(OSError):
        return Path(spec.origin).read_bytes() if spec and spec.has_location and spec.origin else None
    return None


def remember_loaded(*packages: str) -> None:
    for module in list(sys.modules):
        if module.partition(".")[0] in packages:
            content(module)


def _imported_by(module: str) -> Iterator[str]:
    spec = _locate(module)
    is_package = spec is not None and spec.submodule_search_locations is not None
    package = module if is_package else module.rpartition(".")[0]
    for level, name, member in summarise(content(module) or b"").imports:
        with contextlib.suppress(ImportError):
            base = importlib.util.resolve_name("." * level + name, package)
            if base.partition(".")[0] in (*homes.OURS, module.partition(".")[0]):
                yield f"{base}.{member}" if member and _locate(f"{base}.{member}") else base


@cache
def reached_from(module: str, follows: Callable[[str], bool]) -> frozenset[str]:
    """The module and those that it imports, from its own package or ours.

    They are read from the source, as a worker has imported them all before any trial. A package's __init__.py
    would bring in the whole package, so it counts only where it is imported from.
    """
    found, waiting = {module}, [module]
    while waiting:
        new = {name for name in _imported_by(waiting.pop()) if name not in found and follows(name)}
        found |= new
        waiting += new
    return frozenset(found)


@cache
def _distribution(name: str) -> importlib.metadata.Distribution | None:
    try:
        return importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return None


_providers = cache(importlib.metadata.packages_distributions)


def _required_by(distribution: importlib.metadata.Distribution) -> Iterator[str]:
    from packaging.requirements import InvalidRequirement, Requirement

    for text in distribution.requires or []:
        with contextlib.suppress(InvalidRequirement):
            requirement = Requirement(text)
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                yield requirement.name


@cache
def packages_behind(top: str) -> frozenset[str]:
    """The distributions that provide this top-level module, and all that they require."""
    from packaging.utils import canonicalize_name

    named = _distribution(top)
    # Asking which distributions provide a module reads every one's list of files, so the likely one comes first.
    is_provider = named is not None and f"\n{top}/" in "\n" + (named.read_text("RECORD") or "")
    found: set[str] = set()
    waiting = [top] if is_provider else list(_providers().get(top, []))
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found and name not in _NOT_LISTED and (distribution := _distribution(name)):
            found.add(name)
            waiting += _required_by(distribution)
    return frozenset(found)


@cache
def package_stamp(name: str) -> str | None:
    """Its version, and the hashes that the installer noted: a package may be rebuilt under one version."""
    distribution = _distribution(name)
    if distribution is None:
        return None
    lines = (distribution.read_text("RECORD") or "").splitlines()
    # Scripts, bytecode and the installer's own notes differ from one environment to the next.
    files = sorted(line for line in lines if not line.startswith("..") and ".dist-info/" not in line and "=" in line)
    return f"{distribution.version} {hashlib.sha256(''.join(files).encode()).hexdigest()[:8]}"
