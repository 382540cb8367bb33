"""Finding the images of a data set, in a folder or a tar archive of SPLIT/CLASS/…/FILE."""

import hashlib
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

_SPLITS = {"train": "train", "test": "test"} | dict.fromkeys(("val", "valid", "validation"), "validation")
# Notes and listings. Any other file among the images has to be one.
_NOT_DATA = {".txt", ".md", ".csv", ".tsv", ".json", ".jsonl", ".xml", ".yaml", ".yml", ".db", ".ini", ".xmp", ".aae"}
_NOT_DATA |= {".py", ".sh", ".ipynb", ".html", ".log", ".identifier"}
_NOTES = {"readme", "license", "licence", "icon\r"}

Parts = tuple[str, ...]


class ImageFile(NamedTuple):
    """These sort in the order of the data set."""

    split: str
    label: str
    rest: Parts
    # The split as its folder spells it.
    folder: str

    def __str__(self) -> str:
        return "/".join([self.folder, self.label, *self.rest])


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _is_data(parts: Parts) -> bool:
    name = PurePosixPath(parts[-1].lower())
    return not any(map(_is_hidden, parts)) and name.suffix not in _NOT_DATA and name.name not in _NOTES


def _walk(folder: Path, parts: Parts = (), above: frozenset[str] = frozenset()) -> Iterator[Parts]:
    real = os.path.realpath(folder)
    if real in above:
        raise ValueError(f"{'/'.join(parts)} is a link to a folder that holds it")
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield (*parts, path.name)
        elif not _is_hidden(path.name):
            yield from _walk(path, (*parts, path.name), above | {real})


def _folder_paths(folder: Path) -> Iterator[Parts]:
    """Those of the splits. Of another folder, just enough to tell whether it is laid out like one."""
    for child in sorted(folder.iterdir()):
        if child.name.lower() in _SPLITS and child.is_dir():
            yield from _walk(child, (child.name,))
        elif child.is_dir() and os.access(child, os.R_OK):
            yield from ((child.name, inner.name, "…") for inner in child.iterdir() if inner.is_dir())


def _below_root(paths: list[Parts]) -> dict[Parts, Parts]:
    """An archive may hold its splits within a folder of any name. That is the one above the shallowest train/."""
    roots = {parts[:i] for parts in paths for i, name in enumerate(parts[:-2]) if name.lower() == "train"}
    root = min(sorted(roots), key=len, default=())
    if rivals := sorted(other for other in roots if other[: len(root)] != root):
        raise ValueError(f"it holds two data sets, in {'/'.join(root)} and {'/'.join(rivals[0])}")
    if (*root, "train") in roots:  # That folder is itself called train.
        root = (*root, "train")
    return {parts: parts[len(root) :] for parts in paths if parts[: len(root)] == root}


def _placed(paths: dict[Parts, Parts]) -> dict[Parts, ImageFile]:
    """Raises ValueError for a file that would otherwise be left out in silence."""
    files = {}
    for whole, (folder, *within) in paths.items():
        if (split := _SPLITS.get(folder.lower())) and len(within) == 1:
            raise ValueError(f"{folder}/{within[0]} is in no class: it belongs in {folder}/CLASS/")
        if split and within:
            files[whole] = ImageFile(split, within[0], tuple(within[1:]), folder)
    classes = {file.label for file in files.values() if file.split == "train"}
    if len(classes) < 2 or all(file.split == "train" for file in files.values()):
        raise ValueError("it needs images in train/CLASS/, for two classes or more, and in test/CLASS/ or val/CLASS/")
    for file in files.values():
        if file.label not in classes:
            raise ValueError(f"{file.folder}/{file.label} has no class of that name in train/")
    for folder, *within in paths.values():
        if folder.lower() not in _SPLITS and len(within) > 1 and within[0] in classes:
            raise ValueError(
                f"{folder}/ looks like a split, but only train/, val/ and test/ are read: move or rename it"
            )
    return files


class ImageSource:
    """Raises ValueError, which names the file within the source."""

    def __init__(self, path: Path) -> None:
        self._path = path
        if path.is_dir():
            paths = {parts: parts for parts in _folder_paths(path) if _is_data(parts)}
        else:
            paths = _below_root([parts for parts, _ in self._members() if _is_data(parts)])
        self._files = _placed(paths)
        self.files = sorted(self._files.values())

    def _members(self) -> Iterator[tuple[Parts, IO[bytes] | None]]:
        """In the archive's order, since a compressed one is slow to seek in."""
        try:
            with tarfile.open(self._path) as archive:
                for member in archive:
                    if not member.isdir():
                        yield PurePosixPath(member.name.lstrip("/")).parts, archive.extractfile(member)
        except (tarfile.TarError, EOFError):
            raise ValueError("it is neither a folder of images nor a whole tar archive") from None
        except KeyError:
            raise ValueError(f"{member.name} is a link that leads out of the archive") from None

    def opened(self) -> Iterator[tuple[ImageFile, IO[bytes]]]:
        """Every image, one at a time, in no particular order."""
        if self._path.is_dir():
            for parts, file in self._files.items():
                with self._path.joinpath(*parts).open("rb") as stream:
                    yield file, stream
        else:
            members = ((self._files.get(parts), content) for parts, content in self._members())
            yield from ((file, content) for file, content in members if file and content)


def content_digest(path: Path) -> str:
    """Of an archive, or of a folder's images and their names."""
    if path.is_file():
        with path.open("rb") as archive:
            return hashlib.file_digest(archive, "sha256").hexdigest()
    found = hashlib.sha256()
    for file, stream in ImageSource(path).opened():
        found.update(os.fsencode(str(file)) + hashlib.sha256(stream.read()).digest())
    return found.hexdigest()
