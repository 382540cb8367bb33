"""The paths that some text names. Where reads can't be seen, these are what may have been read."""

import contextlib
import glob
import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path

from psgd_bench.runners.provenance import contents
from psgd_bench.runners.provenance.contents import Signature

_MAX_PATH_LENGTH = 1000  # Longer text is prose or data.
# In a file the size of a configuration, any word may name a folder. In a list of examples, only names with a
# suffix or a slash are tried. A larger file is data.
_CONFIGURATION_BYTES = 2**16
_LIST_BYTES = 2**25
_WORD = re.compile(r"""[^\s"',;=:\[\]{}()]+""")
_QUOTED_OR_LINE = re.compile(r""""([^"\n]+)"|'([^'\n]+)'|^(.+)$""", re.MULTILINE)
_SUFFIXED = re.compile(r"^(\*/)?[^/\0]*\.[A-Za-z]\w*$")
_IMPORTED = re.compile(r"(?:\bimport|\bfrom|,)\s+(\w+)")
_LIKE_A_PATH = re.compile(r"/|\.[A-Za-z]\w*$")


def as_paths(texts: Iterable[str], base: str) -> Iterator[str]:
    for text in texts:
        if text and len(text) < _MAX_PATH_LENGTH and "\0" not in text:
            yield os.path.normpath(os.path.join(base, os.path.expanduser(text)))


@lru_cache(maxsize=1024)
def _words(path: str, signature: Signature) -> frozenset[str]:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        if b"\0" not in (head := file.read(_CONFIGURATION_BYTES)):
            text = os.fsdecode(head + file.read())
            words = {*_WORD.findall(text), *("".join(found).strip() for found in _QUOTED_OR_LINE.findall(text))}
            return frozenset(words if signature[0] <= _CONFIGURATION_BYTES else filter(_LIKE_A_PATH.search, words))
    return frozenset()


@lru_cache(maxsize=4096)
def _existing(words: frozenset[str], base: str) -> frozenset[str]:
    return frozenset(path for path in as_paths(words, base) if os.path.exists(path))


def in_text_file(path: str, suite_folder: str) -> frozenset[str]:
    """What a configuration or a list of examples names, from its own folder or the suite's."""
    signature = contents.signature(path)
    if signature is None or signature[0] > _LIST_BYTES:
        return frozenset()
    words = _words(path, signature)
    return _existing(words, suite_folder) | _existing(words, os.path.dirname(path))


def matching(patterns: Iterable[str], base: str) -> Iterator[str]:
    """The files directly in `base` that an f-string such as f"fold{k}.h5" could name."""
    for pattern in patterns:
        if _SUFFIXED.search(pattern):
            name = os.path.basename(pattern)
            yield from (
                os.path.join(base, found) for found in glob.glob(name, root_dir=base) if not found.endswith(".py")
            )


def imported_by_script(path: str) -> set[str]:
    """The script, and the neighbours that it would import if another process ran it."""
    folder, found, waiting = Path(path).parent, {path}, [path]
    while waiting:
        with contextlib.suppress(OSError):
            for top in _IMPORTED.findall(Path(waiting.pop()).read_text(errors="replace")):
                files = {str(file) for file in (folder / f"{top}.py", *(folder / top).rglob("*.py")) if file.is_file()}
                waiting += files - found
                found |= files
    return found
