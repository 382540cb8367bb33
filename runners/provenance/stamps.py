"""The present stamp of each kind of input, and which stored stamps no longer hold."""

import hashlib
import os
from functools import cache
from pathlib import Path

from psgd_bench.common.references import fingerprint
from psgd_bench.results.storage.records import Inputs, digest
from psgd_bench.runners.provenance import contents, libraries
from psgd_bench.runners.provenance.contents import ABSENT
from psgd_bench.runners.provenance.names import Kind, agree, split
from psgd_bench.runners.provenance.source import summarise
from psgd_bench.suites.plugins import homes
from psgd_bench.suites.variables import expanded

# As the worker was given them: what its code sets later follows from that code. Each worker gets its own GPU.
_VARIABLES = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}


def _bytes_digest(source: bytes) -> str:
    return hashlib.sha256(source).hexdigest()[:12]


@cache
def code_stamp(source: bytes | None) -> str:
    return ABSENT if source is None else f"{summarise(source).digest[:20]}/{_bytes_digest(source)}"


def variables_of(source: bytes | None) -> dict[str, str]:
    """Those that are set, and whose names are strings in the source."""
    return {name: _VARIABLES[name] for name in summarise(source or b"").strings & _VARIABLES.keys()}


def variables_stamp(source: bytes | None) -> str:
    """They may be secrets, so the hash is a slow one."""
    return fingerprint(digest(values)) if (values := variables_of(source)) else ABSENT


def import_stamp(name: str, home: str | None, suite_folder: str) -> str:
    """Where the import leads from that home, apart from what code does to sys.path: that code has its own stamp."""
    top, near = name.partition(".")[0], [home] if home else []
    spec = homes.find_from(top, near, [suite_folder])
    if spec and not homes.is_users_module(spec):
        return "installed"
    path = homes.origin(libraries.descend(spec, name))
    if path is None:
        return ABSENT
    is_installed = homes.origin(homes.find_installed(top)) == homes.origin(spec)
    return digest(path if is_installed else os.path.relpath(path, suite_folder))


# An import is resolved once in a process, so the place that it led to then is what a trial used.
first_import_stamp = cache(import_stamp)


def _holds(name: str, stamp: str, folder: str, code: str) -> bool:
    kind, subject = split(name)
    try:
        path = os.path.join(folder if kind in contents.DIGESTS else code, os.path.expanduser(expanded(subject)))
        source = Path(path).read_bytes() if kind in (Kind.CODE, Kind.VARIABLES) else None
    except (OSError, LookupError, ValueError):
        return False
    match kind:
        case Kind.CODE | Kind.MODULE:
            source = source if kind == Kind.CODE else libraries.content(subject)
            is_untouched = source is not None and stamp.endswith(f"/{_bytes_digest(source)}")
            return is_untouched or agree(code_stamp(source), stamp)
        case Kind.VARIABLES:
            return stamp == variables_stamp(source)
        case Kind.IMPORT:
            module, _, home = expanded(subject).partition("@")
            return stamp == import_stamp(module, os.path.normpath(os.path.join(code, home)) if home else None, code)
        case Kind.PACKAGE:
            return stamp == libraries.package_stamp(subject)
        case Kind.LOOK:  # It takes a trial to tell.
            return True
    return kind in contents.DIGESTS and stamp == contents.DIGESTS[kind](os.path.normpath(path))


def changes(records: list[Inputs], folder: Path, code: Path) -> list[dict[str, list[str]]]:
    """For each record, by cause, the inputs that have changed. `code` is `folder` unless a cluster has moved it."""
    bases = os.path.realpath(folder), os.path.realpath(code)
    stamps = {item for inputs in records for by_name in inputs.values() for item in by_name.items()}
    stale = {item for item in stamps if not _holds(*item, *bases)}
    return [
        {
            cause: names
            for cause, by_name in inputs.items()
            if (names := [name for name, stamp in by_name.items() if (name, stamp) in stale])
        }
        for inputs in records
    ]
